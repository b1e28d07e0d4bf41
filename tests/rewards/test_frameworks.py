"""Rewards written for TRL, verl and AReaL, called as those call them."""

import asyncio
import functools
import json
import math
import runpy

import numpy as np
import pytest

from areal_bus.config.load import default_config
from areal_bus.data.references import BadRow
from areal_bus.events import Details, Grade, Mark
from areal_bus.records import Answer, pack_ids
from areal_bus.rewards.frameworks import Attempt, UsersReward
from areal_bus.rewards.marks import total
from tests.support.graders import running_pool
from tests.support.runs import read_rows, write_rows

ROW = {"prompt": "why", "answer": "7", "level": 4, "unit": "m"}
TRLS_OWN = """
from functools import partial
from trl import rewards
from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward

get_cosine_scaled_reward = rewards.get_cosine_scaled_reward(max_len=12)
get_repetition_penalty_reward = rewards.get_repetition_penalty_reward(ngram_size=2)
get_soft_overlong_punishment = rewards.get_soft_overlong_punishment(10, 6)
other_delimiter = partial(reasoning_accuracy_reward, reasoning_delimiters=["so"])
"""


def marks_of(function, responses=("abc",), row=ROW, settings=(), details=None):
    details = details or Details(whole_text="abc<end>")
    attempts = [Attempt(response, row, "q:why", [1], [2, 3], False, details) for response in responses]
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(
            UsersReward("mine", function, default_config(list(settings))).marks(attempts)
        )
    finally:
        loop.close()


def arguments_of(parameters, row=ROW):
    """What a function with these parameters is called with."""
    scope = {"seen": []}
    exec(f"def reward({parameters}):\n seen.append(locals())\n return 1", scope)
    marks_of(scope["reward"], row=row)
    return scope["seen"][0]


@pytest.mark.parametrize(
    "parameters",
    [
        "prompt, completions, prompt_ids, completion_ids, answer, **kwargs",
        "prompt, completions, input_tokens, output_tokens, answer, **kwargs",
        "prompt, completion, input_tokens=None, output_tokens=None, answer=None",
        "prompt_str, completions, prompt_ids, completion_ids, answer",
        "prompts, completions, prompt_ids, completion_ids, answer, **kwargs",
        "query, output, query_ids, output_ids, answer, **data",
        "question, response, prompt_ids=None, response_ids=None, answer=None",
        "p, c, a, b, /, *, answer",
        "_, text, __, ___, answer, **kwargs",
    ],
)
def test_areals_rewards_are_called_by_position_whatever_their_names(parameters):
    arguments = arguments_of(parameters)
    assert list(arguments.values())[:5] == ["q:why", "abc<end>", [1], [2, 3], "7"]


@pytest.mark.parametrize(
    ("parameters", "columns"),
    [
        ("question, answer, prompt_ids, answer_ids", []),
        ("query, output, prompt_ids, completion_ids", ["output"]),
        ("query, output, prompt_ids, completion_ids", ["prompt_ids", "completion_ids"]),
        ("prompt_str, completions, prompt_ids, completion_ids", ["prompt_ids", "completion_ids"]),
    ],
)
def test_areals_rewards_may_share_some_names_with_columns(parameters, columns):
    arguments = arguments_of(parameters, ROW | dict.fromkeys(columns, "a column"))
    assert list(arguments.values()) == ["q:why", "abc<end>", [1], [2, 3]]


def test_a_trl_reward_with_optional_ids_is_not_taken_for_areals():
    arguments = arguments_of("prompts, completions, prompt_ids=None, completion_ids=None")
    assert list(arguments.values()) == [["why"], ["abc"], None, [[2, 3]]]


@pytest.mark.parametrize("parameters", ["prompt, completions, *ids, answer", "p, c, *ids, answer, **kwargs"])
def test_areals_rewards_may_gather_the_ids(parameters):
    assert arguments_of(parameters)["ids"] == ([1], [2, 3])


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("text, answer, Level, unit", ["abc", "7", 4, "m"]),
        ("text, a=1, b=2, c=3", ["abc", 1, 2, 3]),
        ("text, prompt, a=1, b=2", ["abc", "why", 1, 2]),
        ("text, answer, input_ids=None, output_ids=None", ["abc", "7", None, None]),
        ("text, scale=1, input_ids=None, output_ids=None", ["abc", 1, None, None]),
        ("response, completion_ids=None", ["abc", None]),
        ("prompt, response, answer, level", ["q:why", "abc", "7", 4]),
        ("prompt, completion, min_tokens=1, max_tokens=9", ["q:why", "abc", 1, 9]),
        ("*given, **row", [("abc",), ROW]),
    ],
)
def test_our_own_signatures_are_not_taken_for_another_frameworks(parameters, expected):
    assert list(arguments_of(parameters).values()) == expected


@pytest.mark.parametrize(
    "parameters",
    [
        "response, a, b, c",
        "text, answer, a, b",
        "text, a, b=1, c=2",
        "text, a, b, level",
        "prompt, completions, ground_truth, rubric",
        "prompts, completions, a, b, **kwargs",
        "rubric, completions, completion_ids, trainer_state",
    ],
)
def test_a_missing_column_is_an_error_and_never_filled_with_ids(parameters):
    with pytest.raises(BadRow, match="missing a required argument"):
        arguments_of(parameters)


