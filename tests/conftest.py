import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["TFPIPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """An image folder and its label table."""
    from tfpipe.chexnet import phantoms

    return phantoms.draw(tmp_path_factory.mktemp("phantoms"), 120, 48)


@pytest.fixture(scope="session")
def converted(phantoms, tmp_path_factory):
    from tfpipe import chexnet

    out = tmp_path_factory.mktemp("converted")
    chexnet.convert(*phantoms, out, size=32, shards=3)
    return out


@pytest.fixture
def cli(capsys):
    """Runs a `tfpipe` command in this process, and returns what it printed."""
    from tfpipe.cli import main

    def call(*arguments, status=0):
        result = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert result == status, printed
        return printed.out + printed.err

    return call
