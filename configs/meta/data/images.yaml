# Any labelled images, given by --data. A fifth of the classes, and at least `tasks`, are for meta-testing.
dataset: images
tasks: 20
train_shots: 5
test_shots: 5
input_type: image
output_type: class
x_c: 3
x_h: 32
x_w: 32