def test_a_trl_reward_gets_trls_arguments_and_may_change_them():
    seen, chat = {}, [{"role": "user", "content": "why"}]

    def reward(**given):
        seen.update(given)
        given["prompts"][0].append("changed")
        return [0, 1]

    row = {"prompt": chat, "completion": "a worked example", "level": 4}
    assert [mark.score for mark in marks_of(reward, ["a", "b"], row, ["train.steps=9"])] == [0, 1]
    state = seen.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (0, 9)
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert len(chat) == 1 and seen == {
        "prompts": [[*chat, "changed"], chat],
        "completions": [[{"role": "assistant", "content": text}] for text in "ab"],
        "completion_ids": [[2, 3], [2, 3]],
        "level": [4, 4],
    }


def test_a_trl_rewards_prompts_hold_the_question_and_no_solution():
    asked = [{"role": "user", "content": "why"}]
    finished = {"problem": "why", "messages": [*asked, {"role": "assistant", "content": "because"}]}
    assert arguments_of("prompts, completions", finished)["prompts"] == [asked]
    assert arguments_of("prompts, completions", {"instruction": "why"})["prompts"] == ["why"]


def test_a_trl_reward_that_reads_text_as_messages_is_told_the_way_out():
    with pytest.raises(TypeError, match=r"string indices(?s:.*)store the prompts as chats"):
        marks_of(lambda completions: [len(chat[0]["content"]) for chat in completions])


def test_a_trl_reward_may_be_any_callable_and_return_any_sequence():
    class Later:
        async def __call__(self, completions, **_):
            return np.array([len(text) for text in completions])

    def scaled(scale, completions, offset=0, **_):
        return (scale * len(text) + offset for text in completions)

    for function, scores in ((Later(), [1, 2]), (functools.partial(scaled, 3, offset=1), [4, 7])):
        assert [mark.score for mark in marks_of(function, ["a", "bb"])] == scores


def test_a_trl_reward_gets_the_message_that_the_tokenizer_parsed():
    message, seen = {"role": "assistant", "reasoning_content": "hm", "content": "7"}, []
    details = Details(plain_text="hm7", message_json=json.dumps(message))
    for prompt in ([{"role": "user", "content": "why"}], "why"):
        marks_of(lambda completions: [seen.extend(completions)], row={"prompt": prompt}, details=details)
    assert seen == [[message], "hm7"]


def test_a_bad_value_spoils_one_answer_and_a_bad_length_the_group():
    good, none, nan, *bad = marks_of(lambda completions: [1, None, math.nan, math.inf, "1"], "abcde")
    assert [mark.score for mark in (good, none, nan)] == [1, None, None]
    assert len(bad) == 2 and all("not a finite number" in str(error) for error in bad)
    for result in ([], [1, 2, 3], 1.0, "ab", {0: 1, 1: 1}):
        marks = marks_of(lambda completions, result=result: result, "ab")
        assert ["not a list of 2" in str(error) for error in marks] == [True, True]


def test_a_trl_reward_written_for_lists_of_one_still_scores_each_answer():
    with pytest.warns(UserWarning, match="mine gave one score for a group"):
        marks = marks_of(lambda completions: [len(completions[0])], ["a", "bb"])
    assert [mark.score for mark in marks] == [1, 2]


def test_a_wild_guess_that_is_logged_costs_no_score_and_is_left_out_of_the_means():
    (mark,) = marks_of(lambda response: {"score": 1, "near": 7, "far": -1e308, "endless": 9**9999})
    assert (mark.score, mark.logged["near"], mark.logged["far"]) == (1, 7, "-1e+308")
    assert isinstance(mark.logged["endless"], str)


def test_verls_rewards_get_what_verl_adds_to_extra_info():
    row = {"data_source": "mine", "reward_model": {"ground_truth": 7}, "extra_info": {"index": 3}}
    extra_info = {"index": 3, "num_turns": 2, "rollout_reward_scores": {}}
    single = arguments_of("data_source, solution_str, ground_truth, extra_info", row)
    assert list(single.values()) == ["mine", "abc", 7, extra_info]
    batched = arguments_of("data_sources, solution_strs, ground_truths, extra_infos", row)
    assert list(batched.values()) == [[value] for value in single.values()]


@pytest.mark.parametrize(
    ("marks", "counted"),
    [
        ({"a.py:verl": (-1, 0)}, 0),
        ({"a.py:plain": (-1, None)}, -1),
        ({"a.py:length": (-0.2, None), "a.py:verl": (-1, 1)}, 1),
        ({"a.py:solved": (1, None), "a.py:length": (-0.2, None)}, 1),
        ({"math": (0, None), "a.py:verl": (1, 1)}, 0),
    ],
)
def test_an_evaluation_counts_acc_where_a_reward_gives_it_and_else_the_first_reward(marks, counted):
    config = default_config([f"reward.function={json.dumps(list(marks))}"]).reward
    named = {spec.split(":")[-1]: Mark(score=score, accuracy=acc) for spec, (score, acc) in marks.items()}
    score = total(config, "", named)
    answer = Answer.of([1], [0], [0], score.reward, parts=score.parts)
    assert Answer.model_validate(answer.model_dump() | {"accuracy": score.accuracy}).score == counted
    assert answer.model_dump().keys().isdisjoint({"accuracy", "logged"})  # stored as it always was


