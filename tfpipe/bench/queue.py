"""What a queue worker spends on each chunk, which must not grow with the job."""

import json
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tfpipe.chunks import chunk_job, ledger, open_volume, queue_worker
from tfpipe.chunks.ledger import done_prefix
from tfpipe.imaging import stores

_TIMED, _SPAN = 400, 20  # chunks


class _Enough(BaseException):
    """Ends the worker, which would take an `Exception` for a chunk's failure."""


def per_chunk(work: Path, count: int) -> float:
    """Milliseconds for each chunk of one voxel, in a job of `count` of which half are done."""
    work.mkdir(parents=True, exist_ok=True)
    out = Path(tempfile.mkdtemp(prefix="queue-", dir=work))
    ends: list[float] = []

    class Timed(chunk_job.ChunkJob):
        def compute(self, number: int) -> None:
            if len(ends) > _TIMED:
                raise _Enough
            super().compute(number)
            ends.append(time.perf_counter())

    try:
        job = chunk_job.start(open_volume(np.ones((count, 1, 1), np.uint8)), str(out), 1, None)
        _mark_done(job.ledger, out, count // 2)
        queue_worker.submit(job, None)
        with suppress(_Enough):
            queue_worker.work(Timed(**vars(job)))
    finally:
        shutil.rmtree(out)
    # A median of spans, since some chunks wait for the set-up's files to reach the disk.
    span = min(_SPAN, len(ends) - 1)
    return 1000 * float(np.median(np.diff(ends[::span]))) / span


def _mark_done(book: ledger.Ledger, out: Path, count: int) -> None:
    """As plain files, since the ledger would wait for the disk after each."""
    note = json.dumps({"started": time.time(), "seconds": {}})
    for number in range(count):
        path = out / stores.LEDGER / f"{done_prefix(number)}{time.time_ns()}"
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        path.write_text(note)
