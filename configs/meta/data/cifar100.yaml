# Each class has its 600 training and test images.
include: images.yaml
dataset: cifar100
meta_test_tasks: 40
