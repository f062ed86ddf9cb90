"""What a Hugging Face model needs, found by running it once on a few made-up tokens.

Its class doesn't tell. Models differ in where their positions start, in which masks they obey, and
in whether they shift their labels, and one that mixes packed texts does so without an error.
"""

import inspect
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tfpipe.errors import UsageError
from tfpipe.feed.tensors import evaluating
from tfpipe.text.labels import IGNORED
from tfpipe.text.masks import attention_mask

Keywords = dict[str, Any]

_WINDOWS = ("sliding_window", "attention_chunk_size", "local_attention", "attention_window")
_known: "weakref.WeakKeyDictionary[Any, dict[object, Abilities]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Separation:
    """A way to keep packed texts apart.

    Attributes:
        by_mask: With a mask for each pair of tokens. Else the model finds the texts by positions.
        first_position: Above 0 in RoBERTa and its kin.
    """

    by_mask: bool
    first_position: int


def unwrapped(model: Any) -> Any:
    """The model inside PyTorch's wrappers."""
    model = getattr(model, "_orig_mod", model)  # of `torch.compile`
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    return model


def is_transformers_model(model: Any) -> bool:
    return hasattr(unwrapped(model), "can_generate")


def named_classes(model: Any, classes: Sequence[Any] | None) -> list[str] | None:
    """The model's class names, spelled as in `classes`. None unless it knows any of those."""
    spelling = {str(name).casefold(): name for name in classes or () if isinstance(name, str)}
    names = [str(name) for _, name in sorted((model.config.id2label or {}).items())]
    if not spelling.keys() & map(str.casefold, names):
        return None
    return [spelling.get(name.casefold(), name) for name in names]


def abilities_of(model: Any) -> "Abilities":
    if not is_transformers_model(model):
        raise UsageError(
            f"for_transformers takes a model of the transformers package, not "
            f"{type(model).__name__}. If yours holds one, pass that."
        )
    model = unwrapped(model)
    setting = model.config._attn_implementation, model.dtype
    by_setting = _known.setdefault(model, {})
    if setting not in by_setting:
        by_setting[setting] = Abilities(model)
    return by_setting[setting]


