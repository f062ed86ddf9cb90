"""Trains the same models in several ways, and stores what each rank ends with.

Usage: parity.py BACKEND FOLDER
"""

import dataclasses
import pickle
import sys
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfpipe
from tests.training.common import SPEC
from tests.training.variants import VARIANTS, Probe, build
from tfpipe.distributed import job

world, folder = tfpipe.init(sys.argv[1]), Path(sys.argv[2])


def load(name="train", **options):
    data = tfpipe.from_records(folder / name, SPEC, **{"global_batch_size": 8, **options})
    return data.supervised("x", "y")


train, val = load(), load("val")
results = {"backend": job.backend_name()}


def new(*middle, distributed=True, **options):
    # Only a broadcast makes the ranks alike.
    model = build(*middle, **{"seed": world.rank, **options})
    if distributed:
        tfpipe.distribute(model.optimizer)
    return model


def keep(name, model):
    history = model.history.history if hasattr(model, "history") else None
    results[name] = {"weights": model.get_weights(), "history": history, "xla": set(Probe.in_xla)}
    Probe.in_xla.clear()


def stock(name, model, data=None, **options):
    options = {"validation_data": val.epoch(0), "verbose": 0, **options}
    data = train.dataset() if data is None else data
    model.fit(data, steps_per_epoch=train.steps_per_epoch, epochs=3, **options)
    keep(name, model)


def own(name, model, **options):
    tfpipe.fit(model, train, epochs=3, verbose=False, **{"validation": val, **options})
    keep(name, model)


@contextmanager
def failing(name, kind=tfpipe.UsageError):
    try:
        yield
    except kind as error:
        results[name] = str(error)


model = new(built=False)
log = keras.callbacks.CSVLogger(folder / f"log-{world.rank}")
stock("stock", model, verbose=2, callbacks=[log])
results["evaluate"] = model.evaluate(val.epoch(0), verbose=0, return_dict=True)
results["predict"] = tfpipe.predict(model, val)
own("own", new())
stock("whole validation", new(), validation_data=load("val", world=tfpipe.World()).epoch(0))

stock("stock, XLA", new(jit_compile=True))
own("own, XLA", new(jit_compile=True))
own("micro-batches, XLA", new(jit_compile=True), micro_batches=3, validation=None)
model = new(jit_compile=True, metric=False)
tfpipe.broadcast(model)
for batch in train.dataset(3):
    model.train_on_batch(*batch)
keep("train_on_batch, XLA", model)
for name, options in VARIANTS.items():
    own(name, new(metric=False, **options), validation=None)

model = new()
tfpipe.broadcast(model)


@tf.function
def custom_step(x, y):
    with tf.GradientTape() as tape:
        loss = keras.losses.BinaryCrossentropy()(y, model(x))
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


for x, y, _ in train.epoch(0).take(5):
    custom_step(x, y)
keep("custom loop", model)

model = new(distributed=False, metric=False)
tfpipe.broadcast(model)
stock("no all-reduce", model, validation_data=None)

model = new(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), metric=False)
stock("batch norm", model, validation_data=None)
results["dropout"] = np.array(model.layers[2](np.ones((1, 64)), training=True))


def spoiled(value):
    def spoil(step, batch):
        x, y, weight = batch
        return x * tf.where((step == 1) & (world.rank == 1), value, 1.0), y, weight

    return train.dataset().enumerate().map(spoil)


def overflowing(name, steps=None):
    keras.config.set_dtype_policy("mixed_float16")
    accumulating = {"gradient_accumulation_steps": steps}
    model = new(optimizer=accumulating, jit_compile=bool(steps), metric=False)
    stock(name, model, spoiled(np.inf), validation_data=None)
    results[name]["steps"] = int(model.optimizer.inner_optimizer._iterations.numpy())
    keras.config.set_dtype_policy("float32")


overflowing("mixed")
overflowing("mixed, accumulated", 2)

with failing("no broadcast", tf.errors.OpError):
    new().train_on_batch(*next(iter(train.epoch(0))))

