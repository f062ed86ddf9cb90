"""Why an epoch waited for its input, and what would help."""

import time
from collections import Counter
from collections.abc import Sequence

from tfpipe.storage.pace import Pace

SHARE, SECONDS = 0.1, 1.0  # an epoch's wait for input is explained if it reaches both
_BUSY = 0.8  # above this share of a rank's cores, the CPU is the limit
_QUEUED = 3  # reads that take this many times the shortest wait are queueing
_STREAMING = 30e6  # bytes/s. A read that is faster than this is limited by bandwidth.


def totals(paces: Sequence[Pace]) -> Counter[str]:
    """The reads so far, and the process's `cpu_ns`. `explain` takes the difference of two."""
    found = Counter(cpu_ns=time.process_time_ns())
    for pace in dict.fromkeys(paces):  # a join may have one source twice
        found.update(dict(pace.totals))
    return found


def explain(used: Counter[str], shortest: float, seconds: float, cores: int) -> str:
    """What limited the input during `seconds`, and the remedy.

    `used` is the growth of `totals`. `shortest` is the quickest read's wait, in seconds.
    """
    busy = used["cpu_ns"] / 1e9 / seconds / cores
    if busy >= _BUSY:
        return (
            f"CPU: the rank's {cores} core(s) were {min(busy, 1):.0%} busy. Give each rank more "
            "cores, or decode and resize once, with write_records."
        )
    if not used["reads"]:
        return (
            "the dataset's own reading and decoding. Give it more workers, or store its results "
            "once, with write_records or cache_dir."
        )
    if used["waited"] < seconds / 2:
        return (
            f"CPU: the storage kept up, and parsing and maps used {busy * cores:.1f} of {cores} "
            "cores. Use a feature spec or 'auto', and TensorFlow's operations on whole batches."
        )
    wait, size = used["waited"] / used["reads"], used["bytes"] / used["reads"]
    copy = "Copy the data to the node's own disk (stage= or cache_dir=)"
    if wait > _QUEUED * shortest or size / wait > _STREAMING:
        return (
            f"bandwidth: the storage gave this rank {used['bytes'] / seconds / 1e6:,.1f} MB/s. "
            f"{copy}, or make the examples smaller."
        )
    advice = (
        f"latency: a read of {size / 1024:,.0f} KiB waited {wait * 1e3:.3g} ms. {copy}, or read "
        "records with run_length=16."
    )
    if used["reopened"] > used["reads"] / 10:
        advice += f" Files were opened again {used['reopened']:,} times: raise `ulimit -n`."
    return advice
