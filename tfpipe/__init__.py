"""tf.data input pipelines that see every example exactly once, on any number of ranks."""

import lazy_loader

__version__ = "0.3.0"

# The public names are in __init__.pyi. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("torch")  # or `from tfpipe import *` would hide PyTorch itself
