"""X-rays from TFRecords: tfpipe beside the pipelines that users write by hand."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

import tfpipe
from tfpipe import chexnet
from tfpipe.bench import measure, peers, xrays
from tfpipe.bench.report import Report, Result
from tfpipe.bench.xrays import AUTO, BATCH, LABEL, SHARDS, SIZE, SPEC
from tfpipe.records.framing import frame
from tfpipe.timing import rate

_OURS = "`chexnet.load`"
_NUMPY = "`chexnet.load`, `batches()`"
_DALI = "NVIDIA DALI"


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is a folder of PNG images."""
    count, seconds, rounds = (128, 0.05, 1) if quick else (4400, 3.0, 5)
    converted, links = xrays.converted(work, data, count, quick)
    originals = set(links.values())
    raw = sorted(map(str, converted.glob("train-*")))
    png = [_png_shard(shard, links, work / f"png-{i}") for i, shard in enumerate(raw)]
    ours = chexnet.load(converted, global_batch_size=BATCH)
    report = Report(
        "records",
        f"{ours.num_examples:,} training images ({len(originals)} {'real' if data else 'synthetic'}"
        f" ones, repeated) at {SIZE} px, batch {BATCH}, {rounds} rounds of {seconds:g} s",
    )
    grown = Result.of(_memory(ours) for _ in range(rounds))

    def interleaved(world: tfpipe.World) -> tf.data.Dataset:
        size = BATCH * world.size
        return tfpipe.interleave_records(png, _decode, global_batch_size=size, world=world)

    def timing(build: Callable[[], Any]) -> Callable[[], float]:
        return lambda: rate(build(), BATCH, seconds)

    tuned_way, settings = xrays.hand_tuned(raw, seconds / 3, (2, SHARDS), quick)
    in_runs = chexnet.load(converted, global_batch_size=BATCH, run_length=16)
    usual = {
        "Decode, then shard (one rank of 4)": timing(partial(_decode_then_shard, png)),
        "`interleave_records` (one rank of 4)": timing(partial(interleaved, tfpipe.World(0, 4))),
        "`interleave_records` (one process)": timing(partial(interleaved, tfpipe.World())),
    }
    tuned = f"Hand-tuned tf.data ({settings})"
    ways = {
        _OURS: timing(ours.dataset),
        f"{_OURS}, `run_length=16`": timing(in_runs.dataset),
        _NUMPY: timing(partial(ours.batches, None)),
        tuned: timing(tuned_way),
    }
    tried = 1 if quick else None  # of a peer's settings
    with measure.fresh_process() as call:
        if xrays.has_dali():
            indexes = xrays.dali_indexes(raw, work)

            def dali(*arguments: Any) -> float:
                return call(peers.dali_records, raw, indexes, SIZE, BATCH, *arguments)[0]

            best = measure.fastest(partial(dali, seconds / 3), xrays.DALI_SETTINGS[:tried])
            ways[_DALI] = partial(dali, seconds, *best)
        if importlib.util.find_spec("grain"):
            grain = partial(call, peers.grain_records, _array_record(ours, work), SIZE, BATCH)
            (threads,) = measure.fastest(partial(grain, seconds / 3), [(2,), (0,), (16,)][:tried])
            ways[f"Grain, on ArrayRecord ({threads} threads)"] = partial(grain, seconds, threads)
        rates = measure.medians(ways | usual, rounds)
    report.add("Converted shards", "Images/s", {way: rates[way] for way in ways})
    report.add("Records of PNGs", "Images/s", {way: rates[way] for way in usual})

    if _DALI in rates:
        report.at_least(1, f"{_OURS} ÷ DALI", rates[_OURS] / rates[_DALI])
        report.at_least(1, "`batches()` ÷ DALI", rates[_NUMPY] / rates[_DALI])
    report.at_least(2, f"{_OURS} ÷ hand-tuned tf.data", rates[_OURS] / rates[tuned])
    naive, quarter, whole = (rates[way] for way in usual)
    report.at_least(100, f"{_OURS} ÷ decoding PNGs each epoch", rates[_OURS] / whole)
    report.at_least(3.5, "`interleave_records` ÷ decode, then shard", quarter / naive)
    for what, taken in _start_up(work, 11_000 if quick else 1_100_000, rounds).items():
        report.at_most(2, what, taken)
    report.at_most(1.05, "Memory in epoch 5 ÷ epoch 1", grown)
    return report


def _png_shard(converted: str, links: dict[str, Path], path: Path) -> str:
    """The same examples, with the original files in place of the pixels."""
    with open(path, "wb") as file:
        for record in tf.data.TFRecordDataset(converted).as_numpy_iterator():
            example = tf.train.Example.FromString(record)
            features = example.features.feature
            original = links[features["image/filename"].bytes_list.value[0].decode()]
            features["image/encoded"].bytes_list.value[0] = original.read_bytes()
            file.write(frame(example.SerializeToString()))
    return str(path)


def _array_record(data: tfpipe.Pipeline, work: Path) -> str:
    from array_record.python.array_record_module import ArrayRecordWriter

    path = str(work / "pixels.array_record")
    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
    for batch in data.epoch(0).as_numpy_iterator():
        for image, label in zip(batch["image"][batch["valid"]], batch["label"], strict=False):
            writer.write(image.tobytes() + label.tobytes())
    writer.close()
    return path


def _decode(record: tf.Tensor) -> dict[str, tf.Tensor]:
    fields = tf.io.parse_single_example(record, SPEC)
    image = tf.image.resize(tf.io.decode_png(fields["image/encoded"], channels=1), (SIZE, SIZE))
    return {"image": tf.cast(image, tf.uint8), "label": fields["label"]}


def _decode_then_shard(files: list[str]) -> tf.data.Dataset:
    data = tf.data.TFRecordDataset(files, num_parallel_reads=AUTO).repeat()
    data = data.map(_decode, num_parallel_calls=AUTO).shard(4, 0)
    return data.batch(BATCH).prefetch(AUTO)


def _memory(data: tfpipe.Pipeline) -> float:
    """The peak of the fifth epoch, over that of the first."""
    used = [measure.memory() for _ in data.dataset(epochs=5)]
    return max(used[-data.steps_per_epoch :]) / max(used[: data.steps_per_epoch])


def _start_up(work: Path, count: int, rounds: int) -> dict[str, Result]:
    label = tf.train.Feature(float_list={"value": [0.0] * 14})
    record = frame(tf.train.Example(features={"feature": {"label": label}}).SerializeToString())
    for number in range(550):  # as many shards as `convert` would write
        (work / f"many-{number:03}").write_bytes(record * (count // 550))

    def build(epoch: float) -> tf.data.Dataset:
        files = work / "many-*"
        spec = {"label": LABEL}
        data = tfpipe.from_records(files, spec, global_batch_size=BATCH, cache_dir=work / "cache")
        return data.dataset(start_step=int(epoch * data.steps_per_epoch))

    build(0)  # makes the indexes
    epochs = {f"Seconds to the first batch of {count:,}": 0, "The same, resumed in epoch 50": 49.5}
    ways = {name: partial(measure.first_batch, partial(build, n)) for name, n in epochs.items()}
    return measure.medians(ways, rounds)
