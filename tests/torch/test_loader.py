import itertools
import json
import pickle
import threading
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import DataLoader, IterableDataset

import tfpipe
from tests.support import ROOT, wait_for
from tfpipe import DataError, UsageError, World
from tfpipe.torch import Loader

IN_ORDER = {"global_batch_size": 1, "shuffle": False}


def numbers(**options):
    return tfpipe.from_source({"x": np.arange(22.0)}, **{"global_batch_size": 4, **options})


def order(batches):
    return [batch["index"].tolist() for batch in batches]


def test_every_kind_of_field():
    item = {
        "half": np.ones(2, ml_dtypes.bfloat16),
        "wide": np.uint16(7),
        "inner": {"flag": True},
        "name": "a",
    }
    (batch,) = Loader(tfpipe.from_source([item] * 2, global_batch_size=2))
    assert batch["half"].dtype == torch.bfloat16 and batch["half"].tolist() == [[1, 1]] * 2
    assert batch["wide"].tolist() == [7, 7] and batch["inner"]["flag"].dtype == torch.bool
    assert batch["name"].tolist() == [b"a", b"a"]


def test_each_loop_is_the_next_epoch():
    loader = Loader(numbers())
    assert len(loader) == 6
    assert order(loader) + order(loader) == order(numbers().batches(2))
    assert (loader.step, loader.epoch) == (12, 2)


def test_a_look_does_not_count_and_a_break_ends_the_epoch():
    everything, loader = order(numbers().batches(3)), Loader(numbers())
    assert order([next(iter(loader))]) == everything[:1]
    for taken, batch in enumerate(loader, 1):
        next(iter(loader))
        assert loader.step == taken and order([batch]) == [everything[taken - 1]]
    assert order(itertools.islice(loader, 2)) == everything[6:8]
    assert order(loader) == everything[12:]


def test_a_run_goes_on_after_a_break():
    loader = Loader(numbers(), epochs=2)
    assert len(loader) == 12
    assert order(itertools.islice(loader, 5)) + order(loader) == order(numbers().batches(2))


def test_training_on_looks_is_refused():
    loader = Loader(numbers())
    with pytest.raises(UsageError, match="same batch each time"):
        for _ in range(1000):
            next(iter(loader))


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("taken", [0, 1, 5, 6, 7, 12])
def test_the_state_counts_what_was_taken_and_resumes_on_other_ranks(taken, device, tmp_path):
    loader = Loader(numbers(), epochs=2, device=device)
    assert len(list(itertools.islice(loader, taken))) == taken
    torch.save(loader.state_dict(), tmp_path / "state")
    ranks = [Loader(numbers(world=World(rank, 2)), epochs=2) for rank in range(2)]
    for resumed in ranks:
        resumed.load_state_dict(torch.load(tmp_path / "state"))
    joined = [first + second for first, second in zip(*map(order, ranks), strict=True)]
    assert joined == order(numbers().batches(2, taken))


@pytest.mark.parametrize("taken", [3, 6, 8])
def test_a_loop_over_epochs_resumes(taken):
    loader = Loader(numbers())
    loader.load_state_dict({"step": taken, "fingerprint": numbers().fingerprint})
    next(iter(loader))
    rest = [index for _ in range(taken // 6, 3) for index in order(loader)]
    assert rest == order(numbers().batches(3, taken))


def test_a_look_leaves_the_epoch_to_resume_at():
    loader = Loader(numbers())
    loader.load_state_dict({"step": 5, "fingerprint": numbers().fingerprint})
    next(iter(loader))
    assert loader.epoch == 0


def test_a_state_of_a_later_version_is_refused():
    state = Loader(numbers()).state_dict()
    assert state["version"] == 1
    with pytest.raises(tfpipe.UsageError, match="Upgrade tfpipe"):
        Loader(numbers()).load_state_dict(state | {"version": 2})


def test_the_stored_state_resumes():
    loader = Loader(tfpipe.from_source({"x": np.arange(22.0)}, global_batch_size=4), epochs=1)
    loader.load_state_dict(json.loads((ROOT / "tests/stored/loader-v1.json").read_text()))
    assert order(loader) == order(numbers().batches(1, 4))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: numbers(seed=1), "seed: was 0, is now 1"),
        (lambda: numbers(global_batch_size=2), "global_batch_size"),
        (lambda: numbers().select(range(21, -1, -1)), "selection: was none"),
        (lambda: numbers().transform(lambda example, rng: example), "transforms: was none"),
        (lambda: tfpipe.from_source({"x": -np.arange(22.0)}, global_batch_size=4), "other data"),
    ],
)
def test_other_data_is_refused(other, named):
    with pytest.raises(UsageError, match=named):
        Loader(other()).load_state_dict(Loader(numbers()).state_dict())
    with pytest.raises(UsageError, match="other data"):
        Loader(numbers()).load_state_dict(Loader(other()).state_dict())


