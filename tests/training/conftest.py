import numpy as np
import pytest

from tests.support import example, write_records


@pytest.fixture(scope="session")
def points(tmp_path_factory):
    """With batches of 8, the last has 3 real rows: all of a second rank's are filler."""
    folder, random = tmp_path_factory.mktemp("points"), np.random.default_rng(0)
    for name, count in (("train", 43), ("val", 19)):
        x = random.normal(size=(count, 4))
        write_records(folder / name, [example(x=row, y=float(row.sum() > 0)) for row in x])
    return folder
