"""Stored runs depend on these orders and seeds. A new case adds a line, and none ever changes."""

import json

import pytest

from tests import orders
from tests.support import ROOT

GOLDEN = json.loads((ROOT / "tests" / "golden_orders.json").read_text())


@pytest.mark.parametrize("name", orders.ORDERS)
def test_the_batches_are_the_released_ones(name, tmp_path):
    assert orders.digest(orders.build(name, tmp_path)) == GOLDEN.get(name)
