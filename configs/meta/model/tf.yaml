# The continual transformer. A null y_vocab is one code for each task.
include: base.yaml
model: ContinualTransformer
y_vocab: null
y_len: 1
tf_attn: vanilla
tf_layers: 4
tf_heads: 8
tf_ff_dim: 1024
tf_dropout: 0.1
tf_ln: false
qk_dim: 64
v_dim: 64
attn_loss: 1.0
attn_loss_heads: 4
attn_loss_steps: 10000
distributed_loss: false
distributed_loss_steps: 10000
