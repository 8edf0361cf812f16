# The settings of myoons/image-gpt-pytorch, under its key names.
name: xs
n_pixels: 32
n_clusters: 6
hidden_size: 8
n_layers: 4
n_heads: 2
embed_pdrop: 0.5
attn_pdrop: 0.5
resid_pdrop: 0.5
mlp_pdrop: 0.5
batch_size: 64
total_steps: 100000
warmup_steps: 500
optimizer: adamw
learning_rate: 1e-4
weight_decay: 0.1
betas: [0.9, 0.95]
