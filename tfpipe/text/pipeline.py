"""The pipeline that both text builders return, and how it is put together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tfpipe import plots
from tfpipe.arguments import check_choice, check_int
from tfpipe.console import warn
from tfpipe.core.blocks import Arrays
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.source import Source, all_sources
from tfpipe.distributed.world import World
from tfpipe.errors import DataError, UsageError
from tfpipe.plan.order import FOREVER, Plan
from tfpipe.plan.packing import PackedPlan
from tfpipe.storage import PathLike
from tfpipe.text.corpus import MAX_TOKENS, Corpus
from tfpipe.text.labels import EncodedLabels
from tfpipe.text.length_buckets import LengthBucketPlan, PairPlan
from tfpipe.text.source import TokenSource
from tfpipe.text.tasks import ANNOTATED

_BLOCK_TOKENS = 2**16
_MANY_UNKNOWN = 0.05


class TextPipeline(Pipeline):
    """The `Pipeline` of `from_text` and `from_sequences`. It also reports on tokens and padding."""

    @property
    def lengths(self) -> np.ndarray:
        """Each text's number of tokens, after cutting, in the order of `index`."""
        return cast(LengthBucketPlan, self.plan.base).lengths

    @property
    def truncated(self) -> int:
        """The number of examples whose text or target was cut."""
        return int(self._each(lambda source: source.truncated).sum())

    @property
    def unknown_share(self) -> float | None:
        """The share of tokens that the vocabulary lacks, or None if it has no unknown token."""
        if not all("unknown" in source.tokens.columns for source in _token_sources(self.source)):
            return None
        unknown = self._each(lambda source: source.tokens.columns["unknown"]).sum()
        return float(unknown / max(self._each(lambda s: _stored_lengths(s.tokens)).sum(), 1))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The distinct `(rows, width)` of the first epoch's global batches.

        With targets, each also has the targets' width.
        """
        layout = self.plan.layout(0)
        assert layout.widths is not None
        shapes = np.unique(np.column_stack([np.diff(layout.bounds), layout.widths]), axis=0)
        return sorted(map(tuple, shapes.tolist()), key=lambda shape: shape[1:])

    @property
    def padding_share(self) -> float:
        """The share of the first epoch's batches that is padding or filler rows."""
        layout = self.plan.layout(0)
        rows = cast(LengthBucketPlan, self.plan.base)
        assert layout.widths is not None
        if layout.packs:
            tokens = layout.packs.take(np.flatnonzero(layout.valid)).lengths.sum()
        else:
            tokens = rows.sizes[layout.index[layout.valid]].sum()
        return float(1 - tokens / np.sum(np.diff(layout.bounds) @ layout.widths))

    def _each(self, values: Callable[[TokenSource], np.ndarray]) -> np.ndarray:
        """This pipeline's entries of `values(source)`, which has one for each text of a source."""
        return np.concatenate(list(map(values, _token_sources(self.source))))[self.index]


def _token_sources(source: Source) -> list[TokenSource]:
    return [part for part in all_sources(source) if isinstance(part, TokenSource)]


def _stored_lengths(tokens: Corpus) -> np.ndarray:
    """Each text's number of stored tokens, without the word numbers and labels after them."""
    if tokens.notes["task"] in ANNOTATED:
        return tokens.columns["second"]
    return tokens.lengths


