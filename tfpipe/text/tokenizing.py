"""Tokenizes inputs into one corpus, with a Hugging Face tokenizer or a function.

Until they are joined, each input is cached separately, so that ranks can divide the work and a
restart can resume it. A later corpus copies the inputs that it shares with an earlier one.
"""

import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.console import progress
from tfpipe.distributed.shared_work import divide_work
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, Error, UsageError
from tfpipe.parallel import threaded_map
from tfpipe.storage import PathLike, cache, serialization
from tfpipe.text import corpus, tasks
from tfpipe.text.adapters import EncodedTexts, Tokenizer
from tfpipe.text.corpus import Corpus, Writer
from tfpipe.text.items import Chat, Input, Item, TokenIds
from tfpipe.text.rows import BadRow
from tfpipe.text.tasks import LabelNames, TextTask

_KIND = "tokens-v5"
# Writes the ids, and returns the columns and notes.
_WriteCorpus = Callable[[Writer], tuple[dict[str, Any], dict[str, Any]]]


def tokenized(
    inputs: Sequence[Input],
    settings: object,
    task: TextTask,
    tokenizer: Tokenizer,
    world: World,
    cache_dir: PathLike | None,
) -> Corpus:
    """The corpus of all inputs, from the cache if it is there.

    `settings` is a JSON value with every option that decides the tokens. With None, nothing is
    cached.
    """
    with progress("Tokenizing", None, "texts") as advance:
        tokenize = partial(_tokenize, task, tokenizer, advance)
        return _joined(inputs, settings, tokenize, world, cache_dir)


def _joined(
    inputs: Sequence[Input],
    settings: object,
    tokenize: Callable[[Input, Writer], tuple[Any, Any]],
    world: World,
    cache_dir: PathLike | None,
) -> Corpus:
    if settings is None or any(file.key is None for file in inputs):
        writes = [partial(tokenize, file) for file in inputs]
        parts = (corpus.temporary(partial(_write_corpus, "", write)) for write in writes)
        if len(inputs) == 1:
            return next(parts)
        return corpus.temporary(partial(_write_corpus, "", partial(_merge, inputs, parts)))

    folder = cache.Cache.at(cache_dir)
    key = [[file.key for file in inputs], settings]
    entry = folder.entry(_KIND, key, filter(None, (file.path for file in inputs)))
    name = entry.path.name
    read = partial(corpus.read, name=name)

    def note_of(file: Input) -> cache.Entry:
        """It names a corpus that holds this input's tokens."""
        return folder.entry("tokens-held-v2", [file.key, settings], filter(None, [file.path]))

    @functools.lru_cache(1)
    def earlier(name: str) -> Corpus | None:
        path = entry.path.with_name(name)
        return cache.Entry(folder, path).read(partial(corpus.read, name=name))

    def write_input(file: Input, writer: Writer) -> tuple[Any, Any]:
        holder, number = note_of(file).read(serialization.read_value) or (None, 0)
        tokens = earlier(holder) if holder else None
        if tokens:
            return _copy_input(tokens, number, writer)
        return tokenize(file, writer)

    def noted(tokens: Corpus) -> Corpus:
        for number, file in enumerate(inputs):
            note_of(file).store(partial(serialization.write_value, [name, number]))
        return tokens

    def join(parts: Callable[[], Iterator[Corpus]]) -> Corpus:
        entry.store(partial(_write_file, name, lambda writer: _merge(inputs, parts(), writer)))
        return noted(read(entry.path))

    files = [partial(_write_file, name, partial(write_input, file)) for file in inputs]
    if len(inputs) == 1:
        return entry.read(read) or noted(entry.load(files[0], read))
    return divide_work(entry, files, read, join, partial(entry.read, read), world)


def _write_corpus(name: str, write: _WriteCorpus, writer: Writer) -> None:
    columns, notes = write(writer)
    writer.finish(columns, notes | {"name": name})


def _write_file(name: str, write: _WriteCorpus, path: Path) -> None:
    with open(path, "wb") as file:
        _write_corpus(name, write, Writer(file))


def _tokenize(
    task: TextTask,
    tokenizer: Tokenizer,
    advance: Callable[[int], object],
    file: Input,
    writer: Writer,
) -> tuple[Any, Any]:
    """Writes one input's ids, and returns the columns and notes to store with them."""
    names = LabelNames()
    kind = None
    stored_task = task.name
    several = False
    columns: dict[str, array[int]] = defaultdict(partial(array, "q"))
    for chunk, encoded in _encoded_chunks(file, task, tokenizer, names):
        kind = _kind(chunk[0])
        stored_task = tasks.stored_as(chunk[0], task)
        advance(len(chunk))
        done = len(writer.lengths)
        where = f"The tokenizer's result for {file.name}, {file.unit}"
        ids = writer.add(encoded.ids, where, [item.line for item in chunk])
        columns["truncated"].extend(done + place for place in encoded.truncated)
        columns["second"].extend(encoded.second or ())
        columns["answer_start"].extend(encoded.answer_starts)
        if tokenizer.unknown_id is not None:
            lengths = np.array(writer.lengths[done:])
            unknown = ids == tokenizer.unknown_id
            starts = np.cumsum(lengths) - lengths
            before = np.append(0, np.cumsum(unknown))
            ends = starts + (encoded.second if stored_task in tasks.ANNOTATED else lengths)
            columns["unknown"].extend((before[ends] - before[starts]).tolist())
        if stored_task == "words" or chunk[0].label is None:
            continue
        for item in chunk:
            several |= not isinstance(item.label, str)
            labels = [item.label] if isinstance(item.label, str) else item.label or []
            columns["label"].extend([names.code(name, item.line) for name in labels])
            columns["label_counts"].append(len(labels))
    if not several:
        columns.pop("label_counts", None)
    columns["label_lines"].extend(names.lines)
    columns["label_inputs"].extend([0] * len(names.lines))
    notes = {
        "kind": kind,
        "task": stored_task,
        "labels": list(names.codes),
        "classes": file.classes(),
        "tokenizer": tokenizer.vocabulary,
    }
    return {name: v for name, v in columns.items() if v or name == "label"}, notes


