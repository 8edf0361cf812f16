# From a noisy sine wave to the same wave at another phase.
dataset: sine
tasks: 20
train_shots: 5
test_shots: 5
input_type: vector
output_type: vector
output_activation: none
x_dim: 50
y_dim: 50