@dataclass(frozen=True)
class Batching:
    """The options that both builders share. They are checked before any text is read."""

    global_batch_size: int
    seed: int
    shuffle: bool
    remainder: str
    buckets: Any
    noise: float
    pad_to_multiple_of: int
    max_tokens: int | None
    padding_side: str
    max_length: int | None
    max_target_length: int | None
    pack: int | None
    split_long: bool | None
    task: str

    def __post_init__(self) -> None:
        Plan(FOREVER, self.global_batch_size, self.seed, self.shuffle, self.remainder)
        check_choice("padding_side", self.padding_side, ("right", "left"))
        check_choice("split_long", self.split_long, (True, False, None))
        check_int("pad_to_multiple_of", self.pad_to_multiple_of)
        for name in ("max_length", "max_target_length", "pack"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.max_target_length and self.task != "target":
            raise UsageError("max_target_length is for targets. max_length cuts other texts.")
        if self.split_long and not self.pack:
            raise UsageError("split_long needs pack=WIDTH, the length of the pieces.")
        conflicts = {
            "targets": self.task == "target",
            "buckets": not isinstance(self.buckets, int | None) or self.buckets not in (16, None),
            "max_tokens": self.max_tokens is not None,
            "padding_side='left'": self.padding_side == "left",
            "that pad_to_multiple_of": (self.pack or 0) % self.pad_to_multiple_of,
        }
        for name, is_given in conflicts.items():
            if self.pack and is_given:
                raise UsageError(f"pack={self.pack} can't be combined with {name}.")
        if (self.pack or 0) > MAX_TOKENS:
            raise UsageError(f"pack is at most {MAX_TOKENS:,}, not {self.pack:,}.")

    @property
    def splits(self) -> bool:
        """Whether texts that are longer than `pack` are split."""
        if self.split_long is None:
            return self.task == "next"
        return self.split_long

    @property
    def longest(self) -> int | None:
        """The length at which texts are cut. Without `max_length`, such a text is refused."""
        limits = self.max_length, None if self.splits else self.pack
        return min((int(limit) for limit in limits if limit), default=None)

    def plan(self, lengths: np.ndarray, targets: np.ndarray | None) -> Plan:
        order = len(lengths), self.global_batch_size, self.seed, self.shuffle, self.remainder
        if self.pack:
            return PackedPlan(*order, pack=int(self.pack), lengths=lengths)
        if isinstance(self.buckets, Iterable):
            buckets = tuple(self.buckets)
        else:
            buckets = self.buckets
        padding = buckets, self.noise, self.pad_to_multiple_of, self.max_tokens
        if targets is None:
            return LengthBucketPlan(*order, *padding, lengths)
        return PairPlan(*order, *padding, lengths, targets)


def build(
    tokens: Corpus,
    labels: EncodedLabels | None,
    batching: Batching,
    world: World,
    pad_id: int,
    start_id: int | None,
    table: Callable[[], Arrays] = dict,
    files: Sequence[str] = (),
    model_takes: int | None = None,
) -> TextPipeline:
    """The pipeline over `tokens`.

    Args:
        table: Reads the files' other columns when they are needed.
        model_takes: The most tokens that the tokenizer's model takes.
    """
    if start_id is None:
        start_id = pad_id
    check_int("pad_id", pad_id, -(2**31))
    check_int("start_id", start_id, -(2**31))
    if batching.split_long and labels and not labels.per_token:
        raise UsageError("A text's label can't be split with it. Drop split_long, or the labels.")
    lengths, targets, truncated = _cut(tokens, batching)
    if model_takes:
        if not batching.max_length and (batching.pack or MAX_TOKENS) > model_takes:
            _check_model_takes(lengths, model_takes, "texts", "max_length")
        if targets is not None and not batching.max_target_length:
            _check_model_takes(targets, model_takes, "targets", "max_target_length")
    plan = batching.plan(lengths, targets)
    source = TokenSource(
        tokens=tokens,
        lengths=lengths,
        target_lengths=targets,
        truncated=truncated,
        labels=labels,
        pad_id=pad_id,
        start_id=start_id,
        padding_side=batching.padding_side,
        pack=batching.pack,
        table=table,
        files=files,
    )
    width = batching.pack or lengths.mean() + 1
    per_step = (batching.max_tokens or plan.global_batch_size * width) / world.size
    steps = int(np.clip(_BLOCK_TOKENS / per_step, 1, 128))
    source.rows_per_read = steps * plan.global_batch_size // world.size
    data = TextPipeline(plan, world, source)
    if labels and labels.kept is not None:
        if not labels.kept.any():
            raise DataError("ignore_labels leaves no text. To predict, read them without labels.")
        data = data.select(labels.kept)
    share = data.unknown_share or 0
    if share > _MANY_UNKNOWN:
        warn(
            f"{share:.0%} of the tokens are unknown to the tokenizer. Choose one that was made for "
            "this language, script and letter case."
        )
    return data


def _cut(tokens: Corpus, batching: Batching) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The texts' and targets' lengths, and which examples have lost tokens."""
    task = tokens.notes["task"]
    second = tokens.columns.get("second", tokens.lengths)
    whole = second if task in ("target", *ANNOTATED) else tokens.lengths
    longest = batching.longest or MAX_TOKENS
    targets = None
    uncut = whole is tokens.lengths and whole.max(initial=0) <= longest
    lengths = whole if uncut else np.minimum(whole, longest)
    truncated = lengths < whole
    truncated[tokens.columns.get("truncated", [])] = True  # by the tokenizer
    if batching.pack and not (batching.splits or batching.max_length):
        _check_fit(int(truncated.sum()), batching.pack)
    if task == "target":
        targets = np.minimum(tokens.lengths - second, batching.max_target_length or MAX_TOKENS)
        truncated |= targets < tokens.lengths - second
    answer_starts = second if task == "answer" else tokens.columns.get("answer_start")
    lost = 0 if answer_starts is None else np.count_nonzero(truncated & (lengths <= answer_starts))
    if lost:
        warn(f"{lost:,} prompts leave no room for their answers in {batching.longest} tokens.")
    return lengths, targets, truncated


def _check_model_takes(lengths: np.ndarray, most: int, kind: str, option: str) -> None:
    too_long = np.count_nonzero(lengths > most)
    if too_long:
        raise DataError(
            f"{too_long:,} {kind} are longer than the {most:,} tokens that the tokenizer's model "
            f"takes. Cut them with {option}={most}. If your model takes them whole, pass "
            f"{option}={lengths.max()}."
        )


def _check_fit(too_long: int, pack: int) -> None:
    if too_long:
        raise DataError(
            f"{too_long:,} texts are longer than pack={pack}. Raise it, cut them with "
            f"max_length={pack}, or split them with split_long=True."
        )


def describe(data: TextPipeline, plot: PathLike) -> str:
    """Draws a histogram of the lengths in the file `plot`, and returns a summary."""
    lengths = data.lengths
    widths = sorted({width for _, width in data.shapes})
    with plots.figure(plot, 9, 4.5) as figure:
        axes = figure.add_subplot(xlabel="Tokens", ylabel="Texts", yscale="log")
        step = -(-(widths[-1] + 1) // 200)
        axes.hist(lengths, np.arange(0, widths[-1] + step + 1, step) - 0.5)
        for width in widths:
            axes.axvline(width + 0.5, color="tab:red", linewidth=0.8)
        axes.set_title(f"{len(widths)} widths, {data.padding_share:.1%} padding")
    share = data.unknown_share
    unknown = "" if share is None else f"; {share:.2%} unknown tokens"
    return (
        f"{data.num_examples:,} texts of {lengths.min():,} to {lengths.max():,} tokens, median "
        f"{np.median(lengths):g}; {data.truncated:,} truncated; "
        f"{len(data.classes or ())} classes{unknown}.\n"
        f"In batches of {data.global_batch_size}: {data.padding_share:.1%} padding, at the widths "
        f"{', '.join(map(str, widths))}.\nDrew the lengths and the widths in {plot}."
    )
