"""Measuring how each role spends its time, and naming the one that holds a run back."""

import re

import pytest

from areal_bus.config.load import read_config, setting_names
from areal_bus.schedule.bottleneck import verdict
from areal_bus.schedule.usage import RECENT_STEPS, Usage


@pytest.mark.parametrize(
    ("generator", "grading", "trainer", "bottleneck", "words"),
    [
        ({"generating": 0.95}, 0.9, {"training": 0.95}, "none", "both busy"),
        ({"generating": 0.9, "swapping": 0.1}, 0.1, {"training": 0.4}, "generator", "trainer waits 60%"),
        ({"generating": 0.3}, 0.1, {"training": 0.8, "saving": 0.2}, "trainer", "generators wait 70%"),
        ({"generating": 0.3}, 0.1, {"training": 0.2, "saving": 0.8}, "trainer", "faster disk"),
        ({"generating": 1.0}, 1.0, {"training": 0.5}, "reward", "reward.processes"),
        ({"generating": 0.2, "awaiting_rewards": 0.7}, 0.2, {"training": 0.2}, "reward", "max_concurrent"),
        ({"generating": 0.3, "evaluating": 0.7}, 0.1, {"training": 0.3}, "evaluation", "eval.every"),
        ({"generating": 1.0}, 0.8, {"training": 0.5}, "generator", "add generators"),
        ({"generating": 0.3, "fetching": 0.6}, 0.1, {"training": 0.3}, "weights", "network"),
        ({"generating": 0.5}, 0.1, {"training": 0.5}, "staleness", "each for the other"),
    ],
)
def test_each_verdict_names_settings_that_exist(generator, grading, trainer, bottleneck, words):
    shares = {"generator": generator, "reward": {"grading": grading}, "trainer": trainer}
    shares = {role: spent | {"idle": 1 - sum(spent.values())} for role, spent in shares.items()}
    found = verdict(shares, read_config("quickstart"))
    assert found.bottleneck == bottleneck and words in found.advice
    assert set(re.findall(r"[a-z]+\.[a-z_]+", found.advice)) <= set(setting_names())
    with_stuck_episodes = verdict(shares, read_config("quickstart"), stuck_episodes=True)
    if "staleness.max" in found.advice:
        assert "stuck" in with_stuck_episodes.advice and "staleness" not in str(with_stuck_episodes)
    else:
        assert with_stuck_episodes == found
    for setting, bound in {
        "staleness.max=null": "buffer.size",
        "buffer.size=4": "buffer.size",
        "buffer.size=8": "staleness.max and buffer.size",
        "buffer.size=9": "staleness.max",
    }.items():
        config = read_config("quickstart", ["staleness.max=1", "train.batch_size=4", setting])
        assert verdict(shares, config).advice == found.advice.replace("staleness.max", bound)


def test_shares_follow_a_change_and_a_long_runs_timeline_stays_short_and_whole():
    usage, total = Usage(), {"training": 0, "idle": 0}
    for second in range(20_001):
        usage.hear("one", "trainer", dict(total), second, is_typical=True)
        total["idle" if second < 20_000 - 100 * (RECENT_STEPS + 1) else "training"] += 1
        if not second % 100:
            usage.next_step()
    usage.leave("one")
    rows = usage.take_rows()
    assert usage.recent_shares() == ({"trainer": {"training": 1}}, {"one": {"training": 1}})
    assert len(rows) < 1200 and sum(sum(row["seconds"].values()) for row in rows) == 20_000
