"""Tokenizes inputs into one corpus, with a Hugging Face tokenizer or a function.

An example is stored as one sequence of numbers. If it has two parts, the column `second` says where
the second part starts:

| Task | First part | Second part |
|---|---|---|
| plain, next | The text, or a pair's first | A pair's second |
| answer | The prompt | The answer |
| target | The source | The target |
| words | The tokens | Each token's word number, then each token's label |

Until they are joined, each input is cached separately, so that ranks can divide the work and a
restart can resume it. A later corpus copies the inputs that it shares with an earlier one.
"""

import copy
import functools
import hashlib
import itertools
import json
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import check_int
from tfpipe.distributed.shared_work import divide_work
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, Error, StorageError, UsageError, import_extra
from tfpipe.storage import PathLike, cache, folders, handles, identity, serialization
from tfpipe.text import corpus
from tfpipe.text.corpus import Corpus, Writer, ids_as_list
from tfpipe.text.items import Input, Item

_KIND = "tokens-v4"
# Writes the ids, and returns the columns and notes.
_WriteCorpus = Callable[[Writer], tuple[dict[str, Any], dict[str, Any]]]

_PADS = ("[PAD]", "<pad>", "<|pad|>", "<PAD>", "<|padding|>")
_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]", "<|im_end|>", "<|eot_id|>")


@dataclass(frozen=True)
class EncodedTexts:
    ids: list[Any]
    second: list[int] | None = None  # how many tokens belong to each pair's first text
    truncated: Sequence[int] = ()  # the positions in `ids` of the texts that were cut


# Takes texts or pairs, and a maximum length.
Encode = Callable[[list[Any], int | None], EncodedTexts]


@dataclass(frozen=True)
class Tokenizer:
    """A user's tokenizer, as the functions and facts that tfpipe needs.

    Only a Hugging Face tokenizer cuts texts here, since it can keep their closing token. A
    function's ids are cut when they are read.

    Attributes:
        encode: Encodes texts or pairs, with special tokens.
        target: The same for targets, which some tokenizers treat differently.
        bare: Encodes texts without special tokens.
        words: Encodes single words without special tokens, as if each followed a space.
        key: A JSON value that changes when its results do. With None, they are not cached.
        vocabulary: A digest of the vocabulary, if that is known.
        ends: The tokens that may end a text, with their ids.
    """

    encode: Encode
    target: Encode
    bare: Callable[[list[str]], list[Any]]
    words: Callable[[list[str]], list[Any]]
    key: object
    pad_id: int = 0
    vocabulary: str | None = None
    unknown_id: int | None = None
    ends: dict[str, int] = field(default_factory=dict)


def as_tokenizer(given: Any, key: str | None) -> Tokenizer:
    pad_id = getattr(given, "pad_token_id", None)
    inner = getattr(given, "backend_tokenizer", given)  # from the transformers package
    if isinstance(inner, str | os.PathLike):
        inner = _load(os.fspath(inner))
    if hasattr(inner, "to_str"):
        tokenizer = _from_hugging_face(inner.to_str(), pad_id)
    else:
        tokenizer = _from_function(inner, key, pad_id or 0)
    end_id = getattr(given, "eos_token_id", None)
    if end_id is not None:
        tokenizer = replace(tokenizer, ends={"its own": end_id})
    if hasattr(given, "_switch_to_target_mode"):  # mBART, NLLB and Marian encode targets otherwise
        language = tokenizer.key and [tokenizer.key, getattr(given, "tgt_lang", None)]
        tokenizer = replace(tokenizer, target=_as_target(given), key=language)
    return tokenizer


