"""Computing a volume chunk by chunk: into an array, a NIfTI file or a store."""

import gzip
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfpipe.chunks import jobs
from tfpipe.chunks.grid import default_chunk, repeated_share
from tfpipe.console import progress, say
from tfpipe.errors import UsageError, check_choice, check_int, import_extra
from tfpipe.imaging.reading import open_volume
from tfpipe.imaging.volume import Chunks, Volume, triple
from tfpipe.parallel import threaded
from tfpipe.storage import cache
from tfpipe.storage.cache import PathLike
from tfpipe.world import World, current_world

AT_ONCE = 2  # chunks: one has the network while the other is written and its successor read


def save(
    volume: Any,
    out: PathLike,
    *,
    chunk: int | Sequence[int] | None = None,
    format: str | None = None,
    world: World | None = None,
    attempts: int = 3,
    recipe: Any = None,
) -> None:
    """Computes `volume` into NIfTI, Zarr or precomputed.

    A store is shared among the ranks of `world`, and a rerun does only the chunks that it lacks.

    Args:
        format: "zarr", or "precomputed", which `precomputed://` before the path also says.
        attempts: For each chunk. One that fails them all is set aside, and named at the end.
        recipe: The command line's own account of the steps, for queue workers.
    """
    check_choice("format", format, (None, "zarr", "precomputed"))
    check_int("attempts", attempts)
    volume, out, world = open_volume(volume), os.fspath(out), world or current_world()
    if out.lower().endswith((".nii", ".nii.gz")):
        if world.size > 1:
            raise UsageError("One worker writes a NIfTI file. For many, save Zarr or precomputed.")
        return _nifti(volume, Path(out), chunk)
    job = jobs.start(volume, out, chunk, format, recipe)
    mine = [number for number in job.missing() if number % world.size == world.rank]
    announce(job)
    for number in job.ledger.numbers("failed") & set(mine):
        job.ledger.put(f"failed/{number}", None)

    def attempt(number: int) -> bool:
        for _ in range(attempts):
            try:
                job.compute(number)
                return True
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
        job.ledger.put(f"failed/{number}", reason)
        return False

    if not all(_each(attempt, mine)):
        # A launcher ends all ranks when one fails, so they must have finished.
        while world.launcher and set(job.missing()) - job.ledger.numbers("failed"):
            time.sleep(1)
        job.ledger.check_failures()


def announce(job: jobs.Job) -> None:
    say(
        f"{len(job.missing()):,} of {len(job.chunks):,} chunks of {job.chunks.chunk} to do; "
        f"{repeated_share(job.volume.grid, job.chunks.chunk):.1%} of the patches are repeats."
    )


def _each(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    results = []
    with progress("Computing", len(items), "chunks") as advance:
        for result in threaded(work, items, AT_ONCE, name="chunks"):
            results.append(result)
            advance(1)
    return results


def _chunks(volume: Volume, chunk: Any) -> Chunks:
    chunk = default_chunk(volume.shape, volume.grid, (4, 16, 16)) if chunk is None else chunk
    return Chunks(volume.shape[:3], triple("chunk", chunk))


def to_array(volume: Volume, chunk: Any = None) -> np.ndarray:
    chunks = _chunks(volume, chunk)
    if len(chunks) == 1:
        return volume.read()
    result = np.empty(volume.shape, volume.dtype)
    _each(lambda box: result.__setitem__(box, volume.read(box)), chunks)
    return result


def _nifti(volume: Volume, path: Path, chunk: Any) -> None:
    nibabel, affine = import_extra("nibabel", "chunks"), volume.affine
    if volume.dtype.name in ("float16", "bool"):
        raise UsageError(f"NIfTI has no {volume.dtype}. Use Zarr, or float32.")
    if affine is None:
        affine = np.diag([*np.divide(volume.voxel_size[::-1], 1e6), 1])
        affine[:3, 3] = affine[:3, :3] @ volume.offset[::-1]
    *zyx, channels = volume.shape
    header = nibabel.Nifti1Header() if max(volume.shape) < 2**15 else nibabel.Nifti2Header()
    header.set_data_shape((*zyx[::-1], *[channels] * (channels > 1)))
    header.set_data_dtype(volume.dtype)
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    with cache.atomic(path) as final, tempfile.TemporaryFile(dir=path.parent) as file:
        header.write_to(file)
        size = int(np.prod(volume.shape)) * volume.dtype.itemsize
        os.posix_fallocate(
            file.fileno(), 0, file.tell() + size
        )  # a full disk would be SIGBUS later
        voxels = np.memmap(file, volume.dtype, "r+", file.tell(), (channels, *zyx))
        view = np.moveaxis(voxels, 0, 3)
        _each(lambda box: view.__setitem__(box, volume.read(box)), _chunks(volume, chunk))
        file.seek(0)
        with (
            gzip.open(final, "wb", 1) if path.suffix.lower() == ".gz" else open(final, "wb") as out
        ):
            shutil.copyfileobj(file, out)
