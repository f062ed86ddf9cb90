"""`concat` and `mix`: several pipelines as one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfpipe.errors import UsageError
from tfpipe.joined import Joined, check_equal, own_fields
from tfpipe.pipeline import Pipeline
from tfpipe.plan import Plan, mixing, packed


def concat(parts: Sequence[Pipeline]) -> Pipeline:
    """Returns a pipeline of all the parts' examples, shuffled together.

    Batches gain the field `source`, which is the number of each row's part. `index` numbers the
    parts' sources end to end. The first part gives `seed` and `remainder`, and the result is
    shuffled if any part is.

    It raises `UsageError` if a part is a stream, or if the parts differ in batch size, world,
    fields, classes, `pack` or `supervised`.
    """
    parts = _checked(parts, "concat")
    return _joined(parts, _plan(parts, None))


def mix(parts: Sequence[Pipeline], weights: Sequence[float] | None = None) -> Pipeline:
    """Like `concat`, but every global batch holds the parts in the shares of `weights`.

    `weights` has a number above 0 for each part, and the default is equal shares. Each part is
    drawn without replacement, and reshuffled when it runs out. An epoch lasts until every part has
    been seen once, so the other parts repeat.

    It raises `UsageError` for wrong weights, and wherever `concat` does.
    """
    parts = _checked(parts, "mix")
    weights = [1] * len(parts) if weights is None else weights
    return _joined(parts, _plan(parts, weights))


def _checked(parts: Any, name: str) -> list[Pipeline]:
    if not (isinstance(parts, Sequence) and parts and all(isinstance(p, Pipeline) for p in parts)):
        raise UsageError(f"{name} takes a list of pipelines, as in {name}([a, b]).")

    def settings(part: Pipeline) -> dict[str, object]:
        world = f"rank {part.world.rank} of {part.world.size}"
        own = {"global_batch_size": part.global_batch_size, "world": world}
        own["pack"] = getattr(part.plan, "pack", None)
        return own | {"supervised": part.targets or "none"}

    check_equal([settings(part) for part in parts], "Build the parts alike.")
    return list(parts)


def _plan(parts: list[Pipeline], weights: Any) -> Plan:
    plans = [part.plan for part in parts]
    return (packed if plans[0].slots else mixing).joined(plans, weights)


def _joined(parts: list[Pipeline], plan: Plan) -> Pipeline:
    first, sources = parts[0], [part.source for part in parts]
    # A parser and maps that all parts share run once, on the joined batch.
    parser, maps = first.parser, first.maps
    alike = all((part.parser, part.maps) == (parser, maps) for part in parts)
    if not alike or (maps and any(own_fields(s) != own_fields(sources[0]) for s in sources)):
        from tfpipe.feed.computed import Computed

        parser, maps = None, ()
        sources = [Computed(part) if part.parser or part.maps else part.source for part in parts]
    source, selection = Joined(sources), None
    if any(part.selection is not None for part in parts):
        selection = np.concatenate([p.index + n for p, n in zip(parts, source.starts, strict=True)])
    joined = replace(first, plan=plan, source=source, parser=parser, maps=maps, selection=selection)
    return replace(joined, draws_places=any(part.draws_places for part in parts))
