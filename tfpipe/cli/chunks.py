"""The commands `infer` and `view`."""

import argparse
import json as jsonlib
import re
import signal
from typing import Any

from tfpipe.cli.common import add_layout, command
from tfpipe.console import import_tensorflow, say
from tfpipe.distributed.world import World, current_world
from tfpipe.errors import UsageError

ACTIONS = ("run", "submit", "work", "status", "evaluate")
# Flags, and the keywords of `chunks.infer` that they stand for.
_PATCH_FLAGS = {
    "patch": "patch",
    "overlap": "overlap",
    "batch_size": "batch_size",
    "skip_empty": "skip_empty",
    "output": "output",
    "channels_first": "channels_first",
    "first_output": "first_output",
    "patch_crop": "crop",
    "only_in": "mask",
}
_LIKE_FLAGS = ("like", "flip", "x", "ignore_maps", "pairs", "largest_component")


class _Step(argparse.Action):
    """Collects the steps' flags in `chain`, in the order given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        vars(namespace).setdefault("chain", []).append([self.dest, values])


def add_commands(commands: Any) -> None:
    about = "run a 3D network over a volume too large for memory"
    actions = commands.add_parser("infer", help=about).add_subparsers(
        title="actions, of which run is the default", metavar="ACTION", required=True
    )
    parser = command(actions, "run", run)
    _add_job(parser)
    add_layout(parser)
    parser.add_argument("--share", metavar="I/N", help="do share I, from 0, of N: for job arrays")
    parser.add_argument("--attempts", type=int, metavar="N", help="for each chunk (default: 3)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace NIfTI files that tfpipe didn't write"
    )

    parser = command(actions, "submit", submit)
    _add_job(parser)
    parser.add_argument("--queue", help="sqs://NAME, its URL, or a folder (default: inside OUT)")

    add = command(actions, "work", work).add_argument
    add("--out", required=True, help="the output that was submitted")
    add("--lease", type=int, metavar="SECONDS", help="until a dead worker's chunk returns (120)")
    add("--attempts", type=int, metavar="N", help="for each chunk, deaths included (default: 5)")
    add("--allow-code", action="store_true", help="run the job's --apply functions")

    add = command(actions, "status", status).add_argument
    add("--out", required=True, help="the job's output")
    add("--png", metavar="FILE", help="draw an overview")
    add("--json", action="store_true", help="print the report as JSON")

    parser = command(actions, "evaluate", evaluate)
    add = parser.add_argument
    add("--out", required=True, help="the result")
    add("--labels", required=True, help="a volume, or the patients of a folder of results")
    add("--key", help="the key of the patients' true masks (default: the first mask)")
    add("--ignore-label", type=int, metavar="N", help="leave out the voxels with this true label")
    add("--csv", metavar="FILE", help="also write the scores to this file")
    add("--overwrite", action="store_true", help="even if that holds no earlier scores")
    add("--mixed", action="store_true", help="accept masks that different models made")
    add("--threshold", type=float, help="for probabilities (default: 0.5)")
    add("--channel", type=int, metavar="N", help="score this channel (default: the arg max)")
    add("--json", action="store_true", help="print the scores as JSON")
    add_layout(parser)

    add = command(commands, "view", view).add_argument
    add("volumes", nargs="+", metavar="VOLUME", help="a job's output is shown with its input")
    add("--port", type=int, help="on 127.0.0.1 (default: any that is free)")


def _add_job(parser: argparse.ArgumentParser) -> None:
    size: dict[str, Any] = {"type": int, "nargs": "+", "metavar": "N"}
    add = parser.add_argument
    add("--input", required=True, help="a volume in any format; with --like, also patients")
    add(
        "--out",
        required=True,
        help="NAME[.ome].zarr, precomputed://PATH, NAME.nii[.gz], or the patients' folder",
    )
    add("--format", choices=("zarr", "ome-zarr", "precomputed"), help="(default: by --out's name)")
    add("--chunk", **size, help="z y x of a chunk (default: the size that repeats fewest patches)")
    add("--voxel-size", type=float, nargs=3, metavar=("Z", "Y", "X"), help="in nanometres")

    add = parser.add_argument_group("as in training; several models are averaged").add_argument
    add("--like", action="extend", nargs="+", metavar="RUN", help="prepare scans as this run did")
    add("--no-like", action="store_true", help="don't, although --model lies in a run's folder")
    add("--ignore-maps", action="store_true", help="go on although training mapped the input")
    add("--flip", nargs="?", const="x", metavar="AXES", help="average over mirror images (x)")
    add(
        "--pairs",
        type=int,
        nargs="*",
        metavar="LEFT RIGHT",
        help="the labels that mirroring x swaps (default: as in training)",
    )
    add("--largest-component", action="store_true", help="keep only that of each class")
    add("--x", nargs="+", metavar="KEY", help="the model's inputs (default: as in training)")

    add = parser.add_argument_group("steps, which run in the order given").add_argument
    add("--box", action=_Step, metavar="Z0:Z1,Y0:Y1,X0:X1", help="cut this out")
    add(
        "--normalize",
        action=_Step,
        type=float,
        nargs="*",
        metavar="LOW HIGH",
        help="scale this range to 0 to 1",
    )
    add("--mask", action=_Step, metavar="VOLUME", help="set all outside it to 0")
    add("--model", action=_Step, metavar="FILE", help=".keras, a SavedModel, .pt2 or .onnx")
    add("--crop", action=_Step, **size, help="take a margin off each face")
    add("--threshold", action=_Step, type=float, metavar="LEVEL", help="1 above it, else 0")
    add("--downsample", action=_Step, **size, help="shrink by these factors")
    add(
        "--apply",
        action=_Step,
        nargs="+",
        metavar=("FILE.py:FUNCTION", "HALO"),
        help="run your function on each block",
    )
    add("--key", help="names the --apply functions' version, so that a rerun keeps their chunks")

    add = parser.add_argument_group("patches, for --model; sizes are z y x").add_argument
    add("--patch", **size, help="the size of the model's input")
    add("--overlap", **size, help="of neighbouring patches (default: a quarter)")
    add("--patch-crop", **size, help="discard this margin of each patch's output")
    add("--batch-size", type=int, metavar="N", help="patches in each call (default: 1)")
    add("--only-in", metavar="MASK", help="skip patches outside it; it may be coarser")
    add("--first-output", action="store_true", help="take the first of the model's outputs")
    add("--skip-empty", action="store_true", help="skip patches that are all 0")
    add(
        "--output",
        choices=("float32", "float16", "uint8", "argmax"),
        help="(default: float32; with --like, the classes)",
    )
    add(
        "--channels-first",
        action=argparse.BooleanOptionalAction,
        help="the model takes channels first (default: for .pt2 and .onnx)",
    )


def _recipe(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the input and the steps from `options`, and returns them as a recipe."""
    from tfpipe.chunks import recipes
    from tfpipe.core import scan_preparation

    infer = {name: options.pop(flag) for flag, name in _PATCH_FLAGS.items() if flag in options}
    like = {flag: options.pop(flag) for flag in _LIKE_FLAGS if flag in options}
    source = options.pop("input")
    voxel_size = options.pop("voxel_size", None)
    chain = options.pop("chain", [])
    key = options.pop("key", None)

    runs = [scan_preparation.run_of(value) for name, value in chain if name == "model"]
    if options.pop("no_like", False):
        if "like" in like:
            raise UsageError("Give --like or --no-like, not both.")
    elif any(runs) and "like" not in like:
        if not all(runs):
            raise UsageError("Only some models lie in a run's folder. Give --like or --no-like.")
        like["like"] = runs
        say(f"Preparing the input as in {', '.join(map(str, runs))}.")
    if like:
        from tfpipe.cli import segmentation

        if key:
            like["key"] = key
        return segmentation.recipe(source, voxel_size, chain, infer | like)
    return recipes.write(source, voxel_size, chain, infer, key)


