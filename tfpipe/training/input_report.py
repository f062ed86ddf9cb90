"""Why an epoch waited for its input, and what would help."""

import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from tfpipe.core.pipeline import Pipeline
from tfpipe.core.source import Source, all_sources, innermost_sources
from tfpipe.core.transformed import TransformedSource
from tfpipe.distributed.world import current_world, own_cores

_WAIT_SHARE, _WAIT_SECONDS = 0.1, 1.0  # an epoch's wait for input is explained if it reaches both
_BUSY = 0.8  # above this share of a rank's cores, the CPU is the limit
_QUEUED = 3  # reads that take this many times the shortest wait are queueing
_STREAMING = 30e6  # bytes/s. A read that is faster than this is limited by bandwidth.

# Each remedy is named only if the pipeline has it among its `untried`.
_FOR_LAZY_DECODING = {"shrink": "decode smaller images, with shrink="}
_FOR_DECODING = _FOR_LAZY_DECODING | {
    "write_records": "decode and resize once, with write_records",
    "cache_dir": "read each scan once, with cache_dir=",
    "spec": "use a feature spec or 'auto' in place of the parse function",
    "transform": "move the maps' work on pixels to transform()",
}
_FOR_FETCHING = {"source workers": "give from_source more workers"}
_FOR_TRANSFORMS = {
    "workers": "run your steps in processes, with transform(workers=)",
    "more workers": "give transform() more workers",
}
_FOR_STORAGE = {
    "shrink": "keep a smaller copy with shrink=, in a cache_dir on the node's own disk",
    "stage": "copy the shards to the node's own disk, with stage=",
    "local cache_dir": "keep cache_dir on the node's own disk",
    "cache_dir": "give a cache_dir= on the node's own disk",
}
_FOR_LATENCY = {"run_length": "read records with run_length=16"}


def usage_so_far(source: Source) -> Counter[str]:
    """The totals of the reads and the transforms so far, and the process's `cpu_ns`."""
    usage = Counter(cpu_ns=time.process_time_ns())
    for timings in dict.fromkeys(source.read_timings):  # a join may have one source twice
        usage.update(dict(timings.totals))
    for stage in _stages(source):
        totals = Counter(dict(stage.totals))
        if stage.transform.workers:
            usage["cpu_ns"] += totals["transform_cpu_ns"]
        # To a later stage, the wait for an earlier one looks like reading.
        if len(_stages(stage)) > 1:
            del totals["read_wait_ns"]
        usage.update(totals)
    return usage


def _stages(source: Source) -> list[TransformedSource]:
    stages = (part for part in all_sources(source) if isinstance(part, TransformedSource))
    return list(dict.fromkeys(stages))


def cause_of_wait(data: Pipeline, earlier: Counter[str], waited: float, seconds: float) -> str:
    """What limited the input since `earlier = usage_so_far(...)`; nothing if it waited little."""
    if waited < max(_WAIT_SECONDS, _WAIT_SHARE * seconds):
        return ""
    waits = (timings.shortest for timings in data.source.read_timings)
    shortest = max((wait for wait in waits if wait < math.inf), default=0)
    used = usage_so_far(data.source) - earlier
    return Wait(used, shortest, seconds, own_cores(current_world()), untried(data)).explain()


def untried(data: Pipeline) -> set[str]:
    """The remedies that suit the pipeline, and that it doesn't use yet."""
    parts = innermost_sources(data.source)
    remedies = {remedy for part in parts for remedy in part.untried}
    if data.maps:
        remedies.add("transform")
    for stage in _stages(data.source):
        if stage.transform.workers:
            remedies.add("more workers")
        elif any(step.reads_values for step in stage.transform.steps):
            remedies.add("workers")
    return remedies


@dataclass(frozen=True)
class Wait:
    """`used` is the growth of `usage_so_far`, and `shortest` the quickest read's wait."""

    used: Counter[str]
    shortest: float
    seconds: float
    cores: int
    untried: Collection[str]

    def explain(self) -> str:
        used = self.used
        all_cores = used["cpu_ns"] / 1e9 / self.seconds
        transforming = used["transform_cpu_ns"] / 1e9 / self.seconds
        shares = (
            f"Transforms used {transforming:.1f} cores, and reading and all else "
            f"{max(all_cores - transforming, 0):.1f}."
        )
        waits_for_transforms = used["transform_wait_ns"] > used["read_wait_ns"]
        if all_cores >= _BUSY * self.cores:
            busy = f"CPU: the rank's {self.cores} core(s) were {min(all_cores / self.cores, 1):.0%}"
            remedies = ["give each rank more cores"]
            if waits_for_transforms:
                remedies += [*self._remedies(_FOR_LAZY_DECODING), "use cheaper steps"]
            else:
                remedies += self._remedies(_FOR_DECODING)
            return _sentences(f"{busy} busy.", shares * bool(transforming), _advice(remedies))
        if waits_for_transforms:
            remedies = [*self._remedies(_FOR_TRANSFORMS), "use cheaper steps"]
            return _sentences(
                f"the transforms, on {self.cores} core(s).", shares, _advice(remedies)
            )
        if not used["reads"]:
            remedies = self._remedies(_FOR_FETCHING | _FOR_DECODING)
            return _sentences("the dataset's own reading and decoding.", _advice(remedies))
        if used["waited"] < self.seconds / 2:
            return _sentences(
                f"CPU: the storage kept up, and parsing and maps used "
                f"{all_cores - transforming:.1f} of {self.cores} cores.",
                _advice(self._remedies(_FOR_DECODING)),
            )
        return self._explain_storage()

    def _explain_storage(self) -> str:
        used = self.used
        wait = used["waited"] / used["reads"]
        size = used["bytes"] / used["reads"]
        if wait > _QUEUED * self.shortest or size / wait > _STREAMING:
            rate = used["bytes"] / self.seconds / 1e6
            remedies = [*self._remedies(_FOR_STORAGE), "make the examples smaller"]
            return f"bandwidth: the storage gave this rank {rate:,.1f} MB/s. {_advice(remedies)}"
        reopened = ""
        if used["reopened"] > used["reads"] / 10:
            reopened = f"Files were opened again {used['reopened']:,} times: raise `ulimit -n`."
        return _sentences(
            f"latency: a read of {size / 1024:,.0f} KiB waited {wait * 1e3:.3g} ms.",
            _advice(self._remedies(_FOR_STORAGE | _FOR_LATENCY)),
            reopened,
        )

    def _remedies(self, texts: dict[str, str]) -> list[str]:
        return [text for remedy, text in texts.items() if remedy in self.untried]


def _advice(remedies: list[str]) -> str:
    if not remedies:
        return ""
    sentence = ", or ".join(remedies)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