def _encoded_chunks(
    file: Input, task: TextTask, tokenizer: Tokenizer, names: LabelNames
) -> Iterator[tuple[list[Item], EncodedTexts]]:
    def encode(chunk: list[Item]) -> tuple[list[Item], EncodedTexts]:
        return chunk, _encode(file, chunk, task, tokenizer, names)

    chunks = corpus.chunks(_of_one_kind(file, task))
    if task.name != "chat":
        yield from map(encode, chunks)
        return
    # While the tokenizer works on one chunk without the GIL, Python fills in the next's template.
    with closing(threaded_map(encode, chunks, 2, name="tokenize")) as encoded:
        yield from encoded


def _of_one_kind(file: Input, task: TextTask) -> Iterator[Item]:
    first_kind = None
    for item in file.items():
        kind = _kind(item)
        first_kind = first_kind or kind
        if kind != first_kind:
            raise DataError(
                f"{file.name}, {file.unit} {item.line} holds {kind}, and earlier ones "
                f"hold {first_kind}. Make them alike."
            )
        if task.name != "plain" and isinstance(item.text, list):
            raise UsageError(f"Targets, answers and next_token need one text, not {kind}.")
        yield item


def _kind(item: Item) -> str:
    kinds = {str: "a text", tuple: "a pair", list: "words", Chat: "a chat", TokenIds: "token ids"}
    kind = kinds[type(item.text)]
    if isinstance(item.text, TokenIds):
        kind += " with a mask of labels," * (item.text.counted is not None)
        kind += " with token types," * (item.text.second is not None)
        kind += " that are tagged," * item.text.is_tagged
    return f"{kind} with{'out' * (item.label is None)} labels"


def _encode(
    file: Input, chunk: list[Item], task: TextTask, tokenizer: Tokenizer, names: LabelNames
) -> EncodedTexts:
    """If the tokenizer fails on a chunk, this tries each item alone, to name the bad one."""
    try:
        return tasks.encode(chunk, task, tokenizer, names)
    except Error:
        raise
    except Exception as error:
        if len(chunk) > 1:
            for item in chunk:
                _encode(file, [item], task, tokenizer, names)
        if isinstance(error, BadRow):
            raise DataError(f"{file.name}, {file.unit} {chunk[0].line} {error}") from None
        raise DataError(
            f"The tokenizer fails on {file.name}, {file.unit} {chunk[0].line}: {error!r}"
        ) from error


def _merge(inputs: Sequence[Input], parts: Iterable[Corpus], writer: Writer) -> tuple[Any, Any]:
    """Copies the inputs' corpora into one, so that any number of inputs needs one memory map.

    Their lists of label names are concatenated, so a name may appear more than once. The note
    `inputs` says where each input's rows and columns lie, for `_copy_input`.
    """
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    notes: dict[str, Any] = {}
    names: list[str] = []
    classes: dict[str, None] = {}
    first = inputs[0]
    several = False
    places: list[dict[str, Any]] = []
    filled: Counter[str] = Counter()
    for number, (file, part) in enumerate(zip(inputs, parts, strict=True)):
        count = len(part.lengths)
        spans = dict[str, list[int]]()
        places.append({"rows": [len(writer.lengths), count], "columns": spans, "notes": part.notes})
        if not count:
            continue
        if not notes:
            first = file
            notes = dict(part.notes)
        if part.notes["kind"] != notes["kind"]:
            raise DataError(
                f"{first.name} holds {notes['kind']}, and {file.name} {part.notes['kind']}. Name "
                "the columns with text= and label=, or pass label=False."
            )
        of_part = dict(part.columns)
        several |= "label_counts" in of_part
        of_part.setdefault("label_counts", np.ones(count, np.int64))
        if notes["task"] == "words":
            of_part["first_label"] = np.zeros(count, np.int64)
        shifts = {"truncated": len(writer.lengths), "label_inputs": number}
        shifts |= dict.fromkeys(("label", "first_label"), len(names))
        for name, values in of_part.items():
            pieces[name].append(values.astype(np.int64) + shifts.get(name, 0))
            if name in part.columns:
                spans[name] = [filled[name], len(values), shifts.get(name, 0)]
            filled[name] += len(values)
        names += part.notes["labels"]
        classes |= dict.fromkeys(part.notes["classes"] or ())
        writer.lengths.frombytes(part.lengths.tobytes())
        for block in part.blocks():
            writer.write(block)
    columns = {k: np.concatenate(v) for k, v in pieces.items() if several or k != "label_counts"}
    return columns, notes | {"labels": names, "classes": list(classes) or None, "inputs": places}


def _copy_input(joined: Corpus, number: int, writer: Writer) -> tuple[Any, Any]:
    """Writes one input of a corpus, as `_tokenize` did."""
    if "inputs" not in joined.notes:
        first = 0
        count = len(joined.lengths)
        columns = joined.columns
        notes = joined.notes
    else:
        place = joined.notes["inputs"][number]
        first, count = place["rows"]
        notes = place["notes"]
        columns = {}
        for name, (start, size, shift) in place["columns"].items():
            columns[name] = joined.columns[name][start : start + size] - shift
    lengths = joined.lengths[first : first + count]
    writer.lengths.frombytes(lengths.tobytes())
    for block in joined.blocks(int(joined.lengths[:first].sum()), int(lengths.sum())):
        writer.write(block)
    return columns, notes
