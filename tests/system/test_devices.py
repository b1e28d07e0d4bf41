"""Choosing among the visible GPUs."""

import pytest

from areal_bus import UserError
from areal_bus.system.devices import select_gpus


def test_gpus_count_within_those_that_are_visible():
    granted = ["4", "5", "6", "7"]
    assert select_gpus("0-3", granted) == granted
    assert select_gpus("3,0-1", granted) == ["7", "4", "5"]
    assert select_gpus("none", granted) == []
    for wanted in ("2-4", "3-1", "0,0", "a", ""):
        with pytest.raises(UserError, match="--gpus"):
            select_gpus(wanted, granted)