def _build(recipe: dict[str, Any]) -> Any:
    from tfpipe.chunks import recipes
    from tfpipe.cli import segmentation

    if "like" in recipe["infer"]:
        return segmentation.volume(recipe)
    return recipes.build(recipe)


def _claim_device(recipe: dict[str, Any]) -> None:
    from tfpipe.chunks import recipes
    from tfpipe.distributed import devices

    if recipes.may_use_tensorflow(recipe):
        import_tensorflow()
        devices.claim(current_world())
    else:
        devices.claim_for_others(current_world())


def run(share: str | None = None, layout: str | None = None, **options: Any) -> None:
    """Compute the output here, or shared among the ranks of mpirun or srun."""
    world = current_world()
    if share:
        numbers = re.fullmatch(r"(\d+)/(\d+)", share)
        if not numbers:
            raise UsageError(f"--share is I/N, such as 0/8, not {share!r}.")
        index, count = map(int, numbers.groups())
        world = World(index * world.size + world.rank, count * world.size)
    from tfpipe.chunks import save
    from tfpipe.cli import segmentation
    from tfpipe.volumes.inspection import is_for_patients

    recipe = _recipe(options)
    _claim_device(recipe)
    if "like" in recipe["infer"] and (layout or is_for_patients(recipe["input"])):
        return segmentation.segment_all(recipe, world, layout, **options)
    if layout:
        raise UsageError("--layout is for patients, which need --like.")
    save(_build(recipe), world=world, recipe=recipe, **options)


