# Learns visibly in minutes on a CPU. These are also the script's defaults.
image_size: 16
n_clusters: 32
hidden_size: 64
n_layers: 4
n_heads: 2
batch_size: 32
epochs: 1
warmup_steps: 100
learning_rate: 5e-3
