"""Tokenizes inputs into one corpus.

Until they are joined, each input is cached separately, so that ranks can divide the work and a
restart can resume it. A later corpus copies the inputs that it shares with an earlier one.
"""

import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.errors import DataError, Error, UsageError
from tfpipe.storage import PathLike, cache
from tfpipe.storage.division import divided
from tfpipe.text import corpus, tasks
from tfpipe.text.corpus import Corpus, Writer
from tfpipe.text.items import Input, Item
from tfpipe.text.tasks import Names, Task
from tfpipe.text.tokenizer import Encoded, Tokenizer
from tfpipe.world import World

_KIND = "tokens-v4"
Write = Callable[[Writer], tuple[dict[str, Any], dict[str, Any]]]  # returns columns and notes


def tokenized(
    inputs: Sequence[Input],
    settings: object,
    task: Task,
    tokenizer: Tokenizer,
    world: World,
    cache_dir: PathLike | None,
) -> Corpus:
    """The corpus of all inputs, from the cache if it is there.

    `settings` is a JSON value with every option that decides the tokens. With None, nothing is
    cached.
    """
    if settings is None or any(one.key is None for one in inputs):
        writes = [partial(_tokenize, one, task, tokenizer) for one in inputs]
        parts = (corpus.temporary(partial(_write_corpus, "", write)) for write in writes)
        if len(inputs) == 1:
            return next(parts)
        return corpus.temporary(partial(_write_corpus, "", partial(_merge, inputs, parts)))

    folder = cache.Cache.at(cache_dir)
    key = [[one.key for one in inputs], settings]
    entry = folder.entry(_KIND, key, filter(None, (one.path for one in inputs)))
    name = entry.path.name
    read = partial(corpus.read, name=name)

    def note_of(one: Input) -> cache.Entry:
        """It names a corpus that holds this input's tokens."""
        return folder.entry("tokens-held-v1", [one.key, settings], filter(None, [one.path]))

    @functools.lru_cache(1)
    def earlier(name: str) -> Corpus | None:
        path = entry.path.with_name(name)
        return cache.Entry(folder, path).read(partial(corpus.read, name=name))

    def write_input(one: Input, to: Writer) -> tuple[Any, Any]:
        holder, number = note_of(one).read(cache.read_value) or (None, 0)
        if holder and (found := earlier(holder)):
            return _copy_input(found, number, to)
        return _tokenize(one, task, tokenizer, to)

    def noted(found: Corpus) -> Corpus:
        for number, one in enumerate(inputs):
            note_of(one).store(partial(cache.write_value, [name, number]))
        return found

    def join(parts: Callable[[], Iterator[Corpus]]) -> Corpus:
        entry.store(partial(_write_file, name, lambda to: _merge(inputs, parts(), to)))
        return noted(read(entry.path))

    files = [partial(_write_file, name, partial(write_input, one)) for one in inputs]
    if len(inputs) == 1:
        return entry.read(read) or noted(entry.load(files[0], read))
    return divided(entry, files, read, join, partial(entry.read, read), world)


def _write_corpus(name: str, write: Write, to: Writer) -> None:
    columns, notes = write(to)
    to.finish(columns, notes | {"name": name})


def _write_file(name: str, write: Write, path: Path) -> None:
    with open(path, "wb") as file:
        _write_corpus(name, write, Writer(file))


def _tokenize(one: Input, task: Task, tokenizer: Tokenizer, to: Writer) -> tuple[Any, Any]:
    """Writes one input's ids, and returns the columns and notes to store with them."""
    names, kind, several = Names(), None, False
    columns: dict[str, array[int]] = defaultdict(partial(array, "q"))
    for chunk in corpus.chunks(one.items()):
        for item in chunk:
            if (kind := kind or _kind(item)) != _kind(item):
                raise DataError(
                    f"{one.name}, {one.unit} {item.line} holds {_kind(item)}, and earlier ones "
                    f"hold {kind}. Make them alike."
                )
        words = isinstance(chunk[0].text, list)
        if task.name != "plain" and not isinstance(chunk[0].text, str):
            raise UsageError(f"Targets, answers and next_token need one text, not {kind}.")
        encoded, done = _encode(one, chunk, task, tokenizer, names), len(to.lengths)
        where = f"The tokenizer's result for {one.name}, {one.unit}"
        ids = to.add(encoded.ids, where, [item.line for item in chunk])
        columns["truncated"].extend(done + place for place in encoded.truncated)
        columns["second"].extend(encoded.second or ())
        if tokenizer.unknown_id is not None:
            lengths, unknown = np.array(to.lengths[done:]), ids == tokenizer.unknown_id
            starts, before = np.cumsum(lengths) - lengths, np.append(0, np.cumsum(unknown))
            ends = starts + (encoded.second if words else lengths)
            columns["unknown"].extend((before[ends] - before[starts]).tolist())
        for item in chunk if chunk[0].label is not None and not words else ():
            own = [item.label] if isinstance(item.label, str) else item.label
            several |= own is item.label
            columns["label"].extend([names.code(name, item.line) for name in own])
            columns["label_counts"].append(len(own))
    if not several:
        columns.pop("label_counts", None)
    columns["label_lines"].extend(names.lines)
    columns["label_inputs"].extend([0] * len(names.lines))
    notes = {
        "kind": kind,
        "task": "words" if kind and words else task.name,
        "labels": list(names.codes),
        "classes": one.classes(),
        "tokenizer": tokenizer.vocabulary,
    }
    return {name: v for name, v in columns.items() if v or name == "label"}, notes


