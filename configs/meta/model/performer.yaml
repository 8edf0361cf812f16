# Performer's random features, drawn once.
include: tf.yaml
tf_attn: favor
qk_dim: 128
v_dim: 512
favor_dim: 128
favor_stabilize: true
favor_redraw: 1000000000
distributed_loss: true
