# Predict by how much an image is turned. Any --data serves.
include: casia.yaml
dataset: casia_rot
output_type: vector
output_activation: angle
y_dim: 2
