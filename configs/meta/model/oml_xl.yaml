# OML with a larger adapting network.
include: oml.yaml
fast_dim: 2048
fast_layers: 4
