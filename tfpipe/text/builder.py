"""`from_text`: a text file, tokenized once."""

from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tfpipe.errors import DataError, check_int
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.text import corpus, inputs, labels, sequences
from tfpipe.text.items import Column, Item, Options
from tfpipe.text.tokenizer import Encoded, Tokenizer, resolve
from tfpipe.world import World


def from_text(
    path: PathLike,
    tokenizer: Any,
    *,
    global_batch_size: int,
    seed: int = 0,
    shuffle: bool = True,
    remainder: str = "pad",
    world: World | None = None,
    text: Column | Sequence[Column] | None = None,
    label: Column | bool | None = None,
    header: bool | None = None,
    separator: str | None = None,
    format: str | None = None,
    buckets: sequences.Buckets = 16,
    classes: Sequence[Any] | None = None,
    max_length: int | None = None,
    max_tokens: int | None = None,
    pad_to_multiple_of: int = 1,
    pad_id: int | None = None,
    padding_side: str = "right",
    noise: float = 0.1,
    cache_dir: PathLike | None = None,
    tokenizer_key: str | None = None,
) -> sequences.TextPipeline:
    """Like `from_sequences`, for CSV, TSV, JSON Lines or plain lines, each also as `.gz`.

    Args:
        tokenizer: A Hugging Face name, folder or object; or a function from a text to its ids.
        text, label: Columns by name, or by number from 0. Two text columns make a pair, and add
            `segment_ids`. The defaults are the usual names; `label=False` reads none.
        header: Whether a table has one. It is needed only where its names aren't known.
        format: "table", "jsonl" or "lines", where the file's suffix doesn't tell.
        pad_id: The default is the tokenizer's.
        tokenizer_key: Lets a function's results be cached. Change it when the function changes.
    """
    if max_length is not None:
        check_int("max_length", max_length)
    columns = text, label, header, separator, format
    given = inputs.resolve(path, Options(*columns))
    items, ours = given[0].items(), resolve(tokenizer, max_length, tokenizer_key)
    write = partial(_tokenize, path, items, ours)

    def make(target: Path) -> None:
        with open(target, "wb") as file:
            write(corpus.Writer(file))

    if ours.key is None:
        tokens = corpus.temporary(write)
    else:
        key = [cache.source_key(path), columns, ours.key]
        tokens = cache.opened("tokens-v2", key, make, _open, cache_dir)

    found = None
    if names := tokens.notes["labels"]:
        lines = tokens.columns["label_lines"]
        found = labels.from_names(
            names, tokens.columns["label"], classes, lambda n: f"{path}, line {lines[n]}: the label"
        )
    return sequences.build(
        tokens,
        found,
        (global_batch_size, seed, shuffle, remainder),
        (buckets, noise, pad_to_multiple_of, max_tokens),
        world,
        max_length,
        ours.pad_id if pad_id is None else pad_id,
        padding_side,
        partial(inputs.other_columns, given),
    )


def _open(path: Path) -> corpus.Corpus:
    with open(path, "rb") as file:
        return corpus.read(file)


def _tokenize(
    path: PathLike, items: Iterable[Item], tokenizer: Tokenizer, to: corpus.Writer
) -> None:
    names: dict[str, int] = {}
    columns = {name: array("q") for name in ("label", "label_lines", "second", "truncated")}
    for chunk in corpus.chunks(items):
        encoded = _encode(path, chunk, tokenizer)
        columns["truncated"].extend(len(to.lengths) + place for place in encoded.truncated)
        to.add(
            encoded.ids, f"The tokenizer's result for {path}, line", [item.line for item in chunk]
        )
        columns["second"].extend(encoded.second or ())
        for line, _, label, *_ in chunk:
            if label is not None:
                if label not in names:
                    columns["label_lines"].append(line)
                columns["label"].append(names.setdefault(label, len(names)))
    if not to.lengths:
        raise DataError(f"{path} has no texts. Check that it is the right file.")
    used = {name: values for name, values in columns.items() if values}
    to.finish(used, {"labels": list(names), "tokenizer": tokenizer.vocabulary})


def _encode(path: PathLike, chunk: list[Item], tokenizer: Tokenizer) -> Encoded:
    try:
        return tokenizer.encode([item.text for item in chunk])
    except Exception as error:
        for item in chunk if len(chunk) > 1 else ():
            _encode(path, [item], tokenizer)
        raise DataError(
            f"The tokenizer fails on {path}, line {chunk[0].line}: {error!r}"
        ) from error
