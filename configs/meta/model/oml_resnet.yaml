# With a ResNet encoder.
include: oml.yaml
x_encoder: ResNetEncoder
resnet_layers: [2, 2, 2, 2]
