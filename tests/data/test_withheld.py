"""What a command gets of a row. In each row, 9173 stands wherever the answer would be given away."""

import json

import pytest

from areal_bus.config.load import default_config
from areal_bus.data.dataset import DataSet
from areal_bus.data.prompts import Prompt
from areal_bus.data.withheld import column_notes, command_row
from tests.support.runs import write_rows

ASKED = [{"role": "user", "content": "why"}]
FINISHED = [*ASKED, {"role": "assistant", "content": "it is 9173"}]
CASES = [{"input": "1\n", "output": "9173\n"}]


@pytest.fixture
def read(tmp_path):
    def task_and_config(row, *settings):
        config = default_config(["rollout.command=cat", *settings])
        return DataSet(str(write_rows(tmp_path / "rows.jsonl", [row])), config)[0], config

    return task_and_config


def shown(task, config):
    return command_row(json.loads(task.columns_json), Prompt.from_json(task.prompt_json).content, config)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"Question": "why", "Final Answer": 9173, "Equation": "9172 + 1 = 9173"}, []),
        ({"problem": "why", "answer": "9173", "solution": "so 9173", "r1_solution_1": "9173"}, []),
        ({"prompt": ASKED, "reward_model": {"ground_truth": "9173"}, "extra_info": {"answer": "9173"}}, []),
        ({"prompt": ASKED, "reward_model": '{"ground_truth": "9173"}', "meta": "{'gold': 9173}"}, []),
        ({"problem": "why", "answer": "9173", "messages": FINISHED, "trace": json.dumps(FINISHED)}, []),
        ([{"from": "human", "value": "why"}, {"from": "assistant", "ground_truth": {"value": "9173"}}], []),
        ({"instruction": "why", "output": "9173"}, []),
        ({"input": "why", "target": "9173"}, []),
        ({"question": "why", "a": {"b": {"c": "9173"}}}, ["data.answer_key=a.b.c"]),
        ({"question": "why", "Result": "9173"}, ["data.answer_key=result"]),
        ({"question": "why", "checks": CASES, "code": "print(9173)"}, ["data.tests_key=checks"]),
        ({"text": "why", "test_list": ["assert f() == 9173"], "code": "def f(): return 9173"}, []),
        ({"question": "why", "public_tests": CASES, "private_tests": CASES, "solutions": ["9173"]}, []),
        ({"problem": "why", "verification_info": {"language": "python", "test_cases": CASES}}, []),
        ({"prompt": ASKED, "reward_model": {}, "extra_info": {"ground_truth": json.dumps(CASES)}}, []),
    ],
)
def test_no_layout_gives_the_answer_away_unless_a_setting_asks(read, row, settings):
    hidden = json.dumps(shown(*read(row, *settings)))
    assert "9173" not in hidden and "why" in hidden
    assert "9173" in json.dumps(shown(*read(row, *settings, "rollout.command_columns=all")))


def test_choices_keep_their_labels_and_do_not_show_which_is_right(read):
    choices = {"text": ["red", "blue"], "label": ["A", "B"]}
    row = shown(*read({"question": "why", "choices": choices, "answerKey": "B"}))
    assert row.keys() == {"question", "choices", "messages"} and row["choices"] == choices
    row = shown(
        *read({"question": "why", "distractor1": "red", "distractor2": "tan", "correct_answer": "blue"})
    )
    assert row.keys() == {"question", "messages"}


def test_what_the_task_needs_stays_as_it_is(read):
    row = {
        "question": '{"answer": "fill this in"}',
        "target": 24,
        "code": "a program to mend",
        "files": {"solution.py": "pass", "tests/test_a.py": "pass"},
        "test_command": "make",
        "tools": [{"name": "submit", "parameters": {"properties": {"answer": {"type": "string"}}}}],
    }
    assert shown(*read(row | {"answer": "4 * 6"})) == row | {
        "messages": [{"role": "user", "content": row["question"]}]
    }
    assert shown(*read({"prompt": FINISHED, "answer": "1"}, "data.prefill=true"))["prompt"] == FINISHED


def test_a_list_names_exactly_the_columns_and_a_misspelt_one_is_reported(read):
    given = read({"question": "why", "answer": "1", "id": 7}, "rollout.command_columns=[answer, qestion]")
    assert shown(*given) == {"answer": "1", "messages": ASKED}
    gets, warning = column_notes(*given)
    assert 'and not "question", "id"' in gets and '"qestion"' in warning