@pytest.mark.slow
async def test_all_of_trls_own_rewards_give_what_they_give_when_called_directly(tmp_path):
    from trl import rewards

    (file := tmp_path / "theirs.py").write_text(TRLS_OWN)
    functions = runpy.run_path(str(file))
    names = [name for name in rewards.__all__ if not name.endswith("_rewards")] + ["other_delimiter"]
    config = default_config([f"reward.function={json.dumps([f'{file}:{name}' for name in names])}"])
    texts = [
        "<think>so</think>\\boxed{\\frac{1}{2}}",
        "<think>\\boxed{\\frac{1}{2}}",
        "so \\boxed{3}",
        "so \\boxed{0.5}",
    ]
    ids = [[1, 2, 3], [1, 2] * 4, [5] * 11, [1, 2, 3, 1, 2, 4]]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    chat = [{"role": "user", "content": "?"}]
    async with running_pool(config) as pool:
        for prompt, solution in ((chat, "$\\frac{1}{2}$"), ("plain text", "$3$"), (chat, "")):
            row = json.dumps({"prompt": prompt, "solution": solution})
            scores = await pool.grade_group(
                [
                    Grade(key="", response=text, columns_json=row, raw_response_ids=pack_ids(tokens))
                    for text, tokens in zip(texts, ids, strict=True)
                ]
            )
            for name in names:
                direct = functions[name](completions=completions, completion_ids=ids, solution=[solution] * 4)
                assert [score.parts.get(name) for score in scores] == direct, name
                assert len(set(direct)) > 1 or solution != "$\\frac{1}{2}$", name
    assert [score.logged["accuracy_reward/gold_parsed"] for score in scores] == ["[unparseable]"] * 4


GROUPED = """
import os, time

def rank(completions, label, **_):
    return [sorted(completions).index(text) + tag for text, tag in zip(completions, label)]
def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": len(solution_strs), "acc": text == "a"} for text in solution_strs]
def length(completion_ids, **_): return [len(ids) for ids in completion_ids]
def troubled(completions, trouble, log_extra):
    log_extra("note", ["x" * 999] * len(completions))
    if trouble[0] == "hang": time.sleep(99)
    if trouble[0] == "die": os._exit(1)
    return [1 / (trouble[0] != "raise")] * len(completions)
def areal(query, output, query_ids, output_ids, level): return 0
"""


def test_grade_takes_neighbouring_rows_with_one_prompt_as_a_group(command, tmp_path):
    (file := tmp_path / "theirs.py").write_text(GROUPED)
    given = [("p", "c", 0), ("p", "a", 10), ("p", "b", 0), ("q", "z", 0), ("q", "y", 0), ("p", "d", 0)]
    rows = [{"prompt": prompt, "response": text, "label": label} for prompt, text, label in given]
    rows[0]["completion_ids"] = [4, 5]
    mix = json.dumps([f"{file}:{name}" for name in ("rank", "batched", "length")])
    grade = command("grade", write_rows(tmp_path / "rows.jsonl", rows), "--reward", mix)
    graded = read_rows(grade.succeed())
    assert [row["rewards"]["rank"] for row in graded] == [2, 10, 1, 1, 0, 0]
    assert [row["rewards"]["batched"] for row in graded] == [3, 3, 3, 2, 2, 1]
    assert [row["logged"]["batched/acc"] for row in graded] == [row["response"] == "a" for row in rows]
    assert graded[0]["rewards"]["length"] == 2 and "empty token ids" in grade.err


@pytest.mark.slow
async def test_a_group_has_the_time_of_all_its_answers_and_its_failure_costs_no_other_group(tmp_path):
    (file := tmp_path / "theirs.py").write_text(GROUPED)
    config = default_config([f"reward.function=[{file}:troubled, {file}:areal]", "reward.timeout_s=0.5"])
    async with running_pool(config) as pool:

        async def grade(trouble, answers):
            row = json.dumps({"trouble": trouble, "level": 1, "other": 2})
            return await pool.grade_group([Grade(key="", response="a", columns_json=row)] * answers)

        for trouble, words in {"raise": "ZeroDivision", "die": "died", "hang": "group's 2 answers"}.items():
            assert [words in score.error for score in await grade(trouble, 2)] == [True, True]
        assert [score.reward for score in await grade("none", 200)] == [1] * 200  # a reply of 100 kB
        described = await pool.describe('{"trouble": 0, "level": 1, "other": 2}')
    assert [tuple(reward)[:5] for reward in described] == [
        ("troubled", "TRL", True, ["trouble"], False),
        ("areal", "AReaL", False, ["level"], False),
    ]
