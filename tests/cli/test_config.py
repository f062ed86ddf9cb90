import pytest

from tests.support import ROOT
from tfpipe import cli as commands
from tfpipe.cli.chexnet import train_parser

FILE = """
data = ["a", "b"]
out = "run"
Weight_Decay = 0.05
optimizer = "AdamW"
global-batch-size = 64
mix-weights = [2, 1.5]
augment = { flip = true, crop = 0.3 }
without = ["-odd name.png", 17]
balanced = true
xla = false
ema = true
mixed-precision = true
"""
OPTIONS = {
    "data": ["a", "b"],
    "out": "run",
    "weight_decay": 0.05,
    "optimizer": "adamw",
    "global_batch_size": 64,
    "mix_weights": [2, 1.5],
    "augment": ["flip", "crop=0.3"],
    "without": ["-odd name.png", "17"],
    "balanced": True,
    "xla": False,
    "ema": True,
    "mixed_precision": True,
}


def parsed(path, *flags):
    options = commands._parse(["train", "--config", str(path), *flags])
    return {name: options[name] for name in options.keys() - {"command", "config"}}


@pytest.fixture
def write(tmp_path):
    def call(text):
        (tmp_path / "a.toml").write_bytes(text.encode())
        return tmp_path / "a.toml"

    return call


def test_a_file_gives_the_flags_options(write):
    assert parsed(write(FILE)) == OPTIONS
    assert parsed(write("\ufeff" + FILE.replace("\n", "\r\n"))) == OPTIONS


def test_flags_override_the_file(write):
    flags = ["--data=c", "--augment", "none", "--no-balanced", "--batch-size", "4", "--ema", "0"]
    changed = {"data": ["c"], "augment": ["none"], "balanced": False, "batch_size": 4, "ema": 0}
    kept = {k: v for k, v in OPTIONS.items() if k not in ("global_batch_size", "mixed_precision")}
    options = parsed(write(FILE), *flags, "--precision", "float32")
    assert options == kept | changed | {"precision": "float32"}


def test_every_option_can_be_in_the_file(write):
    for action in train_parser()._actions[1:]:
        flag = action.option_strings[0]
        value = "true" if action.nargs == 0 else repr([*(action.choices or ()), 2][0])
        needed = [f"{other}=x" for other in ("--data", "--out") if other != flag]
        assert action.dest in parsed(write(f"{flag[2:]} = {value}"), *needed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "'epoch' is no option. Did you mean epochs?"),
        ("config = 'b.toml'", "'config' is no option"),
        ("[train]\nepochs = 3", "without a [section]"),
        ("epochs = 2.5", "epochs takes a whole number, not 2.5"),
        ("epochs = true", "epochs takes a whole number"),
        ("epochs = [1, 2]", "epochs takes a whole number"),
        ("balanced = 'no'", "balanced takes true or false"),
        ("augment = []", "augment takes one or more values"),
        ("schedule = 'step'", "one of plateau, cosine"),
        ("weight-decay = 1\nweight_decay = 2", "has both"),
        ("epochs: 3", "is no TOML"),
        ("epochs = 1\nepochs = 2", "is no TOML"),
    ],
)
def test_mistakes_are_named(cli, write, text, message):
    printed = cli("train", "--config", write(text), "--data", "a", "--out", "b", status=2)
    assert message in printed and "a.toml" in printed and printed.count("\n") == 1


def test_a_missing_file(cli, tmp_path):
    assert "absent.toml" in cli("train", "--config", tmp_path / "absent.toml", status=1)


def test_the_shipped_recipe_is_the_published_one():
    options = parsed(ROOT / "slurm/densenet121-nih.toml", "--data", "a", "--out", "b")
    published = {"epochs": 75, "warmup": 5, "global_batch_size": 1024, "weight_decay": 0.05}
    assert options.items() >= (published | {"optimizer": "adamw", "schedule": "cosine"}).items()
    assert options["learning_rate"] * 32**0.5 == pytest.approx(2.5e-4 * 1024 / 256, rel=1e-4)
    assert "randaugment=6" in options["augment"]
