"""The optional C extension, and an install without TensorFlow. All else is in setup.cfg."""

import configparser
import os

from setuptools import Extension, setup

native = Extension(
    "tfpipe.storage._native", ["tfpipe/storage/_native.c"], optional=True, py_limited_api=True
)
options = {}
if os.environ.get("TFPIPE_WITHOUT_TENSORFLOW") == "1":  # an extra can only add requirements
    settings = configparser.ConfigParser()
    settings.read("setup.cfg")
    required = settings["options"]["install_requires"].split()
    options["install_requires"] = [r for r in required if not r.startswith(("tensorflow", "keras"))]
setup(ext_modules=[native], **options)
