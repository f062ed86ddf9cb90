"""One interface for Hugging Face's tokenizers, before and after their 1.0, and for functions."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfpipe.errors import UsageError, import_extra
from tfpipe.storage import cache
from tfpipe.text.items import Text

_PADS = ("[PAD]", "<pad>", "<|pad|>", "<PAD>", "<|padding|>")


@dataclass(frozen=True)
class Encoded:
    ids: list[Any]
    second: list[int] | None = None  # how many tokens belong to each pair's first text
    truncated: Sequence[int] = ()  # the places of the texts that were cut


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[Text]], Encoded]
    key: object  # None if nothing tells when its results change
    pad_id: int = 0
    vocabulary: str | None = None  # a digest, where it is known


def resolve(given: Any, max_length: int | None, key: str | None) -> Tokenizer:
    pad_id = getattr(given, "pad_token_id", None)
    given = getattr(given, "backend_tokenizer", given)  # from the transformers package
    if isinstance(given, str | os.PathLike):
        given = _load(os.fspath(given))
    if hasattr(given, "to_str"):
        return _hugging_face(given.to_str(), max_length, pad_id)
    if not callable(given) and not hasattr(given, "encode"):
        raise UsageError(
            f"tokenizer is a name, a folder, a Tokenizer or a function, not {given!r}."
        )
    function = given if callable(given) else given.encode

    def encode(texts: list[Text]) -> Encoded:
        results = [function(text) if isinstance(text, str) else function(*text) for text in texts]
        return Encoded([getattr(r, "ids", getattr(r, "input_ids", r)) for r in results])

    return Tokenizer(encode, key, pad_id or 0)


def _load(name: str) -> Any:
    kind = import_extra("tokenizers", "text").Tokenizer
    path = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
    try:
        local = os.path.exists(name)
        return kind.from_file(str(path)) if local else kind.from_pretrained(name)
    except Exception as error:  # the library raises plain Exceptions
        raise UsageError(
            f"The tokenizer {name} can't be loaded ({str(error).strip().splitlines()[0]}). "
            "Without a network, give a folder that holds its tokenizer.json."
        ) from error


def _hugging_face(saved: str, max_length: int | None, pad_id: int | None) -> Tokenizer:
    library, settings = import_extra("tokenizers", "text"), json.loads(saved)

    def variant(truncation: dict[str, Any] | None) -> Any:
        # Some are stored with padding and truncation on, and neither may happen unasked.
        text = json.dumps({**settings, "padding": None, "truncation": truncation})
        tokenizer = library.Tokenizer.from_str(text)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    whole = variant(None)
    cut = {"max_length": max_length, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    short = variant(cut) if max_length else None  # it keeps the closing special token

    def encode(texts: list[Text]) -> Encoded:
        results = whole.encode_batch(texts)
        ids = [result.ids for result in results]
        long = [i for i, some in enumerate(ids) if max_length and len(some) > max_length]
        for i in long:
            results[i] = short.encode_batch([texts[i]])[0]  # type: ignore[union-attr]
            ids[i] = results[i].ids
        second = None if isinstance(texts[0], str) else [r.type_ids.count(0) for r in results]
        return Encoded(ids, second, [i for i in long if len(ids[i]) <= (max_length or 0)])

    known = [pad_id, (settings.get("padding") or {}).get("pad_id"), *map(whole.token_to_id, _PADS)]
    canonical = json.dumps(settings, sort_keys=True).encode()
    key = [hashlib.sha256(canonical).hexdigest(), library.__version__, max_length]
    pad_id = next((number for number in known if number is not None), 0)
    return Tokenizer(encode, key, pad_id, cache.digest(settings["model"].get("vocab"))[:8])
