import pytest

from tfpipe import chexnet


@pytest.fixture(scope="session")
def trained(converted, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = {"model": "small", "global_batch_size": 16, "class_weights": True, "profile": True}
    chexnet.train(converted, out, epochs=3, **options)
    return out
