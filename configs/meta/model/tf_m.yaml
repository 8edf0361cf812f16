# A medium transformer.
include: tf.yaml
tf_layers: 2
tf_heads: 8
hidden_dim: 512
tf_ff_dim: 1024
attn_loss_heads: 4
