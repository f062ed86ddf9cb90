"""What `from_text` is given, as a list of inputs."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from tfpipe.blocks import Arrays
from tfpipe.errors import DataError
from tfpipe.storage import cache
from tfpipe.text import files
from tfpipe.text.items import Input, Options


def resolve(given: Any, options: Options) -> list[Input]:
    if not os.path.isfile(given):
        raise DataError(f"{given} is not a file. Check the path.")
    columns = options.text, options.label, options.header, options.separator, options.format
    read = partial(files.read, os.path.abspath(given), *columns)
    return [Input(str(given), read, cache.source_key(given))]


def other_columns(inputs: Sequence[Input]) -> Arrays:
    """The columns that hold neither text nor labels. It reads the inputs again."""
    return files.other_columns(item for one in inputs for item in one.items())
