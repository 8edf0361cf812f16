# The paper's iGPT-M, with 455M parameters. The rate is an untuned guess, below S's.
image_size: 32
n_clusters: 512
hidden_size: 1024
n_layers: 36
n_heads: 8
batch_size: 128
max_steps: 1000000  # for ImageNet; a small set overfits long before, so give --epochs
warmup_steps: 10000  # one epoch of ImageNet
learning_rate: 1e-3
activation_checkpointing: true