def submit(
    out: str, chunk: Any = None, format: Any = None, queue: Any = None, **options: Any
) -> None:
    """Put the chunks that aren't done into a queue, for workers."""
    from tfpipe.imaging import nifti

    if nifti.is_name(out):
        raise UsageError("One worker writes a NIfTI file. For many, save Zarr or precomputed.")
    from tfpipe.chunks import chunk_job, queue_worker, recipes, saving

    recipe = _recipe(options)
    _claim_device(recipe)
    job = chunk_job.start(_build(recipe), out, chunk, format, recipe)
    saving.announce(job)
    queued = queue_worker.submit(job, queue, recipes.code_digests(recipe))
    say(f"Queued {queued:,}. Start workers with `tfpipe infer work --out`.")


def work(out: str, allow_code: bool = False, **options: Any) -> None:
    """Take chunks from a job's queue until all are done. Any worker may be killed."""
    from tfpipe.chunks import chunk_job, ledger, queue_worker, recipes

    recipe = ledger.open_ledger(out).settings()["recipe"]
    if recipe is None:
        raise UsageError(f"The job in {out} was made in Python, and not by `tfpipe infer submit`.")
    functions = recipes.runs_code(recipe)
    if functions and not allow_code:
        raise UsageError(f"This job runs {', '.join(functions)}. To allow that, add --allow-code.")
    _claim_device(recipe)
    job = chunk_job.start(_build(recipe), out, None, None)
    queue_worker.check_code(job, recipes.code_digests(recipe))
    done = queue_worker.work(job, **options)
    print(f"The job is finished. This worker did {done:,} chunks.")


def status(json: bool = False, **options: Any) -> None:
    """Show how far a job is, and how fast it runs."""
    from tfpipe.chunks.progress import describe_status, status

    report = status(**options)
    print(jsonlib.dumps(report) if json else describe_status(report))


def evaluate(**options: Any) -> None:
    """Score a result against a label volume, or a folder of results against the patients' masks."""
    from tfpipe.cli import segmentation

    segmentation.score(**options)


def view(volumes: list[str], port: int = 0) -> None:
    """Open volumes in Neuroglancer, for a browser on this machine."""
    from tfpipe.chunks import viewing

    viewer = viewing.view(viewing.with_input(volumes), port)
    print(f"Open {viewer}\nCtrl-C ends this.", flush=True)
    while True:
        signal.pause()