def _kind(item: Item) -> str:
    texts = {str: "a text", tuple: "a pair", list: "words"}[type(item.text)]
    return f"{texts} with{'out' * (item.label is None)} labels"


def _encode(
    one: Input, chunk: list[Item], task: Task, tokenizer: Tokenizer, names: Names
) -> Encoded:
    """If the tokenizer fails on a chunk, this tries each item alone, to name the bad one."""
    try:
        return tasks.encode(chunk, task, tokenizer, names)
    except Error:
        raise
    except Exception as error:
        for item in chunk if len(chunk) > 1 else ():
            _encode(one, [item], task, tokenizer, names)
        raise DataError(
            f"The tokenizer fails on {one.name}, {one.unit} {chunk[0].line}: {error!r}"
        ) from error


def _merge(inputs: Sequence[Input], parts: Iterable[Corpus], to: Writer) -> tuple[Any, Any]:
    """Copies the inputs' corpora into one, so that any number of inputs needs one memory map.

    Their lists of label names are concatenated, so a name may appear more than once. The note
    `inputs` says where each input's rows and columns lie, for `_copy_input`.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    notes: dict[str, Any] = {}
    names: list[str] = []
    classes: dict[str, None] = {}
    first, several = inputs[0], False
    places: list[dict[str, Any]] = []
    filled: Counter[str] = Counter()
    for number, (one, part) in enumerate(zip(inputs, parts, strict=True)):
        count, spans = len(part.lengths), dict[str, list[int]]()
        places.append({"rows": [len(to.lengths), count], "columns": spans, "notes": part.notes})
        if not count:
            continue
        if not notes:
            first, notes = one, dict(part.notes)
        if part.notes["kind"] != notes["kind"]:
            raise DataError(
                f"{first.name} holds {notes['kind']}, and {one.name} {part.notes['kind']}. Name "
                "the columns with text= and label=, or pass label=False."
            )
        own = dict(part.columns)
        several |= "label_counts" in own
        own.setdefault("label_counts", np.ones(count, np.int64))
        if notes["task"] == "words":
            own["first_label"] = np.zeros(count, np.int64)
        shifts = {"truncated": len(to.lengths), "label_inputs": number}
        shifts |= dict.fromkeys(("label", "first_label"), len(names))
        for name, values in own.items():
            found[name].append(values.astype(np.int64) + shifts.get(name, 0))
            if name in part.columns:
                spans[name] = [filled[name], len(values), shifts.get(name, 0)]
            filled[name] += len(values)
        names += part.notes["labels"]
        classes |= dict.fromkeys(part.notes["classes"] or ())
        to.lengths.frombytes(part.lengths.tobytes())
        for block in part.blocks():
            to.write(block)
    columns = {k: np.concatenate(v) for k, v in found.items() if several or k != "label_counts"}
    return columns, notes | {"labels": names, "classes": list(classes) or None, "inputs": places}


def _copy_input(joined: Corpus, number: int, to: Writer) -> tuple[Any, Any]:
    """Writes one input of a corpus, as `_tokenize` did."""
    if "inputs" not in joined.notes:
        first, count, columns, notes = 0, len(joined.lengths), joined.columns, joined.notes
    else:
        place = joined.notes["inputs"][number]
        (first, count), notes = place["rows"], place["notes"]
        spans = place["columns"].items()
        columns = {
            name: joined.columns[name][at : at + n] - shift for name, (at, n, shift) in spans
        }
    lengths = joined.lengths[first : first + count]
    to.lengths.frombytes(lengths.tobytes())
    for block in joined.blocks(int(joined.lengths[:first].sum()), int(lengths.sum())):
        to.write(block)
    return columns, notes
