# A small transformer.
include: tf.yaml
tf_layers: 2
tf_heads: 4
hidden_dim: 256
tf_ff_dim: 512
attn_loss_heads: 2
