"""Users' functions in the graph. Their random numbers must come from the pipeline's seeds."""

import re
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import tensorflow as tf

from tfpipe import seeding
from tfpipe.errors import UsageError
from tfpipe.feed import tf_private
from tfpipe.feed.bridge import no_autograph, with_autograph

_DRAWS = re.compile(
    r"Random(?!IndexShuffle).*|Stateful(Uniform|StandardNormal|TruncatedNormal|Random).*|Rng.*Skip"
    r"|(Parameterized)?TruncatedNormal|Multinomial|SampleDistortedBoundingBox.*|.*CandidateSampler"
    r"|NonDeterministicInts"
)
_SEEDED_DRAWS = re.compile(r"Stateless(?!If|While|Case).*")
_WRITES = re.compile(r"Assign(Add|Sub)?VariableOp")
_OWN_GENERATORS = {"default_rng", "Generator", "RandomState", "Random", "seed"}
_WRAPPERS = 6  # the most that TensorFlow and the user put around a function


@no_autograph
def trace_seeded(
    function: Callable[..., Any], arguments: tuple[Any, ...], what: str, remedy: str
) -> Any:
    """Traces a user's function. Raises `UsageError` if it draws from a state that it keeps."""
    if tf.executing_eagerly():  # in tf.data's debug mode
        return function(*arguments)
    with seeding.temporary_seed(0):
        before = seeding.global_state()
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
        function = tf_private.python_function(node)
        if function and _names_a_generator(function):
            return "a global generator, inside tf.numpy_function or tf.py_function"
    # Keras's random layers use stateless ops, on a seed that they keep in a variable.
    if any(_WRITES.fullmatch(node.op) for node in nodes):
        for node in nodes:
            if _SEEDED_DRAWS.fullmatch(node.op):
                return f"a seed that it keeps in a variable, as Keras's layers do ({node.name})"
    return None


def _names_a_generator(wrapped: Any) -> bool:
    """Whether the user's code uses `random` or `np.random`, other than to seed a generator."""
    values = [wrapped]
    for _ in range(_WRAPPERS):
        for value in values:
            if type(value) is FunctionType and not seeding.is_library(value.__module__):
                names = set(seeding.names_in(value))
                if "random" in names and names.isdisjoint(_OWN_GENERATORS):
                    return True
        inner = (part for value in values for _, part in seeding.references(value))
        functions = (part for part in inner if callable(part) and not isinstance(part, type))
        values = list({id(function): function for function in functions}.values())
    return False


def next_seeds(seeds: tf.Tensor, steps: int = 1) -> tf.Tensor:
    return (seeds + steps * tf.constant([0x9E3779B9, 0x7F4A7C15], tf.int64)) % 2**32


@no_autograph
def as_fields(result: object) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        raise UsageError(
            f"The function must return a dict of tensors, not a {type(result).__name__}. "
            "To give Keras its tuple, use supervised(x, y)."
        )
    return dict(result)
