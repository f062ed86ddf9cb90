"""A resume is refused when its batches would be other ones."""

import keras
import numpy as np
import pytest

import tfpipe
from tests.volumes.common import save
from tfpipe import UsageError, sources

X = np.arange(400, dtype=np.float32).reshape(200, 2) / 400


def fit(data, run, epochs, x="x", shape=(2,), validation=None):
    model = keras.Sequential([keras.Input(shape), keras.layers.Dense(shape[-1])])
    model.compile("sgd", "mse")
    held_out = validation and validation.supervised(x, x)
    history = tfpipe.fit(
        model, data.supervised(x, x), validation=held_out, epochs=epochs, run_dir=run
    )
    return history.epoch


def of(source, **options):
    return tfpipe.from_source(source, global_batch_size=50, **options)


def changed_row(number):
    return np.where(np.arange(200)[:, None] == number, 9, X).astype(np.float32)


def stream(rows):
    return tfpipe.from_iterable(lambda: rows, global_batch_size=50)


CHANGES = {
    "one row of an array": (lambda: of(X), lambda: of(changed_row(17)), "a sample of 'x'"),
    "items": (lambda: of(list(X)), lambda: of(list(X[::-1])), "a sample of 'x'"),
    "a stream": (lambda: stream(X), lambda: stream(X + 1), "a sample of 'x'"),
    "a selection": (lambda: of(X).split()[0][0], lambda: of(X).split()[1][0], "selection"),
    "a sampler": (lambda: of(X), lambda: of(X).sample(range(200)), "first draws: was none"),
    "no sampler": (lambda: of(X).sample(range(200)), lambda: of(X), "first draws.*is now none"),
    "a sampler's end": (
        lambda: of(X).sample(range(200)),
        lambda: of(X).sample([*range(199), 0]),
        "sampler: was",
    ),
    "weights": (
        lambda: tfpipe.mix([of(X), of(X + 1)], [2, 1]),
        lambda: tfpipe.mix([of(X), of(X + 1)], [1, 2]),
        "shares: was",
    ),
    "a mix for a concat": (
        lambda: tfpipe.concat([of(X), of(X + 1)]),
        lambda: tfpipe.mix([of(X), of(X + 1)]),
        "parts: was none",
    ),
    "a part's row": (
        lambda: tfpipe.concat([of(X), of(X)]),
        lambda: tfpipe.concat([of(X), of(changed_row(17))]),
        "part 1, a sample",
    ),
    "a part's sampler": (
        lambda: tfpipe.mix([of(X), of(X)]),
        lambda: tfpipe.mix([of(X), of(X).sample(sources.weighted(np.ones(200)))]),
        "parts: was",
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CHANGES)
def test_other_batches_are_refused(name, tmp_path):
    first, other, named = CHANGES[name]
    fit(first(), tmp_path, 1)
    with pytest.raises(UsageError, match=named):
        fit(other(), tmp_path, 2)
    assert fit(first().map(dict), tmp_path, 2) == [0, 1]


def test_another_validation_fold_is_refused(tmp_path):
    (_, first), (_, second) = of(X).split(2)
    fit(of(X), tmp_path, 1, validation=first)
    with pytest.raises(UsageError, match="validation: was 100 examples"):
        fit(of(X), tmp_path, 2, validation=second)


@pytest.mark.parametrize("first", [None, "cache"])
def test_a_cache_that_changes_the_order_is_refused(tmp_path, first):
    voxels = np.ones((2, 2, 12), "f4")
    patients = {f"P{n}": {"image": save(tmp_path / f"{n}.nii", voxels)} for n in range(4)}

    def resume(cache, epochs, run, **options):
        data = tfpipe.from_volumes(
            patients, None, cache and tmp_path / cache, global_batch_size=4, **options
        )
        return fit(data, tmp_path / run, epochs, "image", (2, 2, 1))

    second = None if first else "cache"
    resume(first, 1, "a")
    with pytest.raises(UsageError, match="patients_in_memory"):
        resume(second, 2, "a")
    resume(first, 1, "b", patients_in_memory=2)
    assert resume(second, 2, "b", patients_in_memory=2) == [0, 1]


def test_items_that_are_augmented_still_resume(tmp_path):
    class Augmented:
        own = np.random.default_rng()

        def __len__(self):
            return 200

        def __getitem__(self, n):
            return {"x": X[n] + np.float32(self.own.random()), "y": np.random.rand()}

    fit(of(Augmented()), tmp_path, 1)
    assert fit(of(Augmented(), workers=1, threads=True), tmp_path, 2) == [0, 1]
