import copy
import random
from functools import partial

import albumentations as A
import datasets
import monai.data
import monai.transforms as T
import numpy as np
import pytest
import torch
import torchio as tio
from scipy import stats
from torch.utils.data import ConcatDataset, Subset

import tfpipe
from tests.sources.common import dataset, distinct, rows
from tfpipe import World, seeding
from tfpipe.sources import fetching

RNG = np.random.default_rng()
PIXELS = np.linspace(0.3, 0.6, 48, dtype=np.float32).reshape(4, 4, 3)


def scans(count=8):
    return [{"x": torch.zeros(1, 2, 2)} for _ in range(count)]


def shift():
    return T.RandShiftIntensityd("x", 1.0, prob=1.0)


def of_monai(transform, count=8):
    return monai.data.Dataset(scans(count), transform)


def of_albumentations(transform):
    return dataset(lambda self, n: self.t(image=PIXELS)["image"], t=transform)


def brightness():
    return A.RandomBrightnessContrast(p=1)


def holding(generator, draw):
    return dataset(lambda self, n: draw(self.deep["in"][0]), deep={"in": [generator]})


def of_torchio():
    subjects = [tio.Subject(t1=tio.ScalarImage(tensor=torch.zeros(1, 2, 2, 2))) for _ in range(8)]
    noise = tio.Compose([tio.OneOf({tio.RandomNoise(): 1}), tio.RandomFlip()])
    return dataset(lambda self, n: self.all[n].t1.data, all=tio.SubjectsDataset(subjects, noise))


def of_table(draw):
    table = datasets.Dataset.from_dict({"n": range(8)})
    return table.with_transform(lambda batch: {"x": [draw() for _ in batch["n"]]})


def lazily(self, number):
    if self.rng is None:
        self.rng = np.random.default_rng()
    return self.rng.random()


def forked(self, number):
    with torch.random.fork_rng():
        return torch.rand(2)


class Slotted:
    __slots__ = ("rng",)
    shared = random.Random()

    def __init__(self):
        self.rng = random.Random()

    def __len__(self):
        return 8

    def __getitem__(self, number):
        return self.rng.random() + self.shared.random()


# Each call makes the dataset anew, with generators that the system seeds, as another rank would.
DRAWING = {
    "MONAI": lambda: of_monai(shift()),
    "nested Compose": lambda: of_monai(T.Compose([T.Identityd("x"), T.Compose([shift()])])),
    "OneOf": lambda: of_monai(T.OneOf([shift(), shift()])),
    "SomeOf": lambda: of_monai(T.SomeOf([shift(), shift(), shift()], num_transforms=(1, 2))),
    "RandomOrder": lambda: of_monai(T.RandomOrder([shift(), T.RandScaleIntensityd("x", 1, 1)])),
    "CacheDataset": lambda: monai.data.CacheDataset(
        scans(), [T.ToTensord("x"), shift()], progress=False
    ),
    "ArrayDataset": lambda: monai.data.ArrayDataset(
        torch.zeros(8, 1, 2), T.RandShiftIntensity(1.0, prob=1.0)
    ),
    "a bare transform": lambda: dataset(lambda self, n: self.t(scans()[0]), t=shift()),
    "Subset": lambda: Subset(of_monai(shift(), 20), range(3, 11)),
    "ConcatDataset": lambda: ConcatDataset([of_monai(shift(), 4), of_monai(shift(), 4)]),
    "a wrapper": lambda: dataset(lambda self, n: self.inner[n], inner=of_monai(shift())),
    "TorchIO": of_torchio,
    "Albumentations": lambda: of_albumentations(A.Compose([A.HorizontalFlip(), brightness()])),
    "Albumentations, seeded": lambda: of_albumentations(A.Compose([brightness()], seed=1)),
    "Albumentations, OneOf": lambda: of_albumentations(A.OneOf([brightness(), A.GaussNoise()], 1)),
    "Generator": lambda: holding(np.random.default_rng(), lambda g: g.random()),
    "Philox": lambda: holding(np.random.Generator(np.random.Philox()), lambda g: g.random()),
    "RandomState": lambda: holding(np.random.RandomState(), lambda g: g.randn()),
    "RandomState of PCG": lambda: holding(
        np.random.RandomState(np.random.PCG64()), lambda g: g.randn()
    ),
    "Random": lambda: holding(random.Random(), lambda g: g.gauss(0, 1)),
    "torch.Generator": lambda: holding(torch.Generator(), lambda g: torch.rand(2, generator=g)),
    "a bound method": lambda: holding(np.random.default_rng().random, lambda draw: draw()),
    "a partial": lambda: holding(partial(random.Random().uniform, 0, 1), lambda draw: draw()),
    "a closure": lambda: (lambda g: dataset(lambda self, n: g.random()))(random.Random()),
    "a global": lambda: dataset(lambda self, n: RNG.random()),
    "slots and the class": Slotted,
    "made on first use": lambda: dataset(lazily, rng=None),
    "a global generator's method": lambda: holding(random.random, lambda draw: draw()),
    "SciPy": lambda: holding(stats.norm(), lambda normal: normal.rvs()),
    "a forked state": lambda: Subset(dataset(forked), range(8)),
    "Hugging Face, global": lambda: of_table(np.random.rand),
    "Hugging Face, own": lambda: Subset(of_table(np.random.default_rng().random), range(8)),
}


