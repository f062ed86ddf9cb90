"""What `train` does after each epoch: it measures the AUROC, keeps the best model, and logs."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.chexnet import metrics, run_folder
from tfpipe.console import say
from tfpipe.distributed import job
from tfpipe.errors import Error
from tfpipe.storage import files, folders, writing
from tfpipe.training import keras_private
from tfpipe.training.averaging import WeightAverage


class EpochFigures(keras.callbacks.Callback):
    """Adds `val_auroc` and `learning_rate` to an epoch's logs.

    Keras's AUC is binned, and can't ignore a label. So the test step hands out its scores.
    """

    stable_name = "epoch_figures"
    only_reports = True

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.classes = network.output.shape[1]
        self.batches: list[np.ndarray] = []
        network.test_step = self._test_step

    def _test_step(self, batch: Any) -> dict[str, Any]:
        images, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        scores = self.model(images, training=False)
        loss = self.model.compute_loss(images, labels, scores, weights, training=False)
        keras_private.loss_tracker(self.model).update_state(loss, tf.shape(labels)[0])
        logs = self.model.compute_metrics(images, labels, scores, weights)
        return logs | {"labels_and_scores": tf.stack([labels, scores])}

    def on_test_begin(self, logs: Any = None) -> None:
        self.batches = [np.empty((2, 0, self.classes), np.float32)]

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if logs:  # a batch of filler alone has none
            self.batches.append(np.asarray(logs["labels_and_scores"]))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["val_loss"]):
            raise Error(
                f"The loss is {logs['val_loss']}. Start again with a lower --learning-rate."
            )
        of_ranks = job.group().gather(np.concatenate(self.batches, axis=1), "validation scores")
        area = metrics.mean_auroc(*np.concatenate(of_ranks, axis=1))
        if area is not None:
            logs["val_auroc"] = area
        logs["learning_rate"] = float(np.asarray(self.model.optimizer.learning_rate))


class BestModelSaver(keras.callbacks.Callback):
    """Saves the model whenever its validation figure is the best so far, and writes `run.json`.

    After `patience` epochs without a better one, it stops the training.
    """

    stable_name = "keep_best"

    def __init__(
        self,
        out: Path,
        about: dict[str, Any],
        figure: str,
        patience: int | None,
        average: WeightAverage | None,
    ) -> None:
        super().__init__()
        self.out = out
        self.about = about
        self.figure = figure
        self.patience = patience
        self.average = average
        # Checkpoints hold these two.
        self.best = math.inf  # a loss, or minus an AUROC
        self.wait = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if self.params["set_aside"]:
            job.group().from_first(self._set_results_aside)
            self.about["chosen_epoch"] = None
        # Written only now, after `fit` has checked that the folder holds no different run.
        job.group().from_first(self._write_about)

    def _write_about(self) -> None:
        writing.write_json(self.out / run_folder.ABOUT, self.about)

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

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figure = logs["val_loss"] if self.figure == "loss" else -logs["val_auroc"]
        self.wait += 1
        if figure < self.best or not self._has_model():
            self.best = figure
            self.wait = 0
            self._save(epoch + 1)
        if self.patience and self.wait >= self.patience:
            say(f"Stopping, since val_{self.figure} hasn't improved for {self.wait} epoch(s).")
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        epochs = self.model.history.by_epoch
        if not self._has_model():
            self._save(len(epochs))
        elif self.about["chosen_epoch"] is None:  # an earlier release chose it, by the loss
            self.about["chosen_epoch"] = 1 + int(np.argmin([logs["val_loss"] for logs in epochs]))
            job.group().from_first(self._write_about)

    def _save(self, epoch: int) -> None:
        self.about["chosen_epoch"] = epoch
        with self.average.in_model() if self.average else nullcontext():
            job.group().from_first(lambda: run_folder.save_model(self.out, self.model))
        job.group().from_first(self._write_about)


class CurveWriter(keras.callbacks.Callback):
    """Keeps `history.json` up to date and, if asked, TensorBoard's log. It must come last."""

    stable_name = "curves"
    only_reports = True

    def __init__(self, out: Path, tensorboard: bool) -> None:
        super().__init__()
        self.out = out
        self.tensorboard = tensorboard
        self.events: Any = None
        self.logged = 0  # epochs

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        job.group().from_first(lambda: self._write([*self.model.history.by_epoch, logs]))

    def on_train_end(self, logs: Any = None) -> None:
        job.group().from_first(lambda: self._write(self.model.history.by_epoch))
        if self.events:
            self.events.close()

    def _write(self, epochs: list[dict[str, Any]]) -> None:
        run_folder.record_history(self.out, epochs)
        if not self.tensorboard:
            return
        self.events = self.events or self._new_event_file()
        summary = tf.compat.v1.Summary  # `tf.summary.scalar` needs TensorBoard to be installed
        with self.events.as_default():
            for number, logs in enumerate(epochs[self.logged :], self.logged + 1):
                numbers = {name: value for name, value in logs.items() if np.ndim(value) == 0}
                values = [summary.Value(tag=k, simple_value=v) for k, v in numbers.items()]
                record = summary(value=values).SerializeToString()
                tf.summary.experimental.write_raw_pb(record, step=number)
        self.events.flush()
        self.logged = len(epochs)

    def _new_event_file(self) -> Any:
        """It replaces the earlier ones, so that an epoch which was repeated is there once."""
        folder = self.out / run_folder.TENSORBOARD
        for path in folders.named_like(folder, "events.out.tfevents.*.tfpipe"):
            files.remove(str(path))
        return tf.summary.create_file_writer(str(folder), filename_suffix=".tfpipe")
