"""Tables as people save them, and their columns as arrays."""

from tfpipe.tables.decoding import lines
from tfpipe.tables.reading import Row, Table, identifier, key, read, rows, spelling, write

__all__ = ["Row", "Table", "identifier", "key", "lines", "read", "rows", "spelling", "write"]
