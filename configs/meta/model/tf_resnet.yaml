# With a ResNet encoder.
include: tf.yaml
x_encoder: ResNetEncoder
resnet_layers: [2, 2, 2, 2]
