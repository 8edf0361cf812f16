# ANML: a network that adapts by SGD, gated by one that does not.
include: base.yaml
model: ANML
y_vocab: null
y_len: 1
inner_lr: 0.01
learnable_lr: true
