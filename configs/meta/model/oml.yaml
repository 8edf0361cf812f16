# OML: a fixed encoder under a small network that adapts by SGD.
include: base.yaml
model: OML
y_vocab: null
y_len: 1
inner_lr: 0.03
learnable_lr: true