def _from_function(given: Any, key: str | None, pad_id: int) -> Tokenizer:
    if not callable(given) and not hasattr(given, "encode"):
        raise UsageError(
            f"tokenizer is a name, a folder, a Tokenizer or a function, not {given!r}."
        )
    function = given if callable(given) else given.encode
    if hasattr(given, "all_special_ids"):
        no_specials = {"add_special_tokens": False}
    else:
        no_specials = {}

    def ids(result: Any) -> Any:
        # Copied, since the function may refill one array.
        return copy.copy(getattr(result, "ids", getattr(result, "input_ids", result)))

    def encode(texts: list[Any], max_length: int | None) -> EncodedTexts:
        return EncodedTexts(
            [ids(function(t) if isinstance(t, str) else function(*t)) for t in texts]
        )

    def bare(texts: list[str]) -> list[Any]:
        return [ids(function(text, **no_specials)) for text in texts]

    unknown_id = getattr(given, "unk_token_id", None)
    return Tokenizer(encode, encode, bare, bare, key, pad_id, unknown_id=unknown_id)


def _as_target(given: Any) -> Encode:
    def encode(texts: list[str], max_length: int | None) -> EncodedTexts:
        ids = given(text_target=texts).input_ids
        long = [i for i, row in enumerate(ids) if max_length and len(row) > max_length]
        for i in long:
            ids[i] = given(text_target=texts[i], truncation=True, max_length=max_length).input_ids
        return EncodedTexts(ids, None, long)

    return encode


def _load(name: str) -> Any:
    kind = import_extra("tokenizers", "text").Tokenizer
    if folders.is_folder(name):
        path = Path(name, "tokenizer.json")
    else:
        path = Path(name)
    try:
        if folders.exists(name):
            return kind.from_buffer(handles.read_bytes(path))
        return kind.from_pretrained(name)
    except StorageError:
        raise
    except Exception as error:  # the library raises plain Exceptions
        raise UsageError(
            f"The tokenizer {name} can't be loaded ({str(error).strip().splitlines()[0]}). "
            "Without a network, give a folder that holds its tokenizer.json."
        ) from error


def _from_hugging_face(saved: str, pad_id: int | None) -> Tokenizer:
    """`saved` is the tokenizer's JSON."""
    library = import_extra("tokenizers", "text")
    settings = json.loads(saved)

    @functools.cache
    def variant(max_length: int | None = None) -> Any:
        # Some tokenizers are saved with padding or truncation on. Override both.
        cut = {
            "max_length": max_length,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        }
        changed = {"padding": None, "truncation": cut if max_length else None}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings | changed))
        if not hasattr(tokenizer, "compile"):
            return tokenizer
        return tokenizer.compile()

    def encode(texts: list[Any], max_length: int | None) -> EncodedTexts:
        results = variant().encode_batch(texts)
        ids = [result.ids for result in results]
        long = [i for i, row in enumerate(ids) if max_length and len(row) > max_length]
        for i in long:
            results[i] = variant(max_length).encode_batch([texts[i]])[0]
            ids[i] = results[i].ids
        if isinstance(texts[0], str):
            second = None
        else:
            second = [r.type_ids.count(0) for r in results]
        return EncodedTexts(ids, second, [i for i in long if len(ids[i]) <= (max_length or 0)])

    def bare(texts: list[str]) -> list[Any]:
        return [result.ids for result in variant().encode_batch(texts, add_special_tokens=False)]

    # In a byte-level vocabulary, a word's first token holds the space before it.
    space = " " * ((settings.get("decoder") or {}).get("type") == "ByteLevel")
    model = settings["model"]
    to_id = variant().token_to_id
    known = [pad_id, (settings.get("padding") or {}).get("pad_id"), *map(to_id, _PADS)]
    special = {t["content"]: t["id"] for t in settings.get("added_tokens", ()) if t["special"]}
    canonical = json.dumps(settings, sort_keys=True).encode()
    return Tokenizer(
        encode,
        encode,
        bare,
        lambda words: bare([space + word for word in words]),
        [hashlib.sha256(canonical).hexdigest(), library.__version__],
        next((number for number in known if number is not None), 0),
        identity.digest(model.get("vocab"))[:8],
        to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id"),
        {name: special[name] for name in _ENDS if name in special},
    )


@dataclass(frozen=True)
class TextTask:
    """The options that decide what is stored. All are JSON values."""

    name: str
    max_length: int | None = None
    max_target_length: int | None = None
    end_id: int | None = None


