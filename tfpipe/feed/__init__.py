"""From NumPy batches to tf.data and Keras: the only part of the core that imports TensorFlow."""
