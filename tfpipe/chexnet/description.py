"""What a run says of itself: the parts of `run.json`, and the first lines of its log."""

import platform
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tfpipe.chexnet import run_folder
from tfpipe.chexnet.dataset import ConvertedSets
from tfpipe.console import command_line, say, warn
from tfpipe.core.pipeline import Pipeline
from tfpipe.distributed import devices, job
from tfpipe.storage import identity
from tfpipe.training import replicas


def data_facts(
    converted: ConvertedSets,
    model: object,
    global_batch_size: int,
    fold: list[int] | None,
    earlier: dict[str, Any] | None,
) -> dict[str, Any]:
    """What `evaluate`, `predict` and a resume read."""
    newest = max(about["preparation"] for about in converted.manifests)
    return {
        "version": run_folder.ABOUT_VERSION,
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


def provenance(
    about: dict[str, Any], earlier: dict[str, Any] | None, resumed: dict[str, Any] | None
) -> dict[str, Any]:
    """How the run came about. `resumed` is `earlier`, unless the run goes back to its start."""
    facts: dict[str, Any] = {
        "first_version": run_folder.first_version(earlier),
        "chosen_epoch": (earlier or {}).get("chosen_epoch"),
        "versions": {
            "tfpipe": tfpipe.__version__,
            "tensorflow": tf.__version__,
            "keras": keras.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "command": command_line(),
        "earlier_commands": [],
    }
    if not resumed:
        return facts
    commands = [*resumed.get("earlier_commands", ()), resumed.get("command")]
    facts["earlier_commands"] = [text for text in commands if text not in (None, facts["command"])]
    facts["weights"] = resumed.get("weights")
    if facts["weights"] not in (None, about["weights"]):
        say(f"This run began from the weights {facts['weights']}, and doesn't read others now.")
    if about["options"]["schedule"] == "cosine" and resumed.get("epochs") != about["epochs"]:
        warn(f"The cosine now ends after {about['epochs']} epochs, so the rate jumps.")
    return facts


def announce(about: dict[str, Any], network: keras.Model, images: Pipeline) -> None:
    say(
        f"Training {about['own_model'] or about['model']} at {about['resolution']} px on "
        f"{images.num_examples:,} images: {images.world.size} rank(s), back end "
        f"{job.backend_name()}, global batch {images.global_batch_size}, on the "
        f"{devices.current()[1:4]}, XLA {'on' if network.jit_compile else 'off'}."
    )
    options = about["options"]
    optimizer = identity.stable_name(replicas.inner_optimizer(network.optimizer))
    loss = options["loss"] if isinstance(options["loss"], str) else next(iter(options["loss"]))
    rate = "with your schedule"
    if "peak_learning_rate" in options:
        rate = f"up to the rate {options['peak_learning_rate']:.3g}, then {options['schedule']}"
    say(f"{optimizer} {rate}; the loss is {loss}, in {options['precision']}.")