@pytest.mark.parametrize("name", DRAWING)
def test_draws_depend_on_the_seed_epoch_and_item(name):
    make = DRAWING[name]
    expected = rows(make())
    assert distinct(expected) == 16
    np.testing.assert_array_equal(rows(make(), ranks=2), expected)
    np.testing.assert_array_equal(rows(make(), start=3), expected[12:])
    order = rows(make(), "index", epochs=1)
    in_order = rows(make(), epochs=1, shuffle=False, global_batch_size=3)
    np.testing.assert_array_equal(in_order[order], expected[:8])
    assert distinct(np.concatenate([rows(make(), seed=1), expected])) == 32


@pytest.mark.system
def test_workers_draw_the_same():
    """All kinds in one dataset, since each worker takes seconds to import the libraries."""

    def get(self, number):
        return dict(zip(DRAWING, (part[number] for part in self.parts), strict=True))

    def steps(**options):
        everything = dataset(get, parts=[make() for make in DRAWING.values()])
        return list(tfpipe.from_source(everything, global_batch_size=4, **options).batches(2))

    np.testing.assert_equal(steps(workers=2), steps())


def test_the_datasets_generators_are_left_as_they_were():
    source = holding(generator := np.random.default_rng(3), lambda g: g.random())
    assert tfpipe.from_source(source, global_batch_size=4).fingerprint and len(rows(source))
    assert generator.random() == np.random.default_rng(3).random()


def test_a_transform_that_is_replaced_between_epochs_is_seeded():
    def epochs(global_batch_size):
        source = holding(random.Random(), lambda g: g.random())
        found = []
        for batch in tfpipe.from_source(source, global_batch_size=global_batch_size).batches(2):
            found += batch["x"].tolist()
            if len(found) == 8:
                source.deep = {"in": [random.Random()]}
        return found

    assert epochs(4) == epochs(2)


@pytest.mark.parametrize(
    ("make", "apply"),
    [
        (lambda: np.random.default_rng(5), lambda g: g.random()),
        (
            lambda: T.Compose([T.RandFlip(0.5), T.RandRotate(1.0, prob=1.0)]).set_random_state(5),
            lambda t: t(PIXELS),
        ),
        (
            lambda: A.Compose([A.HorizontalFlip(), A.Rotate(p=1)], seed=5),
            lambda t: t(image=PIXELS)["image"],
        ),
    ],
)
def test_an_image_and_its_mask_with_equal_seeds_stay_aligned(make, apply):
    pairs = dataset(lambda self, n: (apply(self.a), apply(self.b)), a=make(), b=make())
    np.testing.assert_array_equal(rows(pairs, "x"), rows(pairs, "y"))
    assert distinct(rows(pairs, "x")) == 16


def test_the_parts_of_a_transform_draw_apart():
    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip(), A.HorizontalFlip()], seed=1)
    assert distinct(rows(of_albumentations(flips), epochs=8)) == 4

    def moved(self, number):
        self.t({"x": torch.zeros(1, 2, 2)})
        (affine,) = self.t.transforms
        return affine.rand_affine.rand_affine_grid.rotate_params[0] * affine._do_transform

    rotating = T.Compose([T.RandAffined("x", prob=0.5, rotate_range=1.0)])
    angles = rows(dataset(lambda self, n: float(moved(self, n)), t=rotating), epochs=8)
    assert angles.min() < -0.3 and angles.max() > 0.3


def test_only_an_items_own_part_of_a_concat_dataset_is_seeded():
    seeded = []

    class Counting(random.Random):
        def seed(self, bits):
            seeded.append(self)
            super().seed(bits)

    def make(kind):
        shared = random.Random()
        pairs = [(Counting(n), shared) for n in range(50)]
        parts = [holding(pair, lambda pair: pair[0].random() + pair[1].random()) for pair in pairs]
        return Subset(kind(parts), range(399, 99, -1))

    class Own(ConcatDataset):
        def __getitem__(self, number):
            return super().__getitem__(number)

    found = rows(make(ConcatDataset), epochs=1)
    assert len(seeded) < 2 * 300 and distinct(found) == 300
    np.testing.assert_array_equal(found, rows(make(Own), epochs=1))


def test_a_collate_with_its_own_generator():
    def noise():
        generator = np.random.default_rng()
        return rows(range(8), collate=lambda items: generator.random(len(items)))

    np.testing.assert_array_equal(noise(), noise())
    assert distinct(noise()) == 16


def test_a_field_that_own_generators_change_is_not_in_the_fingerprint():
    """Stored runs have no digest of it."""
    source = monai.data.Dataset([{**scan, "y": 1} for scan in scans()], shift())
    facts = tfpipe.from_source(source, global_batch_size=4).fingerprint
    assert [name for name in facts if "sample" in name] == ["a sample of 'y'"]


