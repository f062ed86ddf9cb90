"""The optional C extension. Everything else is in setup.cfg."""

from setuptools import Extension, setup

native = Extension(
    "tfpipe.storage._native", ["tfpipe/storage/_native.c"], optional=True, py_limited_api=True
)
setup(ext_modules=[native])
