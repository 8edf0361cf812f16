# Labels of 2 tokens.
include: tf.yaml
y_vocab: 8
y_len: 2
