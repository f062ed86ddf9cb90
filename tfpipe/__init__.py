"""tf.data input pipelines that see every example exactly once, on any number of ranks."""

from typing import TYPE_CHECKING

from tfpipe import lazy
from tfpipe.errors import DataError, Error, UsageError, data_errors
from tfpipe.world import World

if TYPE_CHECKING:
    from tfpipe import chexnet, chunks, sources, text, volumes
    from tfpipe.chunks.inference import infer_volume
    from tfpipe.joining import concat, mix
    from tfpipe.pipeline import Pipeline
    from tfpipe.records.builder import from_records
    from tfpipe.records.interleave import interleave_records
    from tfpipe.records.raw import RawFeature
    from tfpipe.records.writer import write_records
    from tfpipe.source import Field, Source
    from tfpipe.sources.builder import from_source
    from tfpipe.sources.idx import read_idx
    from tfpipe.sources.iterable import from_iterable
    from tfpipe.text.builder import from_text
    from tfpipe.text.sequences import from_sequences
    from tfpipe.training.job import init
    from tfpipe.training.loop import fit
    from tfpipe.training.prediction import predict
    from tfpipe.training.replicas import broadcast
    from tfpipe.training.stock_fit import distribute
    from tfpipe.volumes.builder import from_volumes
    from tfpipe.volumes.folds import split_patients
    from tfpipe.volumes.patch_builder import from_patches

__version__ = "0.3.0"

_HOMES = {
    **{package: package for package in ("chexnet", "chunks", "sources", "text", "volumes")},
    "Field": "source",
    "Source": "source",
    "concat": "joining",
    "mix": "joining",
    "Pipeline": "pipeline",
    "RawFeature": "records.raw",
    "broadcast": "training.replicas",
    "distribute": "training.stock_fit",
    "fit": "training.loop",
    "from_patches": "volumes.patch_builder",
    "from_records": "records.builder",
    "from_sequences": "text.sequences",
    "from_iterable": "sources.iterable",
    "from_source": "sources.builder",
    "read_idx": "sources.idx",
    "from_text": "text.builder",
    "from_volumes": "volumes.builder",
    "split_patients": "volumes.folds",
    "infer_volume": "chunks.inference",
    "init": "training.job",
    "interleave_records": "records.interleave",
    "predict": "training.prediction",
    "write_records": "records.writer",
}

__all__ = [
    "DataError",
    "Error",
    "Field",
    "Pipeline",
    "RawFeature",
    "Source",
    "UsageError",
    "World",
    "broadcast",
    "chexnet",
    "chunks",
    "concat",
    "data_errors",
    "distribute",
    "fit",
    "from_iterable",
    "from_patches",
    "from_records",
    "from_sequences",
    "from_source",
    "from_text",
    "from_volumes",
    "infer_volume",
    "init",
    "interleave_records",
    "mix",
    "predict",
    "read_idx",
    "sources",
    "split_patients",
    "text",
    "volumes",
    "write_records",
]

__getattr__ = lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