def test_the_transforms_of_a_stream():
    def stream(rank, ranks):
        source = monai.data.IterableDataset(scans(300), T.Compose([shift()]))
        data = tfpipe.from_iterable(source, global_batch_size=4, world=World(rank, ranks))
        return np.array([batch["x"] for batch in data.batches(2)])

    np.testing.assert_array_equal(np.hstack([stream(0, 2), stream(1, 2)]), whole := stream(0, 1))
    assert distinct(whole.reshape(600, -1)) == 600


def test_a_stream_that_shuffles_with_its_own_generator_keeps_its_order():
    stream = datasets.Dataset.from_dict({"x": range(20)}).to_iterable_dataset(4).shuffle(seed=1)
    expected = [item["x"] for item in copy.deepcopy(stream)]
    (batch,) = tfpipe.from_iterable(stream, global_batch_size=20, shuffle=False).batches()
    assert batch["x"].tolist() == expected


VALUES = np.arange(200.0)
SOMETIMES = {
    "Python": random.random,
    "NumPy": np.random.rand,
    "PyTorch": lambda: torch.rand(()).item(),
    "a tensor's method": lambda: torch.tensor(0.0).uniform_().item(),
    "an import": lambda: __import__("random").random(),
}


@pytest.mark.parametrize("name", SOMETIMES)
def test_a_dataset_that_draws_for_a_few_items_gives_what_it_would_if_all_drew(name):
    def get(self, number):
        return self.draw() if number % self.every == self.every - 1 else -1.0

    rare, always = (dataset(get, 200, draw=SOMETIMES[name], every=n) for n in (70, 1))
    found, expected = (rows(source, epochs=1, shuffle=False) for source in (rare, always))
    assert found[found >= 0].tolist() == expected[[69, 139]].tolist()


WITHOUT_A_TRACE = {
    "a forked state": lambda: forked(None, 0)[0].item(),
    "the seed": lambda: np.random.default_rng(torch.initial_seed()).random(),
    "a coin": lambda: float(np.random.default_rng(torch.initial_seed()).random() < 0.5),
}


@pytest.mark.parametrize("name", WITHOUT_A_TRACE)
def test_a_draw_that_changes_no_state_is_still_seeded_for_each_item(name):
    def traceless(self, number):
        return WITHOUT_A_TRACE[name]()

    def visible(self, number):
        return traceless(self, number) + 0 * random.random()

    found = rows(dataset(traceless, 200))
    assert distinct(found) > 1 and found.tolist() == rows(dataset(visible, 200)).tolist()


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rare_draw_that_changes_no_state_is_equal_on_any_ranks(ranks):
    source = dataset(lambda _, n: forked(None, 0)[0].item() if n % 70 == 69 else -1.0, 200)
    assert rows(source, ranks=ranks).tolist() == rows(source).tolist()


def test_a_dataset_that_draws_has_all_generators_seeded():
    """Watching a generator's state would miss a rare draw that restores it."""

    def get(self, number):
        random.random()
        state = np.random.get_state()
        drawn = np.random.rand() if number % 70 == 69 else -1.0
        np.random.set_state(state)
        return drawn

    found = rows(dataset(get, 200), epochs=1, shuffle=False)
    assert len(set(found[found >= 0].tolist())) == 2


def test_a_dataset_that_never_draws_is_spared_the_seeding(monkeypatch):
    monkeypatch.setattr(fetching, "_PROBE_SECONDS", 60)
    data = tfpipe.from_source(Scaled(), global_batch_size=50)
    seeded = []
    monkeypatch.setattr(seeding, "seed_globals", seeded.append)
    assert len(list(data.batches())) == 4 and len(seeded) < 10


def test_a_draw_that_the_code_does_not_show_is_still_seeded():
    def get(self, number):
        return self.makers[number]()

    makers = [float] * 1500 + [random.random] * 2
    hidden = dataset(get, 1502, makers=makers)
    always = dataset(get, 1502, makers=[random.random] * 1502)
    found, expected = (rows(source, epochs=1, shuffle=False) for source in (hidden, always))
    assert found[1500:].tolist() == expected[1500:].tolist()


class Scaled(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.x, self.y, self.transform = VALUES[:, None], torch.ones(200), transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, number):
        x = torch.from_numpy(np.sqrt(self.x[number])).to(torch.float32)
        return {"x": self.transform(x) if self.transform else x, "y": int(self.y[number])}


def test_getitems_is_used_where_nothing_draws(monkeypatch):
    asked, original = [], datasets.Dataset.__getitems__
    monkeypatch.setattr(
        datasets.Dataset,
        "__getitems__",
        lambda s, keys: asked.append(len(keys)) or original(s, keys),
    )
    table = datasets.Dataset.from_dict({"x": range(40), "text": list("ab") * 20})
    for source in (table, Subset(table, range(40)), table.with_format("torch")):
        asked.clear()
        np.testing.assert_array_equal(rows(source, shuffle=False, epochs=1), range(40))
        assert asked == [1, 40]
