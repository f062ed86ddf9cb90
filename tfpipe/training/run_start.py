"""Where a call of `fit` starts in its folder: anew, at the newest checkpoint or an earlier one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from tfpipe.console import say
from tfpipe.distributed import job
from tfpipe.storage.identity import digest
from tfpipe.training import checkpoints, earlier_runs, left_out, resuming, step_log
from tfpipe.training.checkpoints import Checkpoint
from tfpipe.training.left_out import Pipelines


@dataclass(frozen=True)
class RunStart:
    """The state that a run goes on from.

    Attributes:
        pipelines: As the stored run had them, and without all that it has left out.
        identity, settings: What a resume must not change, and what it may.
        turn: A digest of the last call that went back to an earlier step.
        set_aside: Where this call has moved the later checkpoints.
    """

    stored: Checkpoint | None
    pipelines: Pipelines
    identity: dict[str, Any]
    settings: dict[str, Any]
    turn: str | None
    set_aside: str | None


def start_in(
    folder: Path,
    model: keras.Model,
    pipelines: Pipelines,
    callbacks: Sequence[Any],
    settings: Mapping[str, object],
    resume_from: int | None,
) -> RunStart:
    """Checks that `folder` holds this run's checkpoints or none, and restores the model."""
    group = job.group()
    stored = group.from_first(lambda: checkpoints.newest(folder))
    train = pipelines["train"]
    if stored:  # a stored run goes on as it began
        stored = earlier_runs.upgraded(stored, callbacks)
        train = earlier_runs.pipeline_as_stored(train, stored)
    identity = resuming.run_identity(model, train, pipelines.get("validation")) | dict(settings)
    tunable = resuming.tunable_settings(model, train, callbacks)
    since: left_out.Since = {}
    if stored:
        resuming.check_same_run(folder, stored.identity, identity)
        since = group.from_first(lambda: left_out.read_since(folder.parent))
    pipelines = left_out.with_earlier_ones({**pipelines, "train": train}, since)

    turn = stored.state.get("turn") if stored else None
    aside = None
    if resume_from is not None:
        # A job that is requeued repeats its command, which must not lose its progress.
        without = [data._facts().get("without") for data in pipelines.values()]
        asked = digest([resume_from, tunable, without])
        if asked == turn:
            say(f"This run has already gone back to step {resume_from:,} with these settings.")
        else:
            stored, aside = _go_back(folder, resume_from, callbacks)
        turn = asked
    if stored:
        tunable = resuming.restore_retuned(model, stored, tunable, callbacks)
    step = stored.step if stored else 0
    group.from_first(lambda: left_out.record_without(folder.parent, pipelines, since, step))
    return RunStart(stored, pipelines, identity, tunable, turn, aside)


def _go_back(
    folder: Path, step: int, callbacks: Sequence[Any]
) -> tuple[Checkpoint | None, str | None]:
    """The checkpoint of that step, and the folder that the later ones were moved to."""
    group = job.group()
    stored = None
    if step:
        stored = group.from_first(lambda: checkpoints.at_step(folder, step))
        stored = earlier_runs.upgraded(stored, callbacks)
    logs = [folder.with_name(name) for name in (step_log.FILE, left_out.SKIPPED)]
    aside = group.from_first(lambda: checkpoints.set_aside(folder, step, logs))
    if aside:
        say(f"Going back to step {step:,}. The later checkpoints are now in {aside}.")
    return stored, aside
