# CASIA handwriting, as class folders given by --data.
include: images.yaml
dataset: casia
x_c: 1
meta_test_tasks: 1000
