# ALPaCA: Bayesian linear regression on learned features.
include: base.yaml
model: ALPaCA
optim_args: {lr: 0.003}
