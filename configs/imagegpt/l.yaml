# The paper's iGPT-L, with 1.4B parameters. The rate is an untuned guess, below S's.
image_size: 32
n_clusters: 512
hidden_size: 1536
n_layers: 48
n_heads: 16
batch_size: 128
max_steps: 1000000  # for ImageNet; a small set overfits long before, so give --epochs
warmup_steps: 10000  # one epoch of ImageNet
learning_rate: 1e-3
activation_checkpointing: true
