# MS-Celeb-1M, as class folders given by --data.
include: images.yaml
dataset: celeb
meta_test_tasks: 1000
