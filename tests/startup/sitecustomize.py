"""Halves the time to import TensorFlow in the hundreds of processes that the tests start.

TensorFlow and Keras import these packages if they are installed, for features that tfpipe doesn't
use. While those two load, the packages are hidden, as on a machine without them.
"""

import atexit
import gc
import sys

OPTIONAL = {"cv2", "jax", "matplotlib", "pandas", "scipy", "sklearn"}


class Hiding:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in OPTIONAL:
            specs = (getattr(sys.modules.get(m), "__spec__", None) for m in ("tensorflow", "keras"))
            if any(getattr(spec, "_initializing", False) for spec in specs):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)


sys.meta_path.insert(0, Hiding)
gc.set_threshold(1_000_000)  # imports make many objects and little garbage
atexit.register(gc.freeze)