def choose_task(target: object, answer: object, next_token: bool, labels: object) -> str:
    """The name of the task. An argument is None or False if the user didn't give it."""
    given = {"target": target, "answer": answer, "next": next_token or None, "plain": labels}
    chosen = [name for name, value in given.items() if value is not None and value is not False]
    if len(chosen) > 1:
        raise UsageError("Give only one of labels, targets, answers and next_token.")
    return chosen[0] if chosen else "plain"


def end_token(tokenizer: Tokenizer, end_id: Any) -> int | None:
    """The id that the user's `end_id` stands for, or None to add no end token."""
    if end_id is None:
        return None
    if end_id != "auto":
        check_int("end_id", end_id, 0)
        return int(end_id)
    if len(tokenizer.ends) > 1 or (tokenizer.vocabulary and not tokenizer.ends):
        candidates = ", ".join(f"{name} is {number}" for name, number in tokenizer.ends.items())
        raise UsageError(
            f"It isn't clear which token ends a text ({candidates or 'none has a usual name'}). "
            "Give its id as end_id=, or None to add none."
        )
    return next(iter(tokenizer.ends.values()), None)


@dataclass
class _LabelNames:
    """Numbers the label names in the order in which they first appear."""

    codes: dict[str, int] = field(default_factory=dict)
    lines: list[int] = field(default_factory=list)  # the line on which each name first appears

    def code(self, name: str, line: int) -> int:
        if name not in self.codes:
            self.codes[name] = len(self.lines)
            self.lines.append(line)
        return self.codes[name]


def _encode_for_task(
    items: list[Item], task: TextTask, tokenizer: Tokenizer, names: _LabelNames
) -> EncodedTexts:
    texts: list[Any] = [item.text for item in items]
    outputs: list[Any] = [item.output for item in items]
    if isinstance(texts[0], list):
        return _encode_words(items, task.max_length, tokenizer, names)
    if task.name == "plain":
        return tokenizer.encode(texts, task.max_length)
    if task.name == "target":
        first = tokenizer.encode(texts, task.max_length)
        second = tokenizer.target(outputs, task.max_target_length)
        return _concatenated(first.ids, second.ids, [*first.truncated, *second.truncated])
    # These are stored whole and cut when they are read, so a text that is cut has no end token.
    ids = tokenizer.encode(texts, None).ids
    if task.name == "next":
        return EncodedTexts([_ended(row, task.end_id) for row in ids])
    return _concatenated(ids, [_ended(row, task.end_id) for row in tokenizer.bare(outputs)])


def _concatenated(
    first: Sequence[Any], second: Sequence[Any], truncated: Sequence[int] = ()
) -> EncodedTexts:
    heads = list(map(ids_as_list, first))
    ids = [head + ids_as_list(tail) for head, tail in zip(heads, second, strict=True)]
    return EncodedTexts(ids, list(map(len, heads)), truncated)


def _ended(ids: Any, end_id: int | None) -> list[int]:
    ids = ids_as_list(ids)
    if end_id is None or ids[-1:] == [end_id]:
        return ids
    return [*ids, end_id]


