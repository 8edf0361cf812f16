# The ten offline digits.
include: images.yaml
dataset: digits
tasks: 3
x_c: 1
x_h: 16
x_w: 16
meta_test_tasks: 4
