# With a ResNet encoder.
include: linear_tf.yaml
x_encoder: ResNetEncoder
resnet_layers: [2, 2, 2, 2]
