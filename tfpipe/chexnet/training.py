"""`train`: CheXNet's recipe, on any number of ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfpipe.arguments import as_list, check_int
from tfpipe.chexnet import (
    augmentation,
    dataset,
    description,
    metrics,
    monitoring,
    own_model,
    results,
    run_folder,
    withdrawal,
)
from tfpipe.chexnet.classes import ClassMatches
from tfpipe.chexnet.dataset import ConvertedSets, Folders
from tfpipe.chexnet.evaluation import evaluate
from tfpipe.chexnet.model import (
    ModelChoice,
    build_model,
    checked_name,
    computing_in,
    default_resolution,
    has_backbone,
    inner_model,
    is_own,
    usual_resolution,
)
from tfpipe.chexnet.recipe import EARLIER_SETTINGS, Recipe, chosen_precision
from tfpipe.chexnet.replay import Batching
from tfpipe.console import say, warn
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed import job
from tfpipe.distributed.world import World
from tfpipe.errors import UsageError
from tfpipe.records import shard_sets
from tfpipe.storage import PathLike, folders, identity, writing
from tfpipe.training import checkpoints, keras_private, resuming
from tfpipe.training.averaging import WeightAverage
from tfpipe.training.callbacks import Profile
from tfpipe.training.fit import fit

_RANK_BATCH = 16


def train(
    data: Folders,
    out: PathLike,
    *,
    epochs: int = 20,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    model: ModelChoice = "densenet121",
    weights: PathLike | None = None,
    seed: int = 0,
    learning_rate: float | None = None,
    class_weights: bool = False,
    mixed_precision: bool = False,
    checkpoint_every: int | None = None,
    backend: str = "auto",
    run_length: int = 1,
    stage: PathLike | None = None,
    profile: bool = False,
    accumulate: int = 1,
    xla: bool | None = None,
    augment: augmentation.Augment = "flip",
    fold: str | tuple[int, int] | None = None,
    balanced: bool = False,
    mix_weights: Sequence[float] | None = None,
    match: ClassMatches = (),
    without: str | Sequence[str] = (),
    resume_from: int | None = None,
    resolution: int | None = None,
    optimizer: str | keras.Optimizer | None = None,
    loss: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    weight_decay: float | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    ema: float = 0.0,
    label_smoothing: float = 0.0,
    precision: str | None = None,
    sync_batchnorm: bool = False,
    best: str = "loss",
    patience: int | None = None,
    tensorboard: bool = False,
) -> dict[str, Any]:
    """Trains CheXNet or resumes it, and returns the best model's figures on the test set.

    The figures are those of `evaluate`. Under `mpirun` or `srun`, call it on every rank.

    - `data`: one or more folders that `convert` wrote. The classes are those of them all.
    - `out`: the run's folder, for the model, checkpoints and results. A run in it is resumed.
    - `epochs`: counted from the run's start, not from the checkpoint.
    - `batch_size`: images in a step on each rank, 16 by default. A resume keeps the run's global
      batch instead.
    - `global_batch_size`: images in a step on all ranks together, in place of `batch_size`.
    - `model`, `weights`: as in `build_model`. The default weights are ImageNet's, if there are any.
    - `resolution`: as in `build_model`. A resume keeps the run's.
    - `optimizer`: "adam", the default, "adamw" or "sgd"; or a Keras optimizer, at its own rate.
    - `loss`: a Keras loss of labels and probabilities, in place of binary cross-entropy.
    - `callbacks`: Keras callbacks, as in `tfpipe.fit`. An epoch's logs have `val_auroc`.
    - `learning_rate`: for a global batch of 32. It grows with the batch's square root. The default
      is 1e-4 from given weights and 1e-3 from random ones, and ten times that for "sgd".
    - `weight_decay`: each step shrinks the kernels by this share of the rate. The default is 0.01
      for "adamw", and else 0.
    - `schedule`: "plateau", the default, or "cosine".
    - `warmup`: the epochs over which the rate rises. By default it is one, or 500 steps if fewer.
    - `ema`: the decay of a moving average of the weights, which is then validated and saved. True
      means 0.999.
    - `label_smoothing`: moves the labels towards one half, by this share.
    - `best`: the validation figure that chooses the model, "loss" or "auroc".
    - `patience`: stop after so many epochs without a better one.
    - `class_weights`: each class's positives weigh as much in the loss as its negatives.
    - `precision`: "float32", the default, "float16" or "bfloat16". The weights stay float32.
    - `mixed_precision`: short for `precision="float16"`.
    - `sync_batchnorm`: BatchNorm takes its statistics from the rows of all ranks.
    - `tensorboard`: log each epoch's figures to `out/tensorboard`.
    - `checkpoint_every`: steps between checkpoints, in addition to the one after each epoch.
    - `backend`: as in `tfpipe.init`.
    - `run_length`, `stage`: as in `tfpipe.from_records`.
    - `profile`: write a TensorBoard trace of five steps to `out/profile`.
    - `accumulate`: this many batches make one update. The global batch is as many times larger.
    - `xla`: whether XLA compiles the step. By default it does on a GPU, and not on a CPU.
    - `augment`: any of flip, crop, rotation, brightness, contrast and randaugment, as in
      `"crop,rotation=15"`. "all" is the first five.
    - `fold`: "K/N" validates on the Kth of N folds of the training and validation patients.
    - `balanced`: draw each class's images equally often.
    - `mix_weights`: each folder's share of a batch. Without them, an epoch holds each image once.
    - `match`: pairs of names that mean one class, as in `["Opacity=Consolidation"]`.
    - `without`: names of images or patients that the run leaves out from now on, in all splits. No
      other row changes, so a run resumes with it.
    - `resume_from`: as in `tfpipe.fit`.

    Raises `UsageError` for a wrong argument or if `out` holds a different run, `DataError` for
    damaged data, and `tfpipe.Error` if the loss isn't finite. SIGTERM or SIGUSR1 makes it save and
    raise `SystemExit(75)`.
    """
    world = job.init(backend)
    out = Path(out).absolute()
    converted = dataset.gather_sets(data, match)
    folds = dataset.parse_fold(fold)
    _check_sets(converted, mix_weights)
    check_int("epochs", epochs)
    check_int("seed", seed, 0)
    check_int("accumulate", accumulate)
    model = checked_name(model)
    name = run_folder.OWN if is_own(model) else model
    weights = str(weights or ("imagenet" if has_backbone(model) else "none"))
    amounts = augmentation.amounts(augment)
    recipe = Recipe(
        optimizer=optimizer,
        loss=loss,
        callbacks=as_list(callbacks),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        schedule=schedule,
        warmup=warmup,
        ema=ema,
        label_smoothing=label_smoothing,
        class_weights=class_weights,
        precision=chosen_precision(precision, mixed_precision),
        sync_batchnorm=sync_batchnorm,
        best=best,
        patience=patience,
    )
    recipe.check()
    if sync_batchnorm and accumulate > 1:
        raise UsageError("--sync-batchnorm needs the whole batch at once. Leave out --accumulate.")
    sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
    choices = {"model": name, "weights": weights, "patience": patience}
    job.check_same(sizes | {"accumulate": accumulate} | choices)

    with _holding_run(out) as earlier, computing_in(recipe.precision):
        batch = _global_batch(batch_size, global_batch_size, accumulate, earlier, world)
        micro_batch = -(-batch // world.size // accumulate)
        shares = None if mix_weights is None else list(map(float, mix_weights))
        batching = Batching(int(seed), run_length, bool(balanced), shares, amounts)
        parts = batching.parts(converted, folds, stage=stage, global_batch_size=batch)
        images = batching.augmented(parts)
        options = {"global_batch_size": micro_batch * world.size, "shuffle": False}
        validation = dataset.joined(converted.parts("val", folds, stage=stage, **options))
        names = _names_left_out(converted, without, earlier, batch)
        validated = withdrawal.remaining(validation, names)
        _check_best(best, validated)

        keras.utils.set_random_seed(seed % 2**32)
        resumed = None if resume_from == 0 else earlier
        is_old = run_folder.began_without_recipe(earlier)
        resolution = _resolution(resolution, model, converted.size, earlier)
        network = build_model(
            len(converted.classes),
            converted.size,
            model,
            weights if world.rank == 0 and not resumed else "none",  # the others get a broadcast
            resolution=resolution,
            antialias=not is_old,
        )
        recipe = _completed(recipe, network, is_own(model), weights, is_old)
        settings = recipe.settings() | {"augment": amounts, "resolution": resolution}
        if is_old:  # its checkpoints don't hold these settings
            begun = EARLIER_SETTINGS | {"resolution": usual_resolution(model, converted.size)}
            resuming.check_same_run(out / checkpoints.FOLDER, begun, settings)
        recipe.compile(network, dataset.joined(parts), validated, xla)

        about = description.data_facts(converted, name, batch, folds, earlier) | {
            "batching": asdict(batching),
            "without": names,
            "own_model": own_model.title(model) if is_own(model) else None,
            "weights": weights,
            "resolution": resolution,
            "seed": int(seed),
            "epochs": int(epochs),
            "options": recipe.options(network) | {"accumulate": int(accumulate)},
        }
        about = identity.as_stored(about | description.provenance(about, earlier, resumed))
        description.announce(about, network, images)
        train_on, validate_on = (
            part.without(withdrawal.is_named(part, names)).supervised("image", "label")
            for part in (images, validation)
        )
        schedulers = recipe.schedulers(network, images.steps_per_epoch, epochs)
        fit(
            network,
            train_on,
            validation=validate_on,
            epochs=epochs,
            run_dir=out,
            callbacks=_callbacks(recipe, network, schedulers, out, about, profile, tensorboard),
            checkpoint_every=checkpoint_every,
            resume_from=resume_from,
            settings=identity.as_stored(settings),
            micro_batches=accumulate,
        )

        say(f"The model of epoch {about['chosen_epoch']} has the best validation {best}.")
        _record_validation(out, model, validated)
        by = ["source"] if len(converted.folders) > 1 else []
        return evaluate(out, converted.folders, batch_size=micro_batch, by=by, model=model)


def _resolution(
    given: int | None, model: ModelChoice, size: int, earlier: dict[str, Any] | None
) -> int:
    if given is not None:
        return given
    if earlier:
        return earlier.get("resolution", usual_resolution(model, size))
    return default_resolution(model, size)


def _check_best(best: str, validation: Pipeline) -> None:
    labels = validation.columns[dataset.LABEL]
    if best == "auroc" and metrics.mean_auroc(labels, np.zeros(labels.shape)) is None:
        raise UsageError(
            "No class has positives and negatives among the validation images. Use --best loss."
        )


def _completed(
    recipe: Recipe, network: keras.Model, is_users: bool, weights: str, is_old: bool
) -> Recipe:
    recipe = recipe.with_own_optimizer_copied()
    if is_users and not is_old:
        recipe = recipe.with_compiled(inner_model(network))
    elif is_users and keras_private.compile_arguments(inner_model(network)):
        warn("This run began without the model's own optimizer and loss, and goes on so.")
    return recipe.completed(pretrained=weights != "none")


def _callbacks(
    recipe: Recipe,
    network: keras.Model,
    schedulers: list[keras.callbacks.Callback],
    out: Path,
    about: dict[str, Any],
    profile: bool,
    tensorboard: bool,
) -> list[keras.callbacks.Callback]:
    """The figures come first, since the others read them."""
    average = WeightAverage(recipe.ema) if recipe.ema else None
    callbacks = [
        monitoring.EpochFigures(network),
        *schedulers,
        average,
        monitoring.BestModelSaver(out, about, recipe.best, recipe.patience, average),
        Profile(out / "profile") if profile and job.init().rank == 0 else None,
        *recipe.callbacks,
        monitoring.CurveWriter(out, tensorboard),
    ]
    return [callback for callback in callbacks if callback is not None]


@contextmanager
def _holding_run(out: Path) -> Iterator[dict[str, Any] | None]:
    """Keeps other jobs out of the folder. Yields the `run.json` of the run to resume, if any."""
    with shard_sets.locked_folder(str(out), job.group()):
        yield job.group().from_first(lambda: _earlier_run(out))


def _check_sets(converted: ConvertedSets, mix_weights: Sequence[float] | None) -> None:
    if mix_weights is not None and not 1 < len(converted.folders) == len(mix_weights):
        raise UsageError("--mix-weights takes a number for each of two or more --data folders.")
    for folder, about, places in zip(
        converted.folders, converted.manifests, converted.places, strict=True
    ):
        dataset.split_names(folder, about, ["train", "val", "test"])
        lacking = [name for name, place in zip(converted.classes, places, strict=True) if place < 0]
        if lacking:
            say(f"{folder} lacks these classes, which its images ignore: {', '.join(lacking)}.")
    for name, theirs in converted.matched().items():
        if theirs != [name]:
            say(f"The class {name} joins {' and '.join(theirs)}.")
    if len({about["preparation"] for about in converted.manifests}) > 1:
        warn(
            "tfpipe 0.1.0 converted some of these folders. If those have images of more than 8 "
            "bits, convert them anew."
        )


def _names_left_out(
    converted: ConvertedSets, given: Any, earlier: dict[str, Any] | None, batch: int
) -> list[str]:
    names = [str(name) for name in as_list(given)]
    if names:
        everything = dataset.joined(converted.parts("all", global_batch_size=batch))
        withdrawal.check_known(everything, names)
    return sorted({*names, *(earlier or {}).get("without", ())})


def _record_validation(out: Path, model: ModelChoice, images: Pipeline) -> None:
    """Stores the best model's scores, so that choosing thresholds needs no training data."""
    (best,) = results.load_runs(out, model)
    digest = identity.digest([images.source.identity, images.index.tolist()])
    validation = run_folder.Validation(digest, images.columns[dataset.LABEL], best.scores(images))
    mirrored = best.scores_of_mirrored(images)
    job.group().from_first(lambda: run_folder.record_validation(out, validation, mirrored))


