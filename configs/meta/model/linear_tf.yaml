# Linear attention.
include: tf.yaml
tf_attn: elu
qk_dim: 512
v_dim: 512
