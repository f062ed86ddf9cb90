"""Slices and patches of 3D scans, and masks for whole scans."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
