# Labels of 3 tokens.
include: tf.yaml
y_vocab: 8
y_len: 3
