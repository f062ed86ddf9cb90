"""A user's tokenizer, from Hugging Face or a function, behind one interface."""

import copy
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfpipe.errors import StorageError, UsageError, as_data_error, import_extra
from tfpipe.storage import folders, handles, identity

_CONFIG = "tokenizer_config.json"
_NO_LIMIT = 10**9  # transformers writes 1e30 where it knows none
_PADS = ("[PAD]", "<pad>", "<|pad|>", "<PAD>", "<|padding|>")
_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]", "<|im_end|>", "<|eot_id|>")


@dataclass(frozen=True)
class EncodedTexts:
    ids: list[Any]
    second: list[int] | None = None  # how many tokens belong to each pair's first text
    truncated: Sequence[int] = ()  # the positions in `ids` of the texts that were cut
    answer_starts: Sequence[int] = ()  # each chat's first token that is to be predicted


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
        before, after: The special tokens that `encode` puts around a text.
        special: The text of each special token, by its id.
        longest: The most tokens that the tokenizer's model takes, if that is known.
        located: Like `bare`, but gives the library's `Encoding`s, which know each token's place.
        chats: Encodes chats. `chats.tokenizer_for_chats` sets it.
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
    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    special: dict[int, str] = field(default_factory=dict)
    longest: int | None = None
    located: Callable[[list[str]], list[Any]] | None = None
    chats: Callable[[list[Any]], EncodedTexts] | None = None


def as_tokenizer(given: Any, key: str | None) -> Tokenizer:
    if given is None:
        return _from_function(_no_tokenizer, "no tokenizer", 0)
    longest = getattr(given, "model_max_length", None)
    pad_id = getattr(given, "pad_token_id", None)
    inner = getattr(given, "backend_tokenizer", given)  # from the transformers package
    if isinstance(inner, str | os.PathLike):
        name = os.fspath(inner)
        inner = _load(name)
        longest = _config_of(name).get("model_max_length")
    if hasattr(inner, "to_str"):
        tokenizer = _from_hugging_face(inner.to_str(), pad_id)
    else:
        tokenizer = _from_function(inner, key, pad_id or 0)
    if isinstance(longest, int) and 0 < longest < _NO_LIMIT:
        tokenizer = replace(tokenizer, longest=longest)
    end_id = getattr(given, "eos_token_id", None)
    if end_id is not None:
        tokenizer = replace(tokenizer, ends={"its own": end_id})
    if hasattr(given, "_switch_to_target_mode"):  # mBART, NLLB and Marian encode targets otherwise
        language = tokenizer.key and [tokenizer.key, getattr(given, "tgt_lang", None)]
        tokenizer = replace(tokenizer, target=_as_target(given), key=language)
    return tokenizer


def _no_tokenizer(*texts: str) -> None:
    raise UsageError("Give a tokenizer. Only columns of token ids need none.")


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


def _config_of(name: str) -> dict[str, Any]:
    """The settings that transformers keeps beside a tokenizer. Not every tokenizer has them."""
    path = None
    if folders.exists(name):
        path = Path(name if folders.is_folder(name) else os.path.dirname(name), _CONFIG)
    else:
        hub = import_extra("huggingface_hub", "text")
        with as_data_error(f"The {_CONFIG} of {name}"), suppress(hub.utils.EntryNotFoundError):
            path = hub.try_to_load_from_cache(name, _CONFIG) or hub.hf_hub_download(name, _CONFIG)
    if not isinstance(path, str | Path) or not folders.is_file(path):
        return {}
    with as_data_error(path):
        return dict(json.loads(handles.read_bytes(path)))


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
        cut = [i for i in long if len(ids[i]) <= (max_length or 0)]
        are_pairs = not isinstance(texts[0], str)
        second = [result.type_ids.count(0) for result in results] if are_pairs else None
        for i, row in enumerate(ids):  # a text may hold its special tokens already
            if before and row[: 2 * len(before)] == 2 * before and len(row) > len(around):
                del row[: len(before)]
                if second:
                    second[i] -= len(before)
            has_own_end = after and row[-2 * len(after) :] == 2 * after and len(row) > len(around)
            if has_own_end and not (are_pairs and not texts[i][1].strip()):
                del row[-len(after) :]
        return EncodedTexts(ids, second, cut)

    def located(texts: list[str]) -> list[Any]:
        return variant().encode_batch(texts, add_special_tokens=False)

    def bare(texts: list[str]) -> list[Any]:
        return [result.ids for result in located(texts)]

    before, after = _around(variant().encode_batch(["a"])[0].ids, bare(["a"])[0])
    around = before + after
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
        before,
        after,
        {number: name for name, number in special.items()},
        located=located,
    )


def _around(whole: list[int], bare: list[int]) -> tuple[list[int], list[int]]:
    """The ids that `whole` has before `bare`, and those that it has after it."""
    start = next(offset for offset in range(len(whole) + 1) if whole[offset:][: len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]
