"""Which example lands in which row of which step.

A plan is a pure function of the data's sizes, the seed, the epoch and the global batch size.
"""

from tfpipe.plan.base import FOREVER, Cells, Layout, Plan, RunPlan
from tfpipe.plan.randomness import (
    AUGMENT,
    BATCHES,
    ORDER,
    RUNS,
    SPLIT,
    permutation,
    random_bits,
    uniform,
)
from tfpipe.plan.rows import Packs, Rows, spans

__all__ = [
    "AUGMENT",
    "BATCHES",
    "FOREVER",
    "ORDER",
    "RUNS",
    "SPLIT",
    "Cells",
    "Layout",
    "Packs",
    "Plan",
    "Rows",
    "RunPlan",
    "permutation",
    "random_bits",
    "spans",
    "uniform",
]
