import pytest
from PIL import Image

from tests.support import PYTHON, run
from tfpipe import chexnet


def test_the_command_draws_labelled_images(cli, tmp_path):
    drawn = []
    for seed in (0, 1, 0):
        said = cli("phantoms", "--out", tmp_path, "--count", 5, "--size", 16, "--seed", seed)
        drawn.append({path.name: path.read_bytes() for path in tmp_path.glob("images/*")})
    assert drawn[0] == drawn[2] != drawn[1]
    assert "synthetic" in said and f"{tmp_path}/images" in said and f"{tmp_path}/labels.csv" in said
    examples = chexnet.read_labels(tmp_path / "labels.csv").examples
    assert [example.patient for example in examples] == ["0", "0", "1", "1", "2"]
    assert {example.image for example in examples} == drawn[0].keys()
    with Image.open(tmp_path / "images" / examples[0].image) as image:
        assert (image.mode, image.size) == ("L", (16, 16))


@pytest.mark.system
def test_the_command_does_not_import_tensorflow(tmp_path):
    code = "import sys, tfpipe.cli; sys.exit(tfpipe.cli.main() or 'tensorflow' in sys.modules)"
    run([PYTHON, "-c", code, "phantoms", "--out", tmp_path, "--count", 1])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--count=0", "count must be"),
        ("--size=0", "size must be"),
        ("--size=5000", "at most 4096"),
        ("--seed=-1", "seed must be"),
        ("--out=s3://bucket/phantoms", "local folder"),
    ],
)
def test_a_wrong_argument_writes_nothing(cli, tmp_path, monkeypatch, option, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli("phantoms", "--out", "drawn", option, status=2)
    assert not list(tmp_path.iterdir())


def test_a_users_label_table_is_kept(cli, tmp_path):
    (table := tmp_path / "labels.csv").write_text("image,Mass\na.png,1\n")
    assert "would be lost" in cli("phantoms", "--out", tmp_path, status=2)
    assert table.read_text() == "image,Mass\na.png,1\n"
