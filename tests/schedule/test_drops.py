"""Ending a run that gets nothing to train on."""

import pytest

from areal_bus.records import Group
from areal_bus.schedule.drops import ConsecutiveDrops


@pytest.mark.parametrize(
    ("fate", "way_out"),
    [
        ("prompt_too_long", "rollout.max_prompt_tokens"),
        ("masked", "rollout.max_new_tokens"),
        ("no_signal", "algorithm.refill"),
        ("killed_workers", "why it died"),
        ("prompt_refused", "chat template"),
    ],
)
def test_only_drops_in_a_row_end_a_run_and_the_reason_names_the_way_out(fate, way_out):
    drops = ConsecutiveDrops(limit=3)
    *earlier, reason = (drops.note(Group(), outcome) for outcome in (fate, fate, None, fate, fate, fate))
    assert not any(earlier) and f"(3 {fate})" in reason and way_out in reason