def _earlier_run(out: Path) -> dict[str, Any] | None:
    """The `run.json` of the run to resume, or None if `out` has none."""
    if folders.named_like(out / checkpoints.FOLDER, "step-*"):
        if not folders.exists(out / run_folder.ABOUT):
            raise UsageError(f"{out} holds another program's checkpoints. Use another folder.")
        return run_folder.about(out)
    if folders.exists(out / run_folder.METRICS):
        raise UsageError(f"{out} holds a finished run, without checkpoints. Use another folder.")
    if not folders.exists(out / run_folder.ABOUT):
        written = (out / name for name in (run_folder.MODEL, run_folder.HISTORY))
        writing.check_replaceable(written, (), lambda _: False, remedy="Use another folder.")
    return None


def _global_batch(
    per_rank: int | None,
    whole: int | None,
    accumulate: int,
    earlier: dict[str, Any] | None,
    world: World,
) -> int:
    if whole is not None:
        if per_rank is not None:
            raise UsageError("Give --batch-size or --global-batch-size, not both.")
        check_int("global_batch_size", whole)
        return whole * accumulate
    if per_rank is None:
        per_rank = _RANK_BATCH
    check_int("batch_size", per_rank)
    per_rank *= accumulate
    if earlier is None:
        return per_rank * world.size
    kept = int(earlier["global_batch_size"])
    if kept % world.size:
        raise UsageError(
            f"This run has --global-batch-size {kept}, which {world.size} ranks can't divide. "
            "Resume it on a number of ranks that does."
        )
    if kept != per_rank * world.size:
        say(f"Keeping the run's global batch of {kept}, which is {kept // world.size} per rank.")
    return kept
