# The background set is for meta-training, and the evaluation set for meta-testing.
include: images.yaml
dataset: omniglot
x_c: 1
