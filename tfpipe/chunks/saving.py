"""Computing a volume chunk by chunk: into an array, a NIfTI file or a store."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.arguments import check_choice, check_int
from tfpipe.chunks import chunk_job
from tfpipe.chunks.attempts import Attempts
from tfpipe.chunks.grid import chunk_for, repeated_share
from tfpipe.console import progress, say
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import UsageError
from tfpipe.imaging import nifti, stores
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Chunks, Volume, triple
from tfpipe.parallel import threaded_map
from tfpipe.storage import PathLike, writing

AT_ONCE = 2  # chunks in progress: one uses the network while the other is read or written


def save(
    volume: Any,
    out: PathLike,
    *,
    chunk: int | Sequence[int] | None = None,
    format: str | None = None,
    world: World | None = None,
    attempts: int = 3,
    recipe: Any = None,
    overwrite: bool = False,
) -> None:
    """Computes `volume` chunk by chunk, and writes it to `out` as NIfTI, Zarr or precomputed.

    The ranks of `world` share the chunks of a Zarr or precomputed output, and a rerun computes only
    those that it lacks. A NIfTI file (`.nii` or `.nii.gz`) is written by one process.

    - `chunk` is the size of the box that is computed at a time: one side, or z, y and x.
    - `format` is "zarr" (the default), "ome-zarr" or "precomputed". A name that ends in `.ome.zarr`
      or starts with `precomputed://` needs none.
    - `attempts` is how often a chunk is tried. One that always fails is set aside, and a
      `DataError` names it once the others are done.
    - `recipe` is for `tfpipe infer`, which stores its steps for queue workers.
    - `overwrite` lets a NIfTI file replace one that tfpipe didn't write. No input is ever replaced.

    It raises `UsageError` if `out` holds other data or another job, and `DataError` if the input
    has changed since the job began.
    """
    check_choice("format", format, (None, *stores.FORMATS))
    check_int("attempts", attempts)
    volume = open_volume(volume)
    out = os.fspath(out)
    world = world or current_world()
    if nifti.is_name(out):
        if world.size > 1:
            raise UsageError("One worker writes a NIfTI file. For many, save Zarr or precomputed.")
        writing.check_replaceable([out], volume.inputs, nifti.is_own, overwrite)
        forms = volume.forms and replace(volume.forms, unit="mm")
        return to_nifti(replace(volume, forms=forms), Path(out), chunk)
    if overwrite:
        raise UsageError("overwrite is for NIfTI files. To replace a store, delete it.")
    job = chunk_job.start(volume, out, chunk, format, recipe)
    job.forget_stale(world)
    share = [number for number in job.missing() if number % world.size == world.rank]
    announce(job)
    job.ledger.forget_tries(set(share))
    attempting = Attempts(job, attempts, queued=False)

    def settle(number: int) -> None:
        while not attempting.attempt(number):
            pass

    _each(settle, share)
    if not attempting.finished.issuperset(share):
        # A launcher ends all ranks when one fails, so wait until the others have finished.
        while world.launcher and set(job.missing()) - job.ledger.numbers("failed"):
            time.sleep(1)
        job.ledger.check_failures()


def announce(job: chunk_job.ChunkJob) -> None:
    say(
        f"{len(job.missing()):,} of {len(job.chunks):,} chunks of {job.chunks.chunk} to do; "
        f"{repeated_share(job.volume.grid, job.chunks.chunk):.1%} of the patches are repeats."
    )


def _each(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    results = []
    with progress("Computing", len(items), "chunks") as advance:
        for result in threaded_map(work, items, AT_ONCE, name="chunks"):
            results.append(result)
            advance(1)
    return results


def _chunks(volume: Volume, chunk: Any) -> Chunks:
    if chunk is None:
        chunk = chunk_for(volume, (4, 16, 16))
    return Chunks(volume.shape[:3], triple("chunk", chunk))


def to_array(volume: Volume, chunk: Any = None) -> np.ndarray:
    chunks = _chunks(volume, chunk)
    if len(chunks) == 1:
        return volume.read()
    result = np.empty(volume.shape, volume.dtype)
    _each(lambda box: result.__setitem__(box, volume.read(box)), chunks)
    return result


def to_nifti(volume: Volume, path: Path, chunk: Any) -> None:
    def fill(voxels: np.ndarray) -> None:
        _each(lambda box: voxels.__setitem__(box, volume.read(box)), _chunks(volume, chunk))

    nifti.write(path, volume, fill)
