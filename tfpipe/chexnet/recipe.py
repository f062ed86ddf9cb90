"""How a network is trained: its optimizer, loss, schedule and precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.arguments import check_choice, check_int
from tfpipe.chexnet import dataset, losses, own_model
from tfpipe.chexnet.model import PRECISIONS
from tfpipe.console import say, warn
from tfpipe.core.pipeline import Pipeline
from tfpipe.errors import UsageError
from tfpipe.storage import identity
from tfpipe.training import batch_parts, keras_private, replicas, resuming
from tfpipe.training.callbacks import CosineDecay, WarmUp
from tfpipe.training.keras_fit import distribute

_REFERENCE_BATCH = 32
_LONGEST_DEFAULT_WARM_UP = 500  # steps
_DEFAULT_EMA = 0.999
_ADAMW_DECAY = 0.01
_SCHEDULERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)

# What every run before version 3 of run.json was trained with. Its checkpoints lack these keys.
EARLIER_SETTINGS = {
    "weight_decay": 0.0,
    "schedule": "plateau",
    "warmup": None,
    "ema": 0.0,
    "label_smoothing": 0.0,
    "sync_batchnorm": False,
    "best": "loss",
    "own_loss": None,
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The fields are `train`'s arguments. `completed` fills in those that are None.

    Attributes:
        compiled: The other arguments with which a user's model was compiled.
    """

    optimizer: Any
    loss: Any
    callbacks: Sequence[keras.callbacks.Callback]
    learning_rate: float | None
    weight_decay: float | None
    schedule: str | None
    warmup: float | None
    ema: float
    label_smoothing: float
    class_weights: bool
    precision: str
    sync_batchnorm: bool
    best: str
    patience: int | None
    compiled: dict[str, Any] = field(default_factory=dict)

    def check(self) -> None:
        if not isinstance(self.optimizer, keras.Optimizer):
            check_choice("optimizer", self.optimizer or "adam", ("adam", "adamw", "sgd"))
        check_choice("schedule", self.schedule or "plateau", ("plateau", "cosine"))
        check_choice("precision", self.precision, list(PRECISIONS))
        check_choice("best", self.best, ("loss", "auroc"))
        if self.patience is not None:
            check_int("patience", self.patience)
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise UsageError(f"The learning rate must be above 0, not {self.learning_rate}.")
        _check_number("--weight-decay", self.weight_decay, math.inf)
        _check_number("--warmup", self.warmup, math.inf)
        _check_number("--ema", _DEFAULT_EMA if self.ema is True else self.ema, 1)
        _check_number("--label-smoothing", self.label_smoothing, 1)
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise UsageError(f"callbacks must be Keras callbacks, not {callback!r:.100}.")
            if isinstance(callback, keras.callbacks.SwapEMAWeights):
                raise UsageError("Leave out SwapEMAWeights: train swaps the average in itself.")

    def with_own_optimizer_copied(self) -> "Recipe":
        """Training ties an optimizer to one model and changes its rate. The caller's stays new."""
        if not isinstance(self.optimizer, keras.Optimizer):
            return self
        copy = type(self.optimizer).from_config(self.optimizer.get_config())
        keras_private.copy_decay_exclusions(*map(replicas.inner_optimizer, (self.optimizer, copy)))
        return replace(self, optimizer=copy)

    def with_compiled(self, model: keras.Model) -> "Recipe":
        """Takes what a user's model was compiled with, unless `train` was given another."""
        own_model.check_trainable(model)
        arguments = keras_private.compile_arguments(model)
        if not arguments:
            return self
        optimizer = keras.optimizers.get(arguments["optimizer"])
        (loss,) = tf.nest.flatten(arguments["loss"])
        taken = {}
        for name, theirs in (("optimizer", optimizer), ("loss", loss)):
            if getattr(self, name) is None:
                taken[name] = theirs
            elif theirs is not None:
                say(f"The {name} that you gave replaces the one that the model was compiled with.")
        return replace(self, compiled=arguments, **taken)

    def completed(self, pretrained: bool) -> "Recipe":
        """Raises `UsageError` for options that would have no effect."""
        if self.loss is not None and (self.class_weights or self.label_smoothing):
            raise UsageError(
                "--class-weights and --label-smoothing change the built-in loss, and this run has "
                "a loss of your own. Leave out one or the other."
            )
        ema = _DEFAULT_EMA if self.ema is True else float(self.ema)
        recipe = replace(self, schedule=self._completed_schedule(), ema=ema)
        if isinstance(self.optimizer, keras.Optimizer):
            if self.weight_decay is not None:
                raise UsageError("Give your own optimizer its weight_decay, not --weight-decay.")
            inner = replicas.inner_optimizer(self.optimizer)
            return replace(recipe, ema=ema or inner.use_ema * float(inner.ema_momentum))

        name = self.optimizer or "adam"
        if name == "sgd":
            rate = 1e-3 if pretrained else 1e-2
        else:
            rate = 1e-4 if pretrained else 1e-3
        decay = self.weight_decay
        if decay is None:
            decay = _ADAMW_DECAY if name == "adamw" else 0
        rate = self.learning_rate or rate
        return replace(recipe, optimizer=name, learning_rate=rate, weight_decay=float(decay))

    def _completed_schedule(self) -> str:
        has_fixed_schedule = isinstance(self.optimizer, keras.Optimizer) and not any(
            variable.name == "learning_rate"
            for variable in replicas.inner_optimizer(self.optimizer).variables
        )
        if not (has_fixed_schedule or any(isinstance(c, _SCHEDULERS) for c in self.callbacks)):
            return self.schedule or "plateau"
        if self.schedule or self.warmup or (has_fixed_schedule and self.learning_rate):
            raise UsageError(
                "Your own optimizer or callback sets the learning rate. Leave out --schedule and "
                f"--warmup{', and --learning-rate' * has_fixed_schedule}."
            )
        return "own"

    def compile(
        self, network: keras.Model, train: Pipeline, validation: Pipeline, xla: bool | None
    ) -> None:
        if self.sync_batchnorm:
            _synchronize(network)
        is_users = self.loss is not None or bool(self.compiled)
        has_ignored = is_users and any(
            np.isnan(_labels(data)).any() for data in (train, validation)
        )
        options = {"jit_compile": self.compiled.get("jit_compile", "auto") if xla is None else xla}
        options["run_eagerly"] = self.compiled.get("run_eagerly", False)
        (options["loss_weights"],) = tf.nest.flatten(self.compiled.get("loss_weights"))
        for name in ("metrics", "weighted_metrics"):
            metrics = tf.nest.flatten(self.compiled.get(name) or [])
            if metrics and has_ignored:
                warn(f"The model's {name} are left out, since they would count ignored labels.")
            elif metrics:
                options[name] = metrics
        optimizer = distribute(self._optimizer(network, train.global_batch_size))
        network.compile(optimizer, self._loss(train, has_ignored), **options)

    def _optimizer(self, network: keras.Model, batch: int) -> keras.Optimizer:
        rate = self.learning_rate and self.learning_rate * math.sqrt(batch / _REFERENCE_BATCH)
        if isinstance(self.optimizer, keras.Optimizer):
            if rate:
                self.optimizer.learning_rate = rate
            return self.optimizer
        if self.optimizer == "adamw":
            optimizer = keras.optimizers.AdamW(rate, weight_decay=self.weight_decay)
        elif self.optimizer == "sgd":
            optimizer = keras.optimizers.SGD(rate, 0.9, weight_decay=self.weight_decay or None)
        else:
            optimizer = keras.optimizers.Adam(rate, weight_decay=self.weight_decay or None)
        biases_and_scales = [v for v in network.trainable_weights if len(v.shape) < 2]
        optimizer.exclude_from_weight_decay(biases_and_scales)
        return optimizer

    def _loss(self, train: Pipeline, has_ignored: bool) -> Any:
        if self.loss is not None:
            return losses.own_loss(self.loss, _labels(train).shape[1], has_ignored)
        if self.class_weights:
            labels = _labels(train)
            positives = (labels == 1).sum(0)
            return losses.balanced_loss(positives, (labels >= 0).sum(0), self.label_smoothing)
        if self.label_smoothing:
            return losses.smoothed_loss(self.label_smoothing)
        return losses.masked_loss

    def schedulers(
        self, network: keras.Model, steps_per_epoch: int, epochs: int
    ) -> list[keras.callbacks.Callback]:
        """The callbacks that set the rate of the compiled `network`."""
        if self.schedule == "own":
            return []
        rate = float(network.optimizer.learning_rate.numpy())
        if self.warmup is None:
            warm_steps = min(steps_per_epoch, _LONGEST_DEFAULT_WARM_UP)
        else:
            warm_steps = math.ceil(self.warmup * steps_per_epoch)
        if warm_steps > epochs * steps_per_epoch:
            say(f"This run ends during its {self.warmup:g} epochs of warm-up.")
        if self.schedule == "cosine":
            return [WarmUp(rate, warm_steps), CosineDecay(rate, warm_steps)]
        plateau = keras.callbacks.ReduceLROnPlateau(
            f"val_{self.best}",
            mode="min" if self.best == "loss" else "max",
            factor=0.1,
            patience=2,
            min_lr=rate / 1000,
        )
        return [WarmUp(rate, warm_steps), plateau]

    def settings(self) -> dict[str, Any]:
        """What a resume must not change. Checkpoints hold them under these names."""
        mixed = {"float32": False, "float16": True}.get(self.precision, self.precision)
        return {
            "learning_rate": self.learning_rate,
            "class_weights": self.class_weights,
            "mixed_precision": mixed,
            "weight_decay": self.weight_decay,
            "schedule": self.schedule,
            "warmup": self.warmup,
            "ema": self.ema,
            "label_smoothing": self.label_smoothing,
            "sync_batchnorm": self.sync_batchnorm,
            "best": self.best,
            "own_loss": None if self.loss is None else batch_parts.loss_name(self.loss),
        }

    def options(self, network: keras.Model) -> dict[str, Any]:
        """For a reader. Call it once the network is compiled, and before it trains."""
        options = {name: value for name, value in vars(self).items() if name != "compiled"}
        if isinstance(self.optimizer, keras.Optimizer):
            inner = replicas.inner_optimizer(self.optimizer)
            config = resuming.as_json(inner.get_config())
            chosen = {name: value for name, value in config.items() if value not in (None, False)}
            options["optimizer"] = {identity.stable_name(inner): chosen}
        options["loss"] = resuming.loss_settings(self.loss or "binary_crossentropy")
        options["callbacks"] = list(map(identity.stable_name, self.callbacks))
        if self.schedule != "own":
            options["peak_learning_rate"] = float(f"{network.optimizer.learning_rate.numpy():.6g}")
        return options


def chosen_precision(precision: str | None, mixed_precision: bool) -> str:
    if mixed_precision and precision not in (None, "float16"):
        raise UsageError(f"mixed_precision means float16, and precision is {precision!r}.")
    return precision or ("float16" if mixed_precision else "float32")


def _labels(images: Pipeline) -> np.ndarray:
    """Ask only if needed: for data of format version 1, it reads every record."""
    return images.columns[dataset.LABEL]


def _check_number(option: str, value: Any, limit: float) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < limit):
        below = "" if limit == math.inf else f" and below {limit}"
        raise UsageError(f"{option} takes a number of at least 0{below}, not {value!r}.")


def _synchronize(network: keras.Model) -> None:
    layers = keras_private.all_layers(network)
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in norms:
        layer.synchronized = True
    if not norms:
        warn("--sync-batchnorm changes nothing, since this model has no BatchNorm.")
