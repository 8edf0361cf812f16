# The paper's iGPT-S, with 76M parameters. The rate is the paper's.
image_size: 32
n_clusters: 512
hidden_size: 512
n_layers: 24
n_heads: 8
batch_size: 128
max_steps: 1000000  # for ImageNet; a small set overfits long before, so give --epochs
warmup_steps: 10000  # one epoch of ImageNet
learning_rate: 3e-3
