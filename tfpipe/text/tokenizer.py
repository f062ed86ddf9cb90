"""One interface for Hugging Face tokenizers (before and after their 1.0) and for functions."""

import copy
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfpipe.errors import StorageError, UsageError, import_extra
from tfpipe.storage import cache, folders, handles

_PADS = ("[PAD]", "<pad>", "<|pad|>", "<PAD>", "<|padding|>")
_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]", "<|im_end|>", "<|eot_id|>")


@dataclass(frozen=True)
class Encoded:
    ids: list[Any]
    second: list[int] | None = None  # how many tokens belong to each pair's first text
    truncated: Sequence[int] = ()  # the positions in `ids` of the texts that were cut


Encode = Callable[[list[Any], int | None], Encoded]  # takes texts or pairs, and a maximum length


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


def resolve(given: Any, key: str | None) -> Tokenizer:
    pad_id = getattr(given, "pad_token_id", None)
    inner = getattr(given, "backend_tokenizer", given)  # from the transformers package
    if isinstance(inner, str | os.PathLike):
        inner = _load(os.fspath(inner))
    if hasattr(inner, "to_str"):
        found = _hugging_face(inner.to_str(), pad_id)
    else:
        found = _function(inner, key, pad_id or 0)
    if (end_id := getattr(given, "eos_token_id", None)) is not None:
        found = replace(found, ends={"its own": end_id})
    if hasattr(given, "_switch_to_target_mode"):  # mBART, NLLB and Marian encode targets otherwise
        language = found.key and [found.key, getattr(given, "tgt_lang", None)]
        found = replace(found, target=_as_target(given), key=language)
    return found


def _function(given: Any, key: str | None, pad_id: int) -> Tokenizer:
    if not callable(given) and not hasattr(given, "encode"):
        raise UsageError(
            f"tokenizer is a name, a folder, a Tokenizer or a function, not {given!r}."
        )
    function = given if callable(given) else given.encode
    no_specials = {"add_special_tokens": False} if hasattr(given, "all_special_ids") else {}

    def ids(result: Any) -> Any:
        # Copied, since the function may refill one array.
        return copy.copy(getattr(result, "ids", getattr(result, "input_ids", result)))

    def encode(texts: list[Any], most: int | None) -> Encoded:
        return Encoded([ids(function(t) if isinstance(t, str) else function(*t)) for t in texts])

    def bare(texts: list[str]) -> list[Any]:
        return [ids(function(text, **no_specials)) for text in texts]

    unknown_id = getattr(given, "unk_token_id", None)
    return Tokenizer(encode, encode, bare, bare, key, pad_id, unknown_id=unknown_id)


def _as_target(given: Any) -> Encode:
    def encode(texts: list[str], most: int | None) -> Encoded:
        ids = given(text_target=texts).input_ids
        long = [i for i, some in enumerate(ids) if most and len(some) > most]
        for i in long:
            ids[i] = given(text_target=texts[i], truncation=True, max_length=most).input_ids
        return Encoded(ids, None, long)

    return encode


def _load(name: str) -> Any:
    kind = import_extra("tokenizers", "text").Tokenizer
    path = Path(name, "tokenizer.json") if folders.is_folder(name) else Path(name)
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


def _hugging_face(saved: str, pad_id: int | None) -> Tokenizer:
    """`saved` is the tokenizer's JSON."""
    library, settings = import_extra("tokenizers", "text"), json.loads(saved)

    @functools.cache
    def variant(most: int | None = None) -> Any:
        # Some tokenizers are saved with padding or truncation on. Override both.
        cut = {"max_length": most, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        changed = {"padding": None, "truncation": cut if most else None}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings | changed))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(texts: list[Any], most: int | None) -> Encoded:
        results = variant().encode_batch(texts)
        ids = [result.ids for result in results]
        long = [i for i, some in enumerate(ids) if most and len(some) > most]
        for i in long:
            results[i] = variant(most).encode_batch([texts[i]])[0]
            ids[i] = results[i].ids
        second = None if isinstance(texts[0], str) else [r.type_ids.count(0) for r in results]
        return Encoded(ids, second, [i for i in long if len(ids[i]) <= (most or 0)])

    def bare(texts: list[str]) -> list[Any]:
        return [result.ids for result in variant().encode_batch(texts, add_special_tokens=False)]

    # In a byte-level vocabulary, a word's first token holds the space before it.
    space = " " * ((settings.get("decoder") or {}).get("type") == "ByteLevel")
    model, to_id = settings["model"], variant().token_to_id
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
        cache.digest(model.get("vocab"))[:8],
        to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id"),
        {name: special[name] for name in _ENDS if name in special},
    )
