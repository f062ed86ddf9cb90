"""Refuses functions whose random numbers don't come from the pipeline's seeds."""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpipe import seeding
from tfpipe.errors import UsageError
from tfpipe.feed.bridge import plain, with_autograph

_DRAWS = re.compile(
    r"Random(?!IndexShuffle).*|Stateful(Uniform|StandardNormal|TruncatedNormal|Random).*|Rng.*Skip"
    r"|(Parameterized)?TruncatedNormal|Multinomial|SampleDistortedBoundingBox.*|.*CandidateSampler"
    r"|NonDeterministicInts"
)
_SEEDED_DRAWS = re.compile(r"Stateless(?!If|While|Case).*")
_WRITES = re.compile(r"Assign(Add|Sub)?VariableOp")


@plain
def call(function: Callable[..., Any], arguments: tuple[Any, ...], what: str, remedy: str) -> Any:
    """Traces a user's function. Raises `UsageError` if it draws from a state that it keeps."""
    if tf.executing_eagerly():
        return function(*arguments)
    with seeding.borrowed(0):
        before = seeding.state()
        result = with_autograph(function, *arguments)
        drew_in_python = seeding.drawn_since(before)
    culprit = _unseeded_op(tf.compat.v1.get_default_graph().as_graph_def())
    if drew_in_python and not culprit:
        culprit = "a Python or NumPy generator, only once, while it is traced"
    if culprit:
        raise UsageError(
            f"{what} draws random numbers with {culprit}, so no run could be repeated, and ranks "
            f"and epochs could share their draws. {remedy}, and give that seed to "
            "tf.random.stateless_* or tf.image.stateless_random_*."
        )
    return result


def _unseeded_op(graph: Any) -> str | None:
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    for node in nodes:
        if _DRAWS.fullmatch(node.op):
            return f"the op {node.op} ({node.name})"
    # Keras's random layers use stateless ops, on a seed that they keep in a variable.
    if any(_WRITES.fullmatch(node.op) for node in nodes):
        for node in nodes:
            if _SEEDED_DRAWS.fullmatch(node.op):
                return f"a seed that it keeps in a variable, as Keras's layers do ({node.name})"
    return None
