# Predict an image's lower half from its upper. Any --data serves.
include: casia.yaml
dataset: casia_comp
output_type: vector
output_activation: tanh
x_h: 16
y_dim: 512