x = np.zeros((16, 4), np.float32)
x[13] = np.nan  # in rank 1's half of the second batch
with failing("nan", tfpipe.Error):
    data = tfpipe.from_source({"x": x, "y": x[:, :1] * 0}, global_batch_size=8, shuffle=False)
    tfpipe.fit(new(jit_compile=True, metric=False), data.supervised("x", "y"), epochs=5)

with failing("seeds"):
    tfpipe.fit(new(), load(seed=world.rank))
with failing("files"):
    new().fit(load(["train", "val"][world.rank]).epoch(0))
with failing("interleaved"):
    files = [folder / "train", folder / "val"][: 1 + world.rank]
    records = tfpipe.interleave_records(files, SPEC, global_batch_size=8)
    new().fit(records.map(lambda batch: (batch["x"], batch["y"])), steps_per_epoch=2)
with failing("epochs"):
    tfpipe.fit(new(), train, epochs=1 + world.rank)
with failing("rates"):
    tfpipe.fit(new(optimizer={"learning_rate": 0.1 + world.rank}), train)
with failing("start"):
    new().fit(train.epoch(world.rank))
with failing("validation"):
    tfpipe.fit(new(), train, validation=load("val", shuffle=bool(world.rank)))
with failing("prediction"):
    tfpipe.predict(new(), load(["train", "val"][world.rank]))
x = np.ones((64 + 32 * world.rank, 4), np.float32)
with failing("arrays"):
    new().fit(x, x[:, :1])
with failing("sources"):
    data = tfpipe.from_source({"x": x, "y": x[:, :1]}, global_batch_size=8).supervised("x", "y")
    new().fit(data.epoch(0))
x = np.random.default_rng(0).random((7, 4), np.float32)
model = new(metric=False)
model.fit(x[world.rank :: 2], x[world.rank :: 2, :1], verbose=0)
keep("uneven arrays", model)

results["gathered"] = job.group().gather(b"x" * 5000 * world.rank)


def share(world):
    numbers = (n for n in range(130) if world.size == 1 or (n < 30) == (world.rank == 0))
    yield from ((x[n % 7], x[n % 7, :1]) for n in numbers)


stream = tfpipe.from_iterable(share, global_batch_size=8).supervised("x", "y")
if world.rank == 0:
    next(iter(stream.epoch(0)))
    assert (stream.num_examples, stream.steps_per_epoch) == (130, 25)  # without the other rank
assert len(list(stream.dataset(2, start_step=30))) == 20
weights = [weight.numpy().sum() for _, _, weight in stream.epoch(0)]
model = new(metric=False)
model.fit(stream.epoch(1), verbose=0)
tfpipe.fit(model, stream, validation=stream, epochs=2, verbose=False)
results["stream"] = len(weights), sum(weights), stream.num_examples


def counted(collective, calls, kind):
    def call(*arguments):
        with tf.control_dependencies([calls.assign_add(tf.one_hot(kind, 2, dtype=tf.int32))]):
            return collective(*arguments)

    return call


def count_collectives():
    """Counts them between the first step's beginning and the last one's end."""
    backend, calls, seen = job._backend(), tf.Variable([0, 0]), []
    total, gather = counted(backend.sum, calls, 0), counted(backend.gather, calls, 1)
    job.join(world, dataclasses.replace(backend, sum=total, gather=gather))
    count = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: calls.assign([0, 0]),
        on_train_batch_end=lambda batch, logs: seen.append(calls.numpy().tolist()),
    )
    for name, steps, pieces in (("plain", None, 1), ("pieces", None, 2), ("Keras's", 3, 1)):
        model = new(optimizer={"gradient_accumulation_steps": steps}, metric=False)
        tfpipe.fit(model, train, callbacks=[count], micro_batches=pieces, verbose=False)
        results[f"collectives, {name}"] = seen[-1]


count_collectives()
(folder / f"{results['backend']}-{world.rank}.pickle").write_bytes(pickle.dumps(results))
