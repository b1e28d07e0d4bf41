"""Plain distillation takes rows with no reference, and nothing else does."""

import pytest

from areal_bus import Config, UserError
from areal_bus.data.dataset import DataSet
from tests.support.runs import write_rows

BARE, WITH_A_REFERENCE = {"question": "Why?"}, {"question": "How many?", "answer": 7}


@pytest.fixture
def read(tmp_path):
    def read(*rows, held_out=False, data=None, reward="auto", **algorithm):
        config = Config(
            model="m",
            output="o",
            data={"train": str(write_rows(tmp_path / "rows.jsonl", rows)), **(data or {})},
            reward={"function": reward},
            teacher={"model": "t"},
            algorithm={"preset": "distill", **algorithm},
        )
        return DataSet(config.data.train, config, held_out)

    return read


def test_only_the_rows_with_no_reference_go_ungraded(read):
    tasks = read(WITH_A_REFERENCE, BARE, WITH_A_REFERENCE, BARE, data={"prompt_template": "Q: {prompt}"})
    assert [tasks[n].ungraded for n in range(4)] == [False, True, False, True]
    assert "Q: Why?" in tasks[1].prompt_json


@pytest.mark.parametrize(
    "settings",
    [{"held_out": True}, {"reward_weight": 0.5}, {"reward": "math"}, {"data": {"answer_key": "answer"}}],
    ids=str,
)
def test_a_reference_is_needed_where_the_reward_counts_or_was_asked_for(read, settings):
    with pytest.raises(UserError, match=r"line 2: no "):
        read(WITH_A_REFERENCE, BARE, **settings)


@pytest.mark.parametrize("row", [{"question": ""}, {"topic": "tides"}, BARE | {"tests": 5}], ids=str)
def test_other_faults_are_still_refused(read, row):
    with pytest.raises(UserError, match="line 2"):
        read(BARE, row)
