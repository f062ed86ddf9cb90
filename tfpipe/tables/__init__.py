"""Tables as users save them, and their columns as arrays."""

from tfpipe.tables.cells import comparable, identifier, key, spelling
from tfpipe.tables.decoding import lines
from tfpipe.tables.reading import Row, Table, read, rows, write

__all__ = [
    "Row",
    "Table",
    "comparable",
    "identifier",
    "key",
    "lines",
    "read",
    "rows",
    "spelling",
    "write",
]
