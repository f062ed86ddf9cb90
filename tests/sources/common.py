import numpy as np

import tfpipe
from tfpipe import World


def dataset(get, count=8, **attributes):
    """Defined in a function, so that workers get it by value. `get` takes self and the number."""
    made = type("Made", (), {"__len__": lambda self: count, "__getitem__": get})()
    vars(made).update(attributes)
    return made


def rows(source, name="x", *, ranks=1, epochs=2, start=0, **options):
    """A field's real rows over some epochs, in the order of the global batches."""
    options = {"global_batch_size": 4, **options}
    parts = [tfpipe.from_source(source, world=World(r, ranks), **options) for r in range(ranks)]
    steps = zip(*[list(data.batches(epochs, start)) for data in parts], strict=True)
    return np.concatenate([batch[name][batch["valid"]] for step in steps for batch in step])


def distinct(values):
    return len(np.unique(values, axis=0))
