"""Chooses the reader for a file, and checks that the options suit it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral

from tfpipe.errors import UsageError, check_choice, is_list
from tfpipe.text import arrow, conll, files
from tfpipe.text.fields import listed
from tfpipe.text.items import Item, Options

_SUFFIXES = {
    "table": ("csv", "tsv"),
    "jsonl": ("jsonl", "ndjson", "json"),
    "lines": (),
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow", "feather", "ipc"),
    "conll": ("conll", "iob", "bio", "iob2"),
    "conllu": ("conllu",),
}
ARROW = {"parquet": arrow.parquet_file, "arrow": arrow.ipc_file}


def check(options: Options) -> None:
    check_choice("format", options.format, (None, *_SUFFIXES))
    check_choice("header", options.header, (None, True, False))
    if not isinstance(options.quoted, bool | None):
        raise UsageError(f"quoted must be True, False or None, not {options.quoted!r}.")
    text, label, output = options.text, options.label, options.output
    if isinstance(text, bool) or len(listed(text)) > 2 or not _are_columns(text):
        raise UsageError(f"text is one column or a pair, not {text!r}.")
    flags = listed(label)
    if not _are_columns(label) or (is_list(label) and not 0 < len(set(flags)) == len(flags)):
        raise UsageError(f"label is a column, a list of different ones, or False, not {label!r}.")
    if isinstance(output, bool) or is_list(output) or not _are_columns(output):
        raise UsageError(f"target and answer take one column, not {output!r}.")
    separator = options.separator
    if (
        not isinstance(separator, str | None)
        or len(separator or "") > 1
        or separator in ('"', "\r")
    ):
        raise UsageError(f"separator is the one character between cells, not {separator!r}.")
    if (between := options.label_separator) is not None:
        if not isinstance(between, str) or not between:
            raise UsageError(f"label_separator must be a text such as '|', not {between!r}.")
        if label is False or is_list(label):
            raise UsageError(f"label_separator cuts one column of labels, but label is {label!r}.")


def _are_columns(given: object) -> bool:
    return all(isinstance(c, str | Integral) and not isinstance(c, bool) for c in listed(given))


def of(name: str, options: Options) -> str:
    """The format of the file `name`: the one given, or else that of its suffix or the options."""
    suffix = name.lower().removesuffix(".gz").removesuffix(".zip").rpartition(".")[2]
    by_suffix = next((format for format, own in _SUFFIXES.items() if suffix in own), None)
    for_rows = options.output is not None or options.label_separator or is_list(options.label)
    for_tables = (
        listed(options.text)
        or listed(options.label)
        or options.separator not in (None, "", "\n")
        or (options.header, options.quoted) != (None, None)
    )
    format = options.format or by_suffix or ("table" if for_rows or for_tables else "lines")
    if for_rows and format in ("lines", "conll", "conllu"):
        raise UsageError(
            f"{name} is read as format={format!r}, which has no target, answer or several "
            "labels for a text. Leave those options out, or pass another format."
        )
    if format.startswith("conll") and len(listed(options.text)) > 1:
        raise UsageError(f"{name} is a CoNLL file, so text is one column, not {options.text!r}.")
    if format == "table" and options.separator == "\n":
        raise UsageError(f"{name} is read as a table, but separator='\\n' needs format='lines'.")
    if format in ARROW:
        arrow.library()  # report a missing pyarrow before any file is tokenized
    return format


def items(format: str, path: str, options: Options) -> Iterator[Item]:
    if format in ARROW:
        return arrow.items(path, partial(ARROW[format], path), options)
    readers: dict[str, Callable[[str, Options], Iterator[Item]]] = {
        "table": files.table,
        "jsonl": files.json_lines,
        "lines": files.plain_lines,
        "conll": conll.items,
        "conllu": partial(conll.items, universal=True),
    }
    return readers[format](path, options)


def classes(format: str, path: str, options: Options) -> Sequence[str] | None:
    if format in ARROW:
        return arrow.classes(path, partial(ARROW[format], path), options)
    read = {"table": files.table_classes, "jsonl": files.json_classes}.get(format)
    return read(path, options) if read else None
