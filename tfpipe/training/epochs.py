"""The epochs of `fit`: steps, validation, checkpoints, and when to stop."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfpipe.console import progress, say
from tfpipe.distributed import job
from tfpipe.errors import Error
from tfpipe.feed.origin import origin_of
from tfpipe.plan.packing import slots_of
from tfpipe.training import (
    checkpoints,
    evaluation,
    input_report,
    keras_patches,
    replicas,
    resuming,
    step,
    step_log,
    stop_signals,
)
from tfpipe.training.callbacks import listens
from tfpipe.training.left_out import Pipelines, SkippedExamples
from tfpipe.training.run_start import RunStart
from tfpipe.training.step import BAD_LOSS, SIGNALLED, STOPPING, Batches, TrainStep
from tfpipe.training.step_log import StepLog

LAG = 2  # a header is read this many steps later, so that the loop never waits for the GPU
_SKIPS = 5  # with a loss scaler, this many non-finite losses in a row are an error


@dataclass(frozen=True)
class Saving:
    folder: Path
    start: RunStart
    every: int | None
    keep: checkpoints.Keeping


@dataclass
class _StepHeaders:
    """Reads the flags in the steps' headers (see `step.py`), a few steps after they were sent.

    A header is equal on all ranks, and all ranks read it at the same step, so they stop together.
    """

    allowed: int  # bad losses in a row
    note: Callable[[int, list[float]], None]  # gets each step's number and header
    unread: deque[tuple[int, Callable[[], np.ndarray]]] = field(default_factory=deque)
    signalled: bool = False
    stopping: bool = False
    bad: int = 0

    def read(self, keep: int = 0) -> None:
        """Reads all headers except the newest `keep`."""
        while len(self.unread) > keep:
            step, value = self.unread.popleft()
            header = value().tolist()
            self.note(step, header)
            self.signalled |= header[SIGNALLED] > 0
            self.stopping |= header[STOPPING] > 0
            self.bad = self.bad + 1 if header[BAD_LOSS] else 0
            if self.bad > self.allowed:
                raise _not_finite(f"The loss is NaN or infinite at step {step - self.allowed:,}.")


def _not_finite(what: str) -> Error:
    return Error(
        f"{what} No checkpoint was written or deleted since. Look at that step's data with "
        "batch_at, or go back with resume_from and a lower learning rate."
    )


@dataclass
class EpochLoop:
    """The state of one call of `fit`."""

    model: keras.Model
    pipelines: Pipelines
    epochs: int
    hooks: keras.callbacks.CallbackList
    train_step: TrainStep
    verbose: bool
    saving: Saving | None
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    unvalidated: dict[str, Any] | None = None  # the logs of an epoch whose steps are all done
    advice: str = ""  # why the last epoch waited for input
    log: StepLog = field(init=False)

    def __post_init__(self) -> None:
        self.train = self.pipelines["train"]
        validation = self.pipelines.get("validation")
        self.validation = validation.epoch(0) if validation else None
        run = self.saving.folder.parent if self.saving else None
        self.skipped = SkippedExamples(self.pipelines, run)

    def all_epochs(self, stored: checkpoints.Checkpoint | None) -> None:
        model = self.model
        model.stop_training = False
        model.reset_metrics()
        self.hooks.on_train_begin()
        if stored:
            self.resume(stored)
        model.history.by_epoch = self.history  # Keras's columns don't say which epochs lack a key
        scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        headers = _StepHeaders(_SKIPS - 1 if scaled else 0, self.note_header)
        job.group().each(self.open_log)
        data = self.train.dataset(max(self.epochs, len(self.history) + 1), self.step)
        with closing(step.real_batches(model, iter(data), data)) as batches, closing(self.log):
            while len(self.history) < self.epochs and (self.unvalidated or not model.stop_training):
                self.one_epoch(batches, headers)
        model.optimizer.finalize_variable_values(model.trainable_weights)
        self.hooks.on_train_end(self.history[-1] if self.history else {})

    def open_log(self) -> None:
        path = None
        if self.saving and job.init().rank == 0:
            path = self.saving.folder.with_name(step_log.FILE)
        self.log = StepLog(path, self.step)

    def note_header(self, step: int, header: list[float]) -> None:
        self.log.add(self.train_step.figures(step, header))

    def resume(self, stored: checkpoints.Checkpoint) -> None:
        model = self.model
        self.step = stored.step
        self.history = stored.state["history"]
        self.unvalidated = stored.state.get("unvalidated")
        self.skipped.restore(stored.state.get("skipped"))
        resuming.restore_callbacks(self.hooks.callbacks, stored)
        resuming.restore_metrics(model, stored)
        resuming.restore_rank(model, stored)
        for epoch, logs in enumerate(self.history):
            model.history.on_epoch_end(epoch, logs)
        model.stop_training = stored.state["stopped"] and self.epochs <= stored.state["epochs"]
        if len(self.history) >= self.epochs or (model.stop_training and not self.unvalidated):
            say(f"This run is finished, after {len(self.history)} epochs. More would continue it.")
        else:
            say(f"Resuming at step {self.step:,}, in epoch {len(self.history) + 1}.")

    def one_epoch(self, batches: Batches, headers: _StepHeaders) -> None:
        model = self.model
        epoch = len(self.history)
        self.begin_epoch(epoch)
        if self.unvalidated is None:
            speed = self.steps(batches, headers, epoch)
            replicas.average(model)
            self.check_weights()
            replicas.pool_metrics(model)
            figures = replicas.as_floats(model.get_metrics_result())
            self.unvalidated = {"figures": figures, "speed": speed}
            self.step = (epoch + 1) * self.train.steps_per_epoch
        self.skipped.gather("train", self.step)
        logs = self.unvalidated["figures"] | self.validate()
        self.skipped.gather("validation", self.step)
        logs |= self.skipped.take_counts()
        speed = self.unvalidated["speed"]
        self.history.append(self.end_epoch(epoch, logs | speed))
        logs |= {k: v for k, v in self.history[-1].items() if k[:4] == "val_" and k not in logs}
        self.unvalidated = None
        if self.verbose:
            figures = ", ".join(f"{k} {v:.4f}" for k, v in logs.items() if isinstance(v, float))
            figures += "".join(
                f", {k} {logs[k]:,}" for k in ("skipped", "val_skipped") if logs.get(k)
            )
            say(
                f"Epoch {epoch + 1}/{self.epochs}: {figures}; "
                f"{speed['examples_per_second']:,.1f} {self.train.source.unit}/s, "
                f"{speed['input_wait']:.0%} of the time waiting for input{self.advice}"
                f"{self.log.take_report()}"
            )
        model.reset_metrics()
        flags = [int(stop_signals.stop_requested.is_set()), int(model.stop_training)]
        signalled, stopping = job.total(flags, "flags").numpy()
        model.stop_training = bool(stopping)
        is_last = model.stop_training or epoch + 1 == self.epochs
        self.save(and_exit=bool(signalled) and not is_last)

    def begin_epoch(self, epoch: int) -> None:
        """Calls the hook. A resumed epoch keeps its rate, so that no schedule acts twice."""
        optimizer = replicas.inner_optimizer(self.model.optimizer)
        begun = self.step > epoch * self.train.steps_per_epoch
        rates = [v for v in optimizer.variables if v.name == "learning_rate" and begun]
        before = replicas.values(rates)
        self.hooks.on_epoch_begin(epoch)
        replicas.assign(rates, before)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Calls the hook. Returns the logs, with what the callbacks have added."""
        columns = self.model.history.history
        lengths = {name: len(column) for name, column in columns.items()}
        self.hooks.on_epoch_end(epoch, logs)
        grown = (name for name, column in columns.items() if len(column) > lengths.get(name, 0))
        return replicas.as_floats({name: columns[name][-1] for name in grown})

    def steps(self, batches: Batches, headers: _StepHeaders, epoch: int) -> dict[str, float]:
        """Runs the rest of the epoch. Returns its speed, and the longest wait of any rank."""
        model = self.model
        hooks = self.hooks
        alone = job.init().size == 1
        per_epoch = self.train.steps_per_epoch
        every = self.saving and self.saving.every
        first = self.step - epoch * per_epoch
        calls_begin, calls_end = (
            listens(hooks, f"on_train_batch_{when}") for when in ("begin", "end")
        )
        started = time.perf_counter()
        waited = 0.0
        examples = 0
        earlier = input_report.usage_so_far(self.train.source)
        with progress(f"Epoch {epoch + 1}", per_epoch, "steps", first, self.verbose) as advance:
            for number in range(first, per_epoch):
                before = time.perf_counter()
                batch, real = next(batches)
                waited += time.perf_counter() - before
                if calls_begin:
                    hooks.on_train_batch_begin(number)
                signalled = self.saving is not None and stop_signals.stop_requested.is_set()
                logs, header = self.train_step(
                    batch, real > 0, signalled, bool(model.stop_training)
                )
                headers.unread.append((self.step, step.fetch_later(header)))
                self.step = self.step + 1
                examples = examples + real
                if calls_end:
                    hooks.on_train_batch_end(number, logs)
                advance(1)
                due = bool(every and self.step % every == 0)
                headers.read(keep=0 if due else LAG)
                if headers.stopping or (alone and model.stop_training) or number + 1 == per_epoch:
                    break
                if headers.signalled or due:
                    headers.read()
                    self.save(and_exit=headers.signalled)
        headers.read()
        seconds = time.perf_counter() - started
        cause = input_report.cause_of_wait(self.train, earlier, waited, seconds)
        times, waits, counts, causes = zip(
            *job.group().gather((seconds, waited / seconds, examples, cause), "times"), strict=True
        )
        worst = waits.index(max(waits))
        where = "" if alone else f" of rank {worst}"
        self.advice = causes[worst] and f"\n  The input{where} is limited by {causes[worst]}"
        if slots_of(self.train.plan):  # a packed row holds several examples
            counts = (self.train.examples_in(epoch, range(first, self.step - epoch * per_epoch)),)
        return {
            "examples_per_second": sum(counts) / times[0],
            "input_wait": max(waits),
            "ranks": len(times),
        }

    def validate(self) -> dict[str, Any]:
        def signalled() -> bool:
            return bool(
                self.saving and job.total(int(stop_signals.stop_requested.is_set()), "signals")
            )

        if self.validation is None:
            return {}
        with keras_patches.using(self.model, origin_of(self.validation), training=False):
            results = evaluation.evaluate(
                self.model, self.validation, self.hooks, interrupted=signalled
            )
        if results is None:
            self.model.reset_metrics()
            self.save(and_exit=True)
        return {f"val_{name}": value for name, value in (results or {}).items()}

    def check_weights(self) -> None:
        """Raises if a weight isn't finite: a gradient can overflow while the loss doesn't."""
        variables = self.model.trainable_weights + replicas.statistics(self.model)
        bad = not all(np.isfinite(array).all() for array in replicas.values(variables))
        if job.total(int(bad), "faults"):
            raise _not_finite(f"The weights are NaN or infinite after step {self.step - 1:,}.")

    def save(self, and_exit: bool) -> None:
        saving = self.saving
        if saving is None:
            return
        self.check_weights()
        self.skipped.gather("train", self.step)
        counters, arrays = resuming.capture(self.model, self.hooks.callbacks)
        state = {
            "callbacks": counters,
            "settings": saving.start.settings,
            "history": self.history,
            "unvalidated": self.unvalidated,
            "epochs": self.epochs,
            "skipped": self.skipped.state(),
            "turn": saving.start.turn,
            "stopped": bool(
                self.model.stop_training and self.step % self.train.steps_per_epoch == 0
            ),
        }
        checkpoint = checkpoints.Checkpoint(self.step, saving.start.identity, state, arrays)

        def write() -> None:
            self.log.flush()  # first, so that the log has every step before a checkpoint
            checkpoints.save(saving.folder, checkpoint, saving.keep)

        job.group().from_first(write)
        if and_exit:
            say(f"Asked to stop: saved step {self.step:,}. The same command resumes from there.")
            stop_signals.stop_requested.clear()
            raise SystemExit(stop_signals.STOPPED)
