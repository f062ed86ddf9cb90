"""`train`: CheXNet's recipe, on any number of ranks."""

import functools
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfpipe.chexnet import dataset, run_folder
from tfpipe.chexnet.evaluation import evaluate
from tfpipe.chexnet.model import balanced_loss, build_model
from tfpipe.console import say
from tfpipe.errors import Error, UsageError, check_int
from tfpipe.pipeline import Batch
from tfpipe.storage import cache, files
from tfpipe.storage.cache import PathLike
from tfpipe.training import checkpoints, devices, job
from tfpipe.training.callbacks import Profile, WarmUp
from tfpipe.training.loop import fit
from tfpipe.training.stock_fit import distribute
from tfpipe.world import World

_RANK_BATCH = 16
_REFERENCE_BATCH = 32


def train(
    data: PathLike,
    out: PathLike,
    *,
    epochs: int = 20,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    model: str = "densenet121",
    weights: str | None = None,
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
) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and returns the best model's figures on the test set.

    Args:
        batch_size: Per rank, 16 by default. A resume keeps the run's global batch instead.
        weights: As in `build_model`. The default is ImageNet's, for DenseNet.
        learning_rate: For a global batch of 32; it grows with the batch's square root. The
            default is 1e-4 from given weights, and 1e-3 from random ones.
        stage: A node-local folder to copy the shards to.
        accumulate: This many batches make one update, which is that of a batch as many times
            larger. The run's global batch is that larger one.
        xla: Whether XLA compiles the step. The default is Keras's: on a GPU, and not on a CPU.
    """
    world = job.init(backend)
    out, data, about = Path(out).absolute(), files.absolute(data), dataset.manifest(data)
    weights = weights or ("none" if model == "small" else "imagenet")
    if learning_rate is None:
        learning_rate = 1e-3 if weights == "none" else 1e-4
    if not 0 < learning_rate < math.inf:
        raise UsageError(f"The learning rate must be above 0, not {learning_rate}.")
    check_int("epochs", epochs)
    check_int("seed", seed, 0)
    check_int("accumulate", accumulate)
    settings = {
        "learning_rate": learning_rate,
        "class_weights": class_weights,
        "mixed_precision": mixed_precision,
    }
    sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
    job.check_same(sizes | {"accumulate": accumulate, "model": model, "weights": weights})

    with ExitStack() as stack:
        job.from_first(lambda: stack.enter_context(cache.sole_writer(out)))
        earlier = job.from_first(lambda: _earlier_run(out))
        batch = _global_batch(batch_size, global_batch_size, accumulate, earlier, world)
        at_once = -(-batch // world.size // accumulate)  # rows on a rank
        load = functools.partial(dataset.load, data, stage=stage)
        images = load(global_batch_size=batch, seed=seed, run_length=run_length)
        validation = load("val", global_batch_size=at_once * world.size, shuffle=False)

        keras.utils.set_random_seed(seed % 2**32)
        stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy("mixed_float16" if mixed_precision else "float32")
        start = weights if world.rank == 0 and not earlier else "none"  # the others get a broadcast
        network = build_model(len(about["classes"]), about["size"], model, start)
        counts = about["splits"]["train"]
        loss = balanced_loss(counts["positives"], counts["count"]) if class_weights else None
        rate = learning_rate * math.sqrt(batch / _REFERENCE_BATCH)
        network.compile(
            distribute(keras.optimizers.Adam(rate)),
            loss or "binary_crossentropy",
            jit_compile="auto" if xla is None else xla,
        )
        say(
            f"Training {model} on {images.num_examples:,} images: {world.size} rank(s), "
            f"back end {job.backend_name()}, global batch {batch}, "
            f"on the {devices.current()[1:4]}, XLA {'on' if network.jit_compile else 'off'}."
        )
        facts = {"classes": about["classes"], "size": about["size"], "global_batch_size": batch}
        callbacks = [
            WarmUp(rate, min(images.steps_per_epoch, 500)),
            keras.callbacks.ReduceLROnPlateau(factor=0.1, patience=2, min_lr=rate / 1000),
            _KeepBest(out, facts),
            *([Profile(out / "profile")] if profile and world.rank == 0 else []),
        ]
        history = fit(
            network,
            images.random_map(_flip).supervised("image", "label"),
            validation=validation.supervised("image", "label"),
            epochs=epochs,
            run_dir=out,
            callbacks=callbacks,
            checkpoint_every=checkpoint_every,
            settings=settings,
            micro_batches=accumulate,
        )
        job.from_first(lambda: run_folder.record_history(out, history.history))
        return evaluate(out, data, batch_size=at_once)


def _earlier_run(out: Path) -> dict[str, Any] | None:
    if any((out / checkpoints.FOLDER).glob("step-*")):
        if not (out / run_folder.ABOUT).exists():
            raise UsageError(f"{out} holds another program's checkpoints. Use another folder.")
        return run_folder.about(out)
    if (out / run_folder.METRICS).exists():
        raise UsageError(f"{out} holds a finished run, without checkpoints. Use another folder.")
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
    per_rank = _RANK_BATCH if per_rank is None else per_rank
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


def _flip(batch: Batch, seeds: tf.Tensor) -> Batch:
    flipped = (seeds[:, 0] % 2 == 1)[:, None, None, None]  # a seed's bits are random already
    image = batch["image"]
    return {**batch, "image": tf.where(flipped, tf.reverse(image, [2]), image)}


class _KeepBest(keras.callbacks.Callback):
    def __init__(self, out: Path, facts: dict[str, Any]) -> None:
        super().__init__()
        self.out, self.facts, self.best = out, facts, math.inf

    def on_train_begin(self, logs: Any = None) -> None:
        # Not earlier: by now `fit` has made sure that the folder holds no other run.
        about = {"version": run_folder.VERSION, **self.facts}
        job.from_first(lambda: cache.write_json(self.out / run_folder.ABOUT, about))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["val_loss"]):
            raise Error(
                f"The loss is {logs['val_loss']}. Start again with a lower --learning-rate."
            )
        if logs["val_loss"] < self.best:
            self.best = logs["val_loss"]
            job.from_first(lambda: run_folder.save_model(self.out, self.model))
