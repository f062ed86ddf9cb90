"""From NumPy arrays to a `tf.data.Dataset`. It doesn't know where they came from."""