class Abilities:
    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._separates: dict[Separation, bool] = {}
        self.name = type(model).__name__
        self.config = model.config.get_text_config()
        self.has_decoder = model.config.is_encoder_decoder and model.can_generate()
        self.is_causal = model.can_generate() and not self.has_decoder

    @property
    def model(self) -> Any:
        return self._model()

    def takes(self, keyword: str) -> bool:
        inner = getattr(self.model, "get_base_model", lambda: self.model)()  # inside PEFT's
        return keyword in inspect.signature(inner.forward).parameters

    @cached_property
    def gives_one_output_a_text(self) -> bool:
        if self.has_decoder:
            return False
        return bool(self._output(input_ids=self._tokens(0, 4)[None]).ndim == 2)

    @cached_property
    def shifts_labels(self) -> bool:
        """Such a model never scores a label in the first column."""
        ids = self._tokens(0, 4)[None]
        labels = torch.full_like(ids, IGNORED)
        labels[:, 0] = ids[:, 1]
        return not self._run(input_ids=ids, labels=labels).loss > 0

    @cached_property
    def takes_shifted_labels(self) -> bool:
        ids = self._tokens(0, 4)[None]
        none = torch.full_like(ids, IGNORED)
        with suppress(TypeError):
            return bool(self._run(input_ids=ids, labels=none, shift_labels=ids).loss > 0)
        return False

    def packed(self, positions: torch.Tensor) -> Keywords:
        """The keywords that keep rows' texts apart. Each text's positions start at 0."""
        ways = [Separation(False, 0)]
        # Our mask would replace the model's own, which limits how far a token attends.
        if positions.shape[1] <= self._window:
            after_padding = (getattr(self.config, "pad_token_id", None) or 0) + 1
            ways = [Separation(True, 0), Separation(True, after_padding), *ways]
        for way in ways:
            if way not in self._separates:
                self._separates[way] = self._keeps_apart(way)
            if self._separates[way]:
                return self._keywords(way, positions)
        raise UsageError(
            f"{self.name} can't keep packed texts apart, so each would change its neighbours' "
            "outputs. Build the pipeline without pack=."
        )

    @property
    def _window(self) -> float:
        sizes = (getattr(self.config, name, None) for name in _WINDOWS)
        # Some count the tokens on both sides.
        return min((size // 2 for size in sizes if size and type(size) is int), default=torch.inf)

    def _keywords(self, way: Separation, positions: torch.Tensor) -> Keywords:
        keywords: Keywords = {"position_ids": positions + way.first_position}
        if not way.by_mask:
            return keywords | {"attention_mask": None, "use_cache": False}
        texts = (positions == 0).cumsum(1)
        attends = attention_mask(texts, causal=self._looks_back_only)[:, None]
        dtype = self.model.dtype
        # Eager attention adds the mask to its scores, also if it holds bools.
        mask = torch.zeros(attends.shape, dtype=dtype, device=positions.device)
        return keywords | {"attention_mask": mask.masked_fill_(~attends, torch.finfo(dtype).min)}

    @cached_property
    def _looks_back_only(self) -> bool:
        text = self._tokens(0, 6)
        other_end = torch.cat([text[:3], self._tokens(20, 3)])
        first, second = self._output(input_ids=torch.stack([text, other_end]))[:, :3]
        return self._are_equal(first, second)

    def _keeps_apart(self, way: Separation) -> bool:
        """Whether a text's outputs are the same alone and behind two different neighbours."""
        attention = self.model.config._attn_implementation
        if self.model.config.is_encoder_decoder or (way.by_mask and "flash" in str(attention)):
            return False
        text = self._tokens(0, 5)
        rows = torch.stack([torch.cat([self._tokens(first, 7), text]) for first in (10, 20)])
        positions = torch.cat([torch.arange(7), torch.arange(5)]).to(rows.device).expand(2, -1)
        alone = self._output(input_ids=text[None])[0]
        try:
            keywords = self._keywords(way, positions)
            first, second = self._output(input_ids=rows, **keywords)[:, 7:]
            placed = self._output(
                input_ids=text[None], position_ids=keywords["position_ids"][:1, 7:]
            )
        except (TypeError, ValueError, IndexError, AssertionError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False
        is_alike = self._are_equal(first, second) and self._are_equal(placed[0], alone)
        return is_alike and self._are_close(first, alone)

    def _are_equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """For outputs of inputs with one shape, which are rounded alike."""
        tolerance = max(1e-5, torch.finfo(self.model.dtype).eps / 4)
        return bool((first - second).norm() <= tolerance * second.norm())

    def _are_close(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Another shape takes other kernels. In float32, a GPU may multiply with only 11 bits."""
        eps = max(torch.finfo(self.model.dtype).eps, 2**-11)
        # GPT-2's logits lie near -100, which says nothing of how far they may differ.
        spread = (second - second.mean(-1, keepdim=True)).norm()
        return bool((first - second).norm() <= eps * (8 * spread + 2 * second.norm()))

    def _tokens(self, first: int, count: int) -> torch.Tensor:
        """Ordinary ids, from the middle of the vocabulary."""
        size = self.config.vocab_size
        return (size // 3 + torch.arange(first, first + count, device=self.model.device)) % size

    def _output(self, **keywords: Any) -> torch.Tensor:
        return main_output(self._run(**keywords)).float()

    def _run(self, **keywords: Any) -> Any:
        model = self.model
        with evaluating(model), torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            return model(**keywords)


def main_output(outputs: Any) -> torch.Tensor:
    """The logits, or else the hidden states."""
    return outputs.logits if hasattr(outputs, "logits") else outputs[0]
