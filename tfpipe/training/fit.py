"""`fit`: Keras's training loop, with checkpoints that resume at the exact step."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import keras

from tfpipe.arguments import check_int
from tfpipe.core import scan_preparation
from tfpipe.core.pipeline import Pipeline
from tfpipe.core.requests import UnsizedPlan
from tfpipe.distributed import job
from tfpipe.errors import UsageError, data_errors
from tfpipe.feed.origin import origin_of
from tfpipe.storage import PathLike, writing
from tfpipe.training import (
    checkpoints,
    keras_fit,
    keras_patches,
    left_out,
    replicas,
    run_start,
    stop_signals,
)
from tfpipe.training.callbacks import for_this_rank
from tfpipe.training.epochs import EpochLoop, Saving
from tfpipe.training.left_out import Pipelines
from tfpipe.training.step import TrainStep, spec_for


def fit(
    model: keras.Model,
    train: Pipeline,
    *,
    validation: Pipeline | None = None,
    epochs: int = 1,
    run_dir: PathLike | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
    keep_epochs: int = 10,
    resume_from: int | None = None,
    settings: Mapping[str, object] | None = None,
    verbose: bool = True,
    micro_batches: int = 1,
) -> keras.callbacks.History:
    """Trains a compiled model on every rank, and returns Keras's `History` of the whole run.

    It distributes the model's optimizer. With `run_dir`, the same call resumes where the last one
    ended, on any number of ranks that divides the global batch. SIGTERM or SIGUSR1 to any rank then
    makes all ranks save and raise `SystemExit(75)`. A resume takes the optimizer's settings from
    this call, and prints those that have changed. An unchanged rate stays as far as it had decayed.

    - `train`, `validation`: pipelines that end in `supervised(x, y)`.
    - `epochs`: counted from the run's start, not from the checkpoint.
    - `run_dir`: the folder for checkpoints. Without it, none are written.
    - `callbacks`: Keras callbacks. Checkpoints hold their best scores and patience counters.
    - `checkpoint_every`: steps between checkpoints, in addition to the one after each epoch.
    - `keep_checkpoints`: how many of the newest checkpoints are kept.
    - `keep_epochs`: how many of the newest checkpoints that end an epoch are kept too.
    - `resume_from`: the step of an earlier checkpoint to go back to, or 0 for the start. Later ones
      are moved to `run_dir/set-aside`. Repeating the same call goes on from where it has got to.
    - `settings`: JSON values that a resume must not change, like the data, seed and model.
    - `verbose`: show progress, and a line for each epoch.
    - `micro_batches`: each rank computes its rows in this many pieces, to save memory. Their
      gradients are added up, and all-reduced once.

    Raises `UsageError` if the ranks' data or options differ, or if `run_dir` holds a different run.
    Raises `DataError` for bad data, and `tfpipe.Error` if the loss or a weight isn't finite.
    """
    keras_fit.check_keras_backend()
    check_int("epochs", epochs)
    check_int("keep_checkpoints", keep_checkpoints)
    check_int("keep_epochs", keep_epochs, 0)
    check_int("micro_batches", micro_batches)
    if checkpoint_every is not None:
        check_int("checkpoint_every", checkpoint_every)
        if run_dir is None:
            raise UsageError("checkpoint_every needs a run_dir to write to.")
    if resume_from is not None:
        check_int("resume_from", resume_from, 0)
        if run_dir is None:
            raise UsageError("resume_from needs the run_dir that has the checkpoints.")
    pipelines = [train] if validation is None else [train, validation]
    _check_inputs(model, pipelines)
    for pipeline in pipelines:
        if isinstance(pipeline.plan, UnsizedPlan):
            pipeline.plan.count_together()
    settings = dict(settings or {})
    if run_dir is None:
        folder = None
    else:
        folder = Path(run_dir).absolute() / checkpoints.FOLDER
    group = job.group()

    with ExitStack() as stack, data_errors():
        if folder:
            stack.enter_context(stop_signals.catching_stop_signals())
        keras_fit.distribute(model.optimizer)
        data = left_out.with_own_log(train).dataset()  # a look at it reports no skip
        held_out = validation.epoch(0) if validation else None
        stack.enter_context(keras_patches.using(model, origin_of(data), training=True))
        keras_fit.build_weights(model, data)
        if group.world.size > 1:
            job.check_same(
                keras_fit.about_data(data)
                | keras_fit.about_data(held_out, "validation ")
                | keras_fit.about_model(model)
                | {"epochs": epochs, "checkpoint_every": checkpoint_every, "run_dir": bool(folder)}
                | {"resume_from": resume_from, "skips": [bool(p.skip_log) for p in pipelines]}
                | settings
            )
        if folder:
            group.from_first(lambda: stack.enter_context(writing.sole_writer(folder)))
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        step = TrainStep(model, spec_for(model, data), micro_batches)
        step.trace()  # which creates the variables that a checkpoint fills

        sets: Pipelines = dict(zip(("train", "validation"), pipelines, strict=False))
        start = None
        saving = None
        if folder:
            start = run_start.start_in(folder, model, sets, callbacks, settings, resume_from)
            sets = start.pipelines
            keep = checkpoints.Keeping(keep_checkpoints, keep_epochs, train.steps_per_epoch)
            saving = Saving(folder, start, checkpoint_every, keep)
        stored = start.stored if start else None
        if not stored:
            _check_prepared_alike(pipelines)
        replicas.broadcast(model)
        if run_dir is not None and train.source.preparation:
            group.from_first(lambda: scan_preparation.save_preparation(train, run_dir))

        for callback in callbacks:
            if stored and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        hooks = keras.callbacks.CallbackList(
            for_this_rank(callbacks),
            add_history=True,
            model=model,
            verbose=0,
            epochs=epochs,
            steps=train.steps_per_epoch,
            set_aside=start and start.set_aside,
        )
        sets = {name: left_out.with_own_log(data) for name, data in sets.items()}
        EpochLoop(model, sets, epochs, hooks, step, verbose, saving).all_epochs(stored)
    return model.history


def _check_inputs(model: keras.Model, pipelines: list[Pipeline]) -> None:
    if getattr(model, "optimizer", None) is None:
        raise UsageError("Compile the model, with an optimizer and a loss, before fit.")
    world = job.init()
    for data in pipelines:
        if not isinstance(data, Pipeline) or not data.targets:
            raise UsageError("fit takes pipelines that end in supervised(x, y), not datasets.")
        if (data.world.rank, data.world.size) != (world.rank, world.size):
            raise UsageError(f"A pipeline was built for {data.world}, but this is {world}.")
    pipelines[-1].check_classes(pipelines[0].classes)


def _check_prepared_alike(pipelines: list[Pipeline]) -> None:
    train = pipelines[0].source.preparation
    validation = pipelines[-1].source.preparation
    if not (train and validation):
        return
    if train["spacing"] != validation["spacing"]:
        raise UsageError(
            f"Training has the spacing {train['spacing']}, and validation {validation['spacing']}. "
            "Give both spacing=volumes.median_spacing(patients), or the same numbers."
        )
    for key in train["keys"].keys() & validation["keys"].keys():
        ours, theirs = (of["keys"][key]["normalize"] for of in (train, validation))
        if ours != theirs:
            raise UsageError(
                f"Training normalises {key!r} by {ours!r}, and validation by {theirs!r}. Give the "
                "validation set's builder the training pipeline, as in normalize=train."
            )
