"""`train`: CheXNet's recipe, on any number of ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import keras

from tfpipe.arguments import as_list, check_int
from tfpipe.chexnet import augmentation, dataset, results, run_folder, withdrawal
from tfpipe.chexnet.classes import ClassMatches
from tfpipe.chexnet.dataset import ConvertedSets, Folders
from tfpipe.chexnet.evaluation import evaluate
from tfpipe.chexnet.model import (
    ModelChoice,
    balanced_loss,
    build_model,
    has_backbone,
    is_own,
    masked_loss,
)
from tfpipe.chexnet.replay import Batching
from tfpipe.console import say, warn
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed import devices, job
from tfpipe.distributed.world import World
from tfpipe.errors import Error, UsageError
from tfpipe.records import shard_sets
from tfpipe.storage import PathLike, files, folders, writing
from tfpipe.storage.identity import digest
from tfpipe.training import checkpoints
from tfpipe.training.callbacks import Profile, WarmUp
from tfpipe.training.fit import fit
from tfpipe.training.keras_fit import distribute

_RANK_BATCH = 16
_REFERENCE_BATCH = 32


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
    - `learning_rate`: for a global batch of 32. It grows with the batch's square root. The default
      is 1e-4 from given weights, and 1e-3 from random ones.
    - `class_weights`: each class's positives weigh as much in the loss as its negatives.
    - `mixed_precision`: compute in float16.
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
    weights = str(weights or ("imagenet" if has_backbone(model) else "none"))
    recipe = _Recipe(
        learning_rate=_checked_rate(learning_rate, weights),
        class_weights=class_weights,
        mixed_precision=mixed_precision,
        augment=augmentation.amounts(augment),
    )
    name = run_folder.OWN if is_own(model) else model
    sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
    job.check_same(sizes | {"accumulate": accumulate, "model": name, "weights": weights})

    with _holding_run(out) as earlier, _precision(mixed_precision):
        batch = _global_batch(batch_size, global_batch_size, accumulate, earlier, world)
        micro_batch = -(-batch // world.size // accumulate)
        shares = None if mix_weights is None else list(map(float, mix_weights))
        batching = Batching(int(seed), run_length, bool(balanced), shares, recipe.augment)
        parts = batching.parts(converted, folds, stage=stage, global_batch_size=batch)
        images = batching.augmented(parts)
        options = {"global_batch_size": micro_batch * world.size, "shuffle": False}
        validation = dataset.joined(converted.parts("val", folds, stage=stage, **options))
        names = _names_left_out(converted, without, earlier, batch)

        keras.utils.set_random_seed(seed % 2**32)
        is_new = not earlier or resume_from == 0
        start = weights if world.rank == 0 and is_new else "none"  # the others get a broadcast
        network = build_model(len(converted.classes), converted.size, model, start)
        recipe.compile(network, parts, xla)
        _announce("your model" if is_own(model) else str(name), network, images)
        callbacks = recipe.schedule(images)
        facts = _run_facts(converted, name, batch, folds, earlier)
        callbacks.append(
            _BestModelSaver(out, facts | {"batching": asdict(batching), "without": names})
        )
        if profile and world.rank == 0:
            callbacks.append(Profile(out / "profile"))
        train_on, validate_on = (
            part.without(withdrawal.is_named(part, names)).supervised("image", "label")
            for part in (images, validation)
        )
        history = fit(
            network,
            train_on,
            validation=validate_on,
            epochs=epochs,
            run_dir=out,
            callbacks=callbacks,
            checkpoint_every=checkpoint_every,
            resume_from=resume_from,
            settings=asdict(recipe),
            micro_batches=accumulate,
        )

        job.group().from_first(lambda: run_folder.record_history(out, history.history))
        _record_validation(out, model, withdrawal.remaining(validation, names))
        by = ["source"] if len(converted.folders) > 1 else []
        return evaluate(out, converted.folders, batch_size=micro_batch, by=by, model=model)


@dataclass(frozen=True)
class _Recipe:
    """The settings that a resume must not change. Checkpoints hold them under these names."""

    learning_rate: float
    class_weights: bool
    mixed_precision: bool
    augment: dict[str, float]

    def rate_for(self, global_batch_size: int) -> float:
        return self.learning_rate * math.sqrt(global_batch_size / _REFERENCE_BATCH)

    def compile(self, network: keras.Model, parts: list[Pipeline], xla: bool | None) -> None:
        loss: Callable[[Any, Any], Any] = masked_loss
        if self.class_weights:
            labels = dataset.joined(parts).columns[dataset.LABEL]
            loss = balanced_loss((labels == 1).sum(0), (labels >= 0).sum(0))
        optimizer = distribute(keras.optimizers.Adam(self.rate_for(parts[0].global_batch_size)))
        network.compile(optimizer, loss, jit_compile="auto" if xla is None else xla)

    def schedule(self, images: Pipeline) -> list[keras.callbacks.Callback]:
        rate = self.rate_for(images.global_batch_size)
        return [
            WarmUp(rate, min(images.steps_per_epoch, 500)),
            keras.callbacks.ReduceLROnPlateau(factor=0.1, patience=2, min_lr=rate / 1000),
        ]


def _checked_rate(learning_rate: float | None, weights: str) -> float:
    if learning_rate is None:
        return 1e-3 if weights == "none" else 1e-4
    if not 0 < learning_rate < math.inf:
        raise UsageError(f"The learning rate must be above 0, not {learning_rate}.")
    return learning_rate


@contextmanager
def _holding_run(out: Path) -> Iterator[dict[str, Any] | None]:
    """Keeps other jobs out of the folder. Yields the `run.json` of the run to resume, if any."""
    with shard_sets.locked_folder(str(out), job.group()):
        yield job.group().from_first(lambda: _earlier_run(out))


@contextmanager
def _precision(mixed: bool) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16" if mixed else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _announce(name: str, network: keras.Model, images: Pipeline) -> None:
    say(
        f"Training {name} on {images.num_examples:,} images: {images.world.size} rank(s), back end "
        f"{job.backend_name()}, global batch {images.global_batch_size}, on the "
        f"{devices.current()[1:4]}, XLA {'on' if network.jit_compile else 'off'}."
    )


def _run_facts(
    converted: ConvertedSets,
    model: object,
    global_batch_size: int,
    fold: list[int] | None,
    earlier: dict[str, Any] | None,
) -> dict[str, Any]:
    """What `run.json` holds."""
    newest = max(about["preparation"] for about in converted.manifests)
    return {
        "classes": converted.classes,
        "size": converted.size,
        "preparation": earlier["preparation"] if earlier else newest,
        "global_batch_size": global_batch_size,
        "model": model,
        "data": converted.digests(),
        "folders": converted.folders,
        "match": converted.same,
        "fold": fold,
    }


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
    identity = digest([images.source.identity, images.index.tolist()])
    validation = run_folder.Validation(identity, images.columns[dataset.LABEL], best.scores(images))
    job.group().from_first(lambda: run_folder.record_validation(out, validation))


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


class _BestModelSaver(keras.callbacks.Callback):
    """Writes `run.json`, and saves the model whenever its validation loss is the best so far."""

    stable_name = "keep_best"

    def __init__(self, out: Path, facts: dict[str, Any]) -> None:
        super().__init__()
        self.out = out
        self.facts = facts
        self.best = math.inf

    def on_train_begin(self, logs: Any = None) -> None:
        # Written only now, after `fit` has checked that the folder holds no different run.
        about = {"version": run_folder.ABOUT_VERSION, **self.facts}
        job.group().from_first(lambda: writing.write_json(self.out / run_folder.ABOUT, about))
        if self.params["set_aside"]:
            job.group().from_first(self._set_results_aside)

    def _set_results_aside(self) -> None:
        """The best model may be from the steps that the run has gone back on."""
        for name in (
            run_folder.MODEL,
            run_folder.METRICS,
            run_folder.HISTORY,
            run_folder.VALIDATION,
        ):
            if folders.exists(self.out / name):
                files.move(str(self.out / name), str(Path(self.params["set_aside"], name)))

    def _has_model(self) -> bool:
        return job.group().from_first(lambda: folders.exists(self.out / run_folder.MODEL))

    def on_train_end(self, logs: Any = None) -> None:
        if not self._has_model():
            job.group().from_first(lambda: run_folder.save_model(self.out, self.model))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["val_loss"]):
            raise Error(
                f"The loss is {logs['val_loss']}. Start again with a lower --learning-rate."
            )
        if logs["val_loss"] < self.best or not self._has_model():
            self.best = logs["val_loss"]
            job.group().from_first(lambda: run_folder.save_model(self.out, self.model))