def test_a_run_resumes_without_an_example():
    loader = Loader(numbers().without([3]))
    loader.load_state_dict(Loader(numbers()).state_dict())
    assert sum(int(loader.count(batch)) for batch in loader) == 21


class Around(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


@pytest.mark.system
@pytest.mark.parametrize("wrap", [lambda loader: loader, Around])
def test_a_data_loaders_workers_are_refused(wrap):
    with pytest.raises(UsageError, match="in place of the DataLoader"):
        list(DataLoader(wrap(Loader(numbers())), batch_size=None, num_workers=2))


class Batches(IterableDataset):
    def __init__(self, shares):
        self.shares = shares

    def __iter__(self):
        world = World(torch.utils.data.get_worker_info().id, 2) if self.shares else None
        for batch in numbers(world=world).batches():
            yield from batch["index"][batch["valid"]].tolist()


@pytest.mark.system
def test_so_are_batches_unless_each_worker_has_a_share():
    assert sorted(DataLoader(Batches(True), batch_size=None, num_workers=2)) == list(range(22))
    with pytest.raises(UsageError, match="its own world="):
        list(DataLoader(Batches(False), batch_size=None, num_workers=2))


def test_a_loader_pickles_with_its_step():
    loader = Loader(numbers(), epochs=1)
    taken = order(itertools.islice(loader, 2))
    assert taken + order(pickle.loads(pickle.dumps(loader))) == order(numbers().batches())


def test_ranks_that_start_later_divide_the_data(monkeypatch):
    loader, whole = Loader(numbers()), Loader(numbers(world=World()))
    stream = Loader(tfpipe.from_iterable(lambda: range(9), global_batch_size=4))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert order(loader) == [index[2:] for index in order(whole)]
    with pytest.raises(UsageError, match="before the ranks started"):
        list(stream)
    with pytest.raises(UsageError, match="init_process_group"):
        loader.count(next(iter(loader)))


@pytest.mark.parametrize("as_tuples", [False, True])
def test_the_mean_is_over_real_rows(as_tuples):
    weight = np.float32([2, 0, 1])
    arrays = {"x": np.float32([[1, 3], [5, 5], [7, 9]]), "sample_weight": weight}
    data = tfpipe.from_source(arrays | {"y": np.ones((3, 2, 2))}, global_batch_size=4)
    loader = Loader(data.supervised("x", "y") if as_tuples else data)
    (batch,) = loader
    losses = batch[0] if as_tuples else batch["x"]
    losses[-1] = torch.nan
    assert loader.count(batch) == 3
    assert loader.mean(losses, batch) == pytest.approx((2 * 2 + 8) / 3)
    with pytest.raises(UsageError, match="reduction='none'"):
        loader.mean(losses.mean(), batch)
    with pytest.raises(UsageError, match="a loss for each weight"):
        loader.mean(losses[:3], batch)


@pytest.mark.parametrize("as_tuples", [False, True])
def test_the_mean_is_over_real_labels(as_tuples):
    data = tfpipe.from_sequences([[1, 2, 3], [4, 5], [6]], next_token=True, global_batch_size=4)
    loader = Loader(data.supervised("token_ids", "label") if as_tuples else data)
    (batch,) = loader
    losses = (batch[1] if as_tuples else batch["label"]).float()
    assert loader.count(batch) == 3
    assert (
        loader.mean(losses, batch) == loader.mean(losses.flatten(), batch) == pytest.approx(10 / 3)
    )
    assert loader.rescale(torch.tensor(2.5), batch) == 2.5


def test_a_step_without_labels_has_no_loss():
    loader = Loader(tfpipe.from_sequences([[1]], next_token=True, global_batch_size=1))
    (batch,) = loader
    assert loader.rescale(torch.tensor(torch.nan), batch) == 0


@pytest.mark.parametrize("y", ["label", ["label", "index"], "inner"])
def test_supervised_gives_the_same_with_and_without_the_graph(y):
    random = np.random.default_rng(0)
    arrays = {"x": random.random((5, 3)), "label": random.integers(4, size=(5, 2, 2))}
    arrays |= {"sample_weight": np.float32([0, -0.0, 1, 2, 3]), "inner": {"a": np.ones((5, 2))}}
    data = tfpipe.from_source(arrays, global_batch_size=4).supervised(["x"], y)
    for ours, graphs in zip(data.batches(), data.epoch(0).as_numpy_iterator(), strict=True):
        tf.nest.assert_same_structure(ours, graphs)
        for a, b in zip(tf.nest.flatten(ours), tf.nest.flatten(graphs), strict=True):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_an_error_comes_in_its_turn_and_threads_end():
    data = tfpipe.from_source([1, 2, 3, "four"], workers=1, threads=True, **IN_ORDER)
    with pytest.raises(DataError, match="Item 3"):
        list(Loader(data, device="meta"))
    assert not [thread for thread in threading.enumerate() if "tfpipe-copy" in thread.name]


def test_copies_to_a_gpu_are_pinned_ahead_and_waited_for(monkeypatch):
    """CUDA is a stand-in here, which notes the calls."""
    calls = []

    def noted(name, result=None):
        def call(*args, **options):
            calls.append((name, "copy" in threading.current_thread().name))
            return args[0] if result is None else result

        return call

    class Stream:
        def __init__(self, device):
            assert device == 3

        record_event = noted("event", "event")
        wait_event = noted("wait")

    @contextmanager
    def inside(what):
        yield

    fakes = {"Stream": Stream, "current_stream": Stream, "current_device": lambda: 3}
    for name, fake in (fakes | {"device": inside, "stream": inside}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for name in ("pin_memory", "to", "record_stream"):
        monkeypatch.setattr(torch.Tensor, name, noted(name))
    loader = Loader(tfpipe.from_sequences([[1]] * 9, **IN_ORDER), device="cuda")
    batches = iter(loader)
    fields = len(next(batches))
    wait_for(lambda: calls.count(("event", True)) == 2)
    batches.close()
    one_copy = ["pin_memory"] * fields + ["to"] * fields + ["event"]
    assert [name for name, ahead in calls if ahead] == 2 * one_copy and loader.step == 1
    assert [name for name, ahead in calls if not ahead] == ["wait"] + ["record_stream"] * fields


def test_a_map_keeps_tensorflow_off_the_gpus(monkeypatch):
    shown = []
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *call: shown.append(call))
    Loader(numbers())
    assert not shown
    loader = Loader(numbers().map(lambda batch: {"x": 2 * batch["x"]}))
    assert shown == [([], "GPU")]
    assert all((batch["x"] == 2 * batch["index"]).all() for batch in loader)


def test_predict_takes_a_module():
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.drop, self.scale = torch.nn.Dropout(), torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return {"twice": self.drop(x) * self.scale, "both": (x, -x)}

    model = Two()
    found = tfpipe.predict(model, numbers())
    np.testing.assert_equal(found, {"twice": 2 * np.arange(22), "both": (np.r_[:22], -np.r_[:22])})
    assert model.training and model.drop.training


def test_classes_can_be_checked():
    def labelled(*labels, **options):
        return tfpipe.from_sequences([[1]] * len(labels), labels, global_batch_size=2, **options)

    train = labelled("a", "b", "c")
    labelled("a", "c", classes=train.classes).check_classes(train.classes)
    for trained in (train.classes, train):
        with pytest.raises(UsageError, match=r"classes=train.classes. Class 1 was 'b', and is 'c'"):
            labelled("a", "c").check_classes(trained)


def test_predict_refuses_other_classes_than_a_keras_model_was_trained_on():
    import keras

    train, test = (
        tfpipe.from_sequences([[1]] * len(labels), labels, global_batch_size=2)
        for labels in (["a", "b", "c"], ["a", "c"])
    )
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(train.supervised("token_ids", "label").epoch(0), verbose=0)
    assert tfpipe.predict(model, train).shape == (3, 3)
    with pytest.raises(UsageError, match="Class 1 was 'b'"):
        tfpipe.predict(model, test)
