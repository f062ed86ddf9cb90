"""`fit`: Keras's training loop, with checkpoints that resume at the exact step."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfpipe import cache
from tfpipe.cache import PathLike
from tfpipe.console import progress, say
from tfpipe.errors import UsageError, check_int, data_errors
from tfpipe.pipeline import Pipeline
from tfpipe.training import checkpoints, evaluation, job, replicas, signals, state, stock_fit
from tfpipe.training.optimizer import distribute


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
    settings: Mapping[str, object] | None = None,
    verbose: bool = True,
) -> keras.callbacks.History:
    """Trains a compiled model on every rank, and returns the history of the whole run.

    With `run_dir`, the same call resumes where the last one ended, on any number of ranks that
    divides the global batch. SIGTERM or SIGUSR1 to any rank then makes all of them save and raise
    `SystemExit(75)`.

    Args:
        train, validation: Pipelines that end in `supervised(x, y)`.
        epochs: Counted from the run's start, not from the checkpoint.
        callbacks: Keras callbacks. Their best scores and patience counters are checkpointed.
        checkpoint_every: Steps between checkpoints, beside the one after each epoch.
        settings: JSON values that a resume must not change, beside the data, seed and model.
    """
    check_int("epochs", epochs)
    check_int("keep_checkpoints", keep_checkpoints)
    if checkpoint_every is not None:
        check_int("checkpoint_every", checkpoint_every)
        if run_dir is None:
            raise UsageError("checkpoint_every needs a run_dir to write to.")
    _check_inputs(model, [train] if validation is None else [train, validation])
    folder = None if run_dir is None else Path(run_dir) / checkpoints.FOLDER

    with ExitStack() as stack, data_errors():
        if folder:
            stack.enter_context(signals.catching())
            job.from_first(lambda: stack.enter_context(cache.sole_writer(folder)))
        distribute(model.optimizer)
        step = _train_step(model, train.dataset())
        identity = state.identity(model, train, validation) | dict(settings or {})
        stored = job.from_first(lambda: checkpoints.newest(folder)) if folder else None
        if folder and stored:
            checkpoints.check_same_run(folder, stored.identity, identity)
            state.restore_model(model, stored)
        replicas.broadcast(model)

        for callback in callbacks:
            if stored and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        hooks = keras.callbacks.CallbackList(
            stock_fit.for_this_rank(callbacks),
            add_history=True,
            model=model,
            verbose=0,
            epochs=epochs,
            steps=train.steps_per_epoch,
        )
        run = _Run(model, train, validation, epochs, hooks, step, verbose)
        if folder:
            run.saving = _Saving(folder, identity, checkpoint_every, keep_checkpoints)
        run.all_epochs(stored)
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
    first, last = (getattr(data, "classes", None) for data in (pipelines[0], pipelines[-1]))
    if first and last and any(a != b for a, b in zip(first, last, strict=False)):
        raise UsageError(
            "The validation set numbers its classes otherwise: pass it classes=train.classes."
        )


def _train_step(model: keras.Model, data: tf.data.Dataset) -> Callable[..., Any]:
    """Traces the step now, which creates the variables that a checkpoint fills."""
    stock_fit.prepare(model, data)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    update = model.train_step
    if model.jit_compile:
        update = tf.function(update, jit_compile=True)

    def step(batch: Any, stop: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
        return update(batch), job.total(stop, "stop")

    if model.run_eagerly:
        return step
    traced = tf.function(step, input_signature=[data.element_spec, tf.TensorSpec((), tf.int32)])
    traced.get_concrete_function()
    return traced


@dataclass(frozen=True)
class _Saving:
    folder: Path
    identity: dict[str, Any]
    every: int | None
    keep: int


@dataclass
class _Run:
    model: keras.Model
    train: Pipeline
    validation: Pipeline | None
    epochs: int
    hooks: keras.callbacks.CallbackList
    train_step: Callable[..., Any]
    verbose: bool
    saving: _Saving | None = None
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)

    def all_epochs(self, stored: checkpoints.Checkpoint | None) -> None:
        model, per_epoch = self.model, self.train.steps_per_epoch
        model.stop_training = False
        model.reset_metrics()
        self.hooks.on_train_begin()
        if stored:
            self.resume(stored)
        batches = iter(self.train.dataset(self.epochs, self.step))
        while self.step < self.epochs * per_epoch and not model.stop_training:
            self.one_epoch(batches)
        self.hooks.on_train_end(self.history[-1] if self.history else {})

    def resume(self, stored: checkpoints.Checkpoint) -> None:
        model, per_epoch = self.model, self.train.steps_per_epoch
        self.step, self.history = stored.step, stored.state["history"]
        state.restore_callbacks(self.hooks.callbacks, stored)
        state.restore_metrics(model, stored)
        for epoch, logs in enumerate(self.history):
            model.history.on_epoch_end(epoch, logs)
        model.stop_training = stored.state["stopped"] and self.epochs <= stored.state["epochs"]
        if model.stop_training or self.step >= self.epochs * per_epoch:
            say(f"This run is finished, after {len(self.history)} epochs. More would continue it.")
        else:
            say(f"Resuming at step {self.step:,}, in epoch {self.step // per_epoch + 1}.")

    def one_epoch(self, batches: Iterator[Any]) -> None:
        model, epoch = self.model, self.step // self.train.steps_per_epoch
        self.hooks.on_epoch_begin(epoch)
        speed = self.steps(batches, epoch)
        replicas.average_statistics(model)
        replicas.pool_metrics(model)
        logs = replicas.numbers(model.get_metrics_result())
        if self.validation:
            results = evaluation.evaluate(model, self.validation.epoch(0), self.hooks)
            logs |= {f"val_{name}": value for name, value in results.items()}
        self.hooks.on_epoch_end(epoch, logs | speed)
        self.history.append(replicas.numbers({k: v[-1] for k, v in model.history.history.items()}))
        if self.verbose:
            figures = ", ".join(f"{k} {v:.4f}" for k, v in logs.items() if isinstance(v, float))
            say(
                f"Epoch {epoch + 1}/{self.epochs}: {figures}; "
                f"{speed['examples_per_second']:,.1f} {self.train.reader.unit}/s, "
                f"{speed['input_wait']:.0%} of the time waiting for input"
            )
        model.reset_metrics()
        asked = job.total([int(signals.requested.is_set()), int(model.stop_training)], "asked")
        model.stop_training = bool(asked[1])
        self.step = (epoch + 1) * self.train.steps_per_epoch
        last = model.stop_training or epoch + 1 == self.epochs
        self.save(and_exit=bool(asked[0]) and not last)

    def steps(self, batches: Iterator[Any], epoch: int) -> dict[str, float]:
        """The rest of the epoch. Returns its speed, and the longest wait of any rank."""
        per_epoch, every = self.train.steps_per_epoch, self.saving and self.saving.every
        first = self.step - epoch * per_epoch
        started, waited = time.perf_counter(), 0.0
        # Ranks add their wishes up, so they agree on the step at which to stop.
        signal, enough = 1, 2**16
        wishes = [tf.constant(n) for n in (0, signal, enough, signal + enough)]
        with progress(f"Epoch {epoch + 1}", per_epoch, "steps", first, self.verbose) as advance:
            for number in range(first, per_epoch):
                before = time.perf_counter()
                batch = next(batches)
                waited += time.perf_counter() - before
                self.hooks.on_train_batch_begin(number)
                wish = wishes[signals.requested.is_set() + 2 * bool(self.model.stop_training)]
                logs, asked = self.train_step(batch, wish)
                self.hooks.on_train_batch_end(number, logs)
                self.step += 1
                advance(1)
                stopping, signalled = divmod(int(asked.numpy()), enough)
                if stopping or number + 1 == per_epoch:
                    break
                if signalled or (every and self.step % every == 0):
                    self.save(and_exit=bool(signalled))
        seconds = time.perf_counter() - started
        examples = self.train.examples_in(epoch, range(first, number + 1))
        times = job.gather((seconds, waited / seconds))
        return {
            "examples_per_second": examples / times[0][0],
            "input_wait": max(share for _, share in times),
            "ranks": len(times),
        }

    def save(self, and_exit: bool) -> None:
        saving = self.saving
        if saving is None:
            return
        counters, arrays = state.capture(self.model, self.hooks.callbacks)
        progress = {"epochs": self.epochs, "stopped": bool(self.model.stop_training)}
        held = {"callbacks": counters, "history": self.history, **progress}
        checkpoint = checkpoints.Checkpoint(self.step, saving.identity, held, arrays)
        job.from_first(lambda: checkpoints.save(saving.folder, checkpoint, saving.keep))
        if and_exit:
            say(f"Asked to stop: saved step {self.step:,}. The same command resumes from there.")
            signals.requested.clear()
            raise SystemExit(signals.STOPPED)