def _encode_words(
    items: list[Item], max_length: int | None, tokenizer: Tokenizer, names: _LabelNames
) -> EncodedTexts:
    """Encodes lists of words. A word's label goes to its first token. -1 means no word or label."""
    distinct = list({word: None for item in items for word in item.text})
    pieces = dict(zip(distinct, map(ids_as_list, tokenizer.words(distinct)), strict=True))
    before, after = _special_tokens(tokenizer)
    rows = []
    truncated = []
    for place, item in enumerate(items):
        labels = item.label or itertools.repeat(None)
        row = [(token, -1, -1) for token in before]
        for number, (word, label) in enumerate(zip(item.text, labels, strict=False)):
            code = -1 if label is None else names.code(label, item.line)
            row += [(token, number, -1 if n else code) for n, token in enumerate(pieces[word])]
        if max_length and len(row) + len(after) > max_length >= len(after):
            del row[max_length - len(after) :]
            truncated.append(place)
        row += [(token, -1, -1) for token in after]
        rows.append([value for column in zip(*row, strict=True) for value in column])
    return EncodedTexts(rows, [len(row) // 3 for row in rows], truncated)


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and those that it puts after it."""
    if tokenizer.vocabulary is None:
        return [], []
    whole = tokenizer.encode(["a"], None).ids[0]
    bare = tokenizer.bare(["a"])[0]
    start = next(offset for offset in range(len(whole) + 1) if whole[offset:][: len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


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
    if settings is None or any(file.key is None for file in inputs):
        writes = [partial(_tokenize, file, task, tokenizer) for file in inputs]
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
        return folder.entry("tokens-held-v1", [file.key, settings], filter(None, [file.path]))

    @functools.lru_cache(1)
    def earlier(name: str) -> Corpus | None:
        path = entry.path.with_name(name)
        return cache.Entry(folder, path).read(partial(corpus.read, name=name))

    def write_input(file: Input, writer: Writer) -> tuple[Any, Any]:
        holder, number = note_of(file).read(serialization.read_value) or (None, 0)
        tokens = earlier(holder) if holder else None
        if tokens:
            return _copy_input(tokens, number, writer)
        return _tokenize(file, task, tokenizer, writer)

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


def _tokenize(file: Input, task: TextTask, tokenizer: Tokenizer, writer: Writer) -> tuple[Any, Any]:
    """Writes one input's ids, and returns the columns and notes to store with them."""
    names = _LabelNames()
    kind = None
    several = False
    columns: dict[str, array[int]] = defaultdict(partial(array, "q"))
    for chunk in corpus.chunks(file.items()):
        for item in chunk:
            kind = kind or _kind(item)
            if _kind(item) != kind:
                raise DataError(
                    f"{file.name}, {file.unit} {item.line} holds {_kind(item)}, and earlier ones "
                    f"hold {kind}. Make them alike."
                )
        words = isinstance(chunk[0].text, list)
        if task.name != "plain" and not isinstance(chunk[0].text, str):
            raise UsageError(f"Targets, answers and next_token need one text, not {kind}.")
        encoded = _encode(file, chunk, task, tokenizer, names)
        done = len(writer.lengths)
        where = f"The tokenizer's result for {file.name}, {file.unit}"
        ids = writer.add(encoded.ids, where, [item.line for item in chunk])
        columns["truncated"].extend(done + place for place in encoded.truncated)
        columns["second"].extend(encoded.second or ())
        if tokenizer.unknown_id is not None:
            lengths = np.array(writer.lengths[done:])
            unknown = ids == tokenizer.unknown_id
            starts = np.cumsum(lengths) - lengths
            before = np.append(0, np.cumsum(unknown))
            ends = starts + (encoded.second if words else lengths)
            columns["unknown"].extend((before[ends] - before[starts]).tolist())
        if words or chunk[0].label is None:
            continue
        for item in chunk:
            several |= not isinstance(item.label, str)
            labels = [item.label] if isinstance(item.label, str) else item.label
            columns["label"].extend([names.code(name, item.line) for name in labels])
            columns["label_counts"].append(len(labels))
    if not several:
        columns.pop("label_counts", None)
    columns["label_lines"].extend(names.lines)
    columns["label_inputs"].extend([0] * len(names.lines))
    notes = {
        "kind": kind,
        "task": "words" if kind and words else task.name,
        "labels": list(names.codes),
        "classes": file.classes(),
        "tokenizer": tokenizer.vocabulary,
    }
    return {name: v for name, v in columns.items() if v or name == "label"}, notes


def _kind(item: Item) -> str:
    texts = {str: "a text", tuple: "a pair", list: "words"}[type(item.text)]
    return f"{texts} with{'out' * (item.label is None)} labels"


def _encode(
    file: Input, chunk: list[Item], task: TextTask, tokenizer: Tokenizer, names: _LabelNames
) -> EncodedTexts:
    """If the tokenizer fails on a chunk, this tries each item alone, to name the bad one."""
    try:
        return _encode_for_task(chunk, task, tokenizer, names)
    except Error:
        raise
    except Exception as error:
        if len(chunk) > 1:
            for item in chunk:
                _encode(file, [item], task, tokenizer, names)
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
