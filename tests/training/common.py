import numpy as np
import tensorflow as tf

SPEC = {"x": tf.io.FixedLenFeature((4,), tf.float32), "y": tf.io.FixedLenFeature((1,), tf.float32)}


def distance(weights, others):
    return max(np.abs(a - b).max() for a, b in zip(weights, others, strict=True))
