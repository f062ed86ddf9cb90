"""X-rays from TFRecords: tfpipe beside the pipelines that people write by hand."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import tensorflow as tf

import tfpipe
from tfpipe import chexnet, tables
from tfpipe.bench import measure, peers
from tfpipe.bench.measure import Report, Target
from tfpipe.chexnet import phantoms
from tfpipe.chexnet.images import list_images
from tfpipe.records.files import list_shards
from tfpipe.records.framing import frame
from tfpipe.records.indexing import open_shards

BATCH, SIZE, SHARDS = 64, 256, 8
AUTO = tf.data.AUTOTUNE
LABEL = tf.io.FixedLenFeature((14,), tf.float32)
SPEC = {"image/encoded": tf.io.FixedLenFeature((), tf.string), "label": LABEL}
_NUMPY, _DALI = "Converted shards: `chexnet.load`, `batches()`", "Converted shards: NVIDIA DALI"
_DALI_SETTINGS = list(itertools.product((1, 2), (2, 4), (True, False)))


def run(work: Path, data: Path | None, quick: bool) -> Report:
    """`data` is a folder of PNG images."""
    count, seconds, rounds = (128, 0.05, 1) if quick else (4400, 3.0, 5)
    originals = list_images(data or phantoms.draw(work / "drawn", count // 32, 1024)[0])
    links = _repeat(originals, count, work)
    converted = work / "converted"
    converting = measure.timed(
        lambda: chexnet.convert(work / "links", work / "labels.csv", converted, shards=SHARDS)
    )
    raw = sorted(map(str, converted.glob("train-*")))
    png = [_png_shard(shard, links, work / f"png-{i}") for i, shard in enumerate(raw)]
    ours = chexnet.load(converted, global_batch_size=BATCH)
    report = Report(
        "records",
        f"{ours.num_examples:,} training images ({len(originals)} {'real' if data else 'synthetic'}"
        f" ones, repeated) at {SIZE} px, batch {BATCH}, warm page cache, median of {rounds}",
    )
    first, fifth = _memory(ours)

    def interleaved(world: tfpipe.World) -> tf.data.Dataset:
        size = BATCH * world.size
        return tfpipe.interleave_records(png, _decode, global_batch_size=size, world=world)

    tuned_way, settings = hand_tuned(raw, seconds / 3, (SHARDS,) if quick else (2, SHARDS))
    in_runs = chexnet.load(converted, global_batch_size=BATCH, run_length=16)
    ways: dict[str, Callable[[], tf.data.Dataset]] = {
        "PNG records: decode, then shard (one rank of 4)": lambda: _decode_then_shard(png),
        "PNG records: `interleave_records` (one rank of 4)": lambda: interleaved(
            tfpipe.World(0, 4)
        ),
        "PNG records: classic interleave (one process)": lambda: interleaved(tfpipe.World()),
        f"Converted shards: hand-tuned tf.data ({settings})": tuned_way,
        "Converted shards: `chexnet.load`": ours.dataset,
        "Converted shards: `chexnet.load`, `run_length=16`": in_runs.dataset,
    }
    timings: dict[str, Callable[[], float]] = {
        name: partial(_rate, way, seconds) for name, way in ways.items()
    }
    timings[_NUMPY] = lambda: measure.rate(ours.batches(None), BATCH, seconds)
    with measure.apart() as call:
        if importlib.util.find_spec("grain"):
            grain = partial(
                call, peers.grain_records, _array_record(ours, work), SIZE, BATCH, seconds
            )
            timings["The same pixels in ArrayRecord: Grain"] = grain
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
            dali = partial(call, peers.dali_records, raw, _dali_indexes(raw, work), SIZE, BATCH)
            best = max(_DALI_SETTINGS, key=lambda options: dali(seconds / 3, *options))
            timings[_DALI] = partial(dali, seconds, *best)
        rates = measure.medians(timings, rounds)
    naive, quarter, classic, tuned, full, *_ = rates.values()
    report.add(rates | {"Conversion, once": count / converting}, "images/s")
    start, resume = _start_up(work, 11_000 if quick else 1_100_000, rounds)
    report.targets = [
        Target("`interleave_records` ÷ decode, then shard", quarter / naive, 3.5),
        Target("`chexnet.load` ÷ classic interleave over PNG", full / classic, 100),
        Target("`chexnet.load` ÷ hand-tuned", full / tuned, 2),
        *(
            Target(f"{name} ÷ DALI", rate / rates[_DALI], 1)
            for name, rate in (("`chexnet.load`", full), ("`batches()`", rates[_NUMPY]))
            if _DALI in rates
        ),
        Target("Seconds to the first batch, 1.1 million records", start, 2, at_most=True),
        Target("The same, resuming in epoch 50", resume, 2, at_most=True),
        Target("Memory in epoch 5 ÷ epoch 1", fifth / first, 1.05, at_most=True),
    ]
    return report


def _rate(way: Callable[[], tf.data.Dataset], seconds: float) -> float:
    return measure.rate(way(), BATCH, seconds)


def _repeat(originals: list[Path], count: int, work: Path) -> dict[str, Path]:
    (work / "links").mkdir()
    links = {}
    for number, original in zip(range(count), itertools.cycle(originals)):
        links[name := f"{number:08}_000.png"] = original
        (work / "links" / name).symlink_to(original.absolute())
    rows = [[name, chexnet.FINDINGS[i % 14]] for i, name in enumerate(links)]
    tables.write(work / "labels.csv", [["Image Index", "Finding Labels"], *rows])
    return links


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

    writer = ArrayRecordWriter(
        path := str(work / "pixels.array_record"), "group_size:1,uncompressed"
    )
    for batch in data.epoch(0).as_numpy_iterator():
        for image, label in zip(batch["image"][batch["valid"]], batch["label"], strict=False):
            writer.write(image.tobytes() + label.tobytes())
    writer.close()
    return path


def _dali_indexes(shards: list[str], work: Path) -> list[str]:
    """DALI's own format: each record's offset and size, on a line."""
    paths = [work / f"dali-{number}" for number in range(len(shards))]
    for path, shard in zip(paths, open_shards(list_shards(shards), tfpipe.World()), strict=True):
        sizes = shard.index.sizes.tolist()
        starts = itertools.accumulate(sizes, initial=0)
        path.write_text("".join(f"{at} {n}\n" for at, n in zip(starts, sizes, strict=False)))
    return list(map(str, paths))


def _decode(record: tf.Tensor) -> dict[str, tf.Tensor]:
    fields = tf.io.parse_single_example(record, SPEC)
    image = tf.image.resize(tf.io.decode_png(fields["image/encoded"], channels=1), (SIZE, SIZE))
    return {"image": tf.cast(image, tf.uint8), "label": fields["label"]}


def _decode_then_shard(files: list[str]) -> tf.data.Dataset:
    data = tf.data.TFRecordDataset(files, num_parallel_reads=AUTO).repeat()
    data = data.map(_decode, num_parallel_calls=AUTO).shard(4, 0)
    return data.batch(BATCH).prefetch(AUTO)


def hand_tuned(
    files: list[str], seconds: float, cycles: Sequence[int]
) -> tuple[Callable[[], tf.data.Dataset], str]:
    """The fastest of several settings, each tried for `seconds`, and its description."""
    ways = {
        f"{cycle} files, {'AUTOTUNE' if calls == AUTO else calls} calls, {buffer} KiB": partial(
            _interleaved, files, cycle, calls, buffer
        )
        for cycle in cycles
        for calls in (AUTO, cycle)
        for buffer in (0, 256, 1024)
    }
    best = max(ways, key=lambda name: _rate(ways[name], seconds))
    return ways[best], best


def _interleaved(files: list[str], cycle: int, calls: int, buffer: int) -> tf.data.Dataset:
    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        fields = tf.io.parse_example(records, SPEC)
        pixels = tf.io.decode_raw(fields["image/encoded"], tf.uint8)
        return {"image": tf.reshape(pixels, (BATCH, SIZE, SIZE, 1)), "label": fields["label"]}

    def read(name: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(name, buffer_size=buffer * 1024)

    data = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    data = data.interleave(read, cycle, num_parallel_calls=calls, deterministic=False)
    data = data.shuffle(1024).batch(BATCH, drop_remainder=True)
    return data.map(parse, num_parallel_calls=AUTO).prefetch(AUTO)


def _memory(data: tfpipe.Pipeline) -> tuple[float, float]:
    """The peaks of the first and the fifth epoch."""
    used = [measure.memory() for _ in data.dataset(epochs=5)]
    return max(used[: data.steps_per_epoch]), max(used[-data.steps_per_epoch :])


def _start_up(work: Path, count: int, rounds: int) -> tuple[float, float]:
    label = tf.train.Feature(float_list={"value": [0.0] * 14})
    record = frame(tf.train.Example(features={"feature": {"label": label}}).SerializeToString())
    for number in range(550):  # as many shards as `convert` would write
        (work / f"many-{number:03}").write_bytes(record * (count // 550))

    def first_batch(epoch: float) -> None:
        files, spec = work / "many-*", {"label": LABEL}
        data = tfpipe.from_records(files, spec, global_batch_size=BATCH, cache_dir=work / "cache")
        next(iter(data.dataset(start_step=int(epoch * data.steps_per_epoch))))

    first_batch(0)  # makes the indexes
    ways = {str(e): partial(measure.timed, partial(first_batch, e)) for e in (0, 49.5)}
    start, resume = measure.medians(ways, rounds).values()
    return start, resume
