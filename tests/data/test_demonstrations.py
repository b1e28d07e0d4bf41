"""Rows for supervised training: which part is the prompt, and which is learned."""

import json
import math

import pytest

from areal_bus import Config
from areal_bus.data.dataset import DataSet
from areal_bus.data.prompts import Prompt
from areal_bus.errors import UserError
from tests.support.chats import said
from tests.support.runs import VOWELS, write_rows

ASKED, REPLY = said("user", "Why?"), said("assistant", "Because.")
GOOD = {"question": "Why?", "response": "Because."}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"hour": 1}}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, held_out=False, preset="sft", reward="auto", **data):
        file = str(write_rows(tmp_path / "rows.jsonl", rows))
        settings = {"algorithm": {"preset": preset}, "reward": {"function": reward}}
        return DataSet(
            file, Config(model="m", output="o", data={"train": file, **data}, **settings), held_out
        )

    return read


def parts(tasks):
    prompt = Prompt.from_json(tasks[0].prompt_json)
    return prompt.messages, list(prompt.replies)


@pytest.mark.parametrize(
    "row",
    [
        GOOD,
        {"Prompt": "Why?", "Response": "Because."},
        {"prompt": "Why?", "completion": "Because."},
        {"prompt": [ASKED], "completion": [REPLY]},
        {"prompt": json.dumps([ASKED]), "completion": json.dumps([REPLY])},
        {"messages": [ASKED], "response": REPLY},
        {"messages": [ASKED, REPLY]},
        {"prompt": "Why?", "messages": [ASKED, REPLY]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
        [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}],
        {"instruction": "Why?", "input": "", "output": "Because."},
        {"input": "Why?", "output": "Because."},
        GOOD | {"answer": "7"},
        GOOD | {"answer": None},
    ],
    ids=str,
)
def test_the_usual_layouts_give_the_same_prompt_and_reply(read, row):
    assert parts(read(row, row)) == ([ASKED], [REPLY])


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("answer", {"question": "Why?", "answer": "Because.", "response": "No."}),
        ("chosen", {"prompt": "Why?", "chosen": [ASKED, REPLY]}),
        ("best.text", {"prompt": "Why?", "best": {"text": "Because."}}),
        ("context", {"prompt": "Why?", "context": "Because."}),
    ],
)
def test_any_column_can_be_named_as_the_response(read, key, row):
    assert parts(read(row, response_key=key)) == ([ASKED], [REPLY])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which?", "choices": ["red", "green"], "answer": "B"},
        {"prompt": "Write f.", "tests": ["assert f(1) == 2"]},
        {"instruction": "Add them.", "input": "1 and 2", "answer": "3"},
        {"question": "Who?", "context": "It was the cook who did it.", "answer": "cook"},
    ],
    ids=str,
)
@pytest.mark.parametrize("data", [{}, {"system_prompt": "Be brief.", "prompt_template": "Q: {prompt}"}])
def test_the_prompt_is_the_one_that_rl_makes_of_the_row(read, row, data):
    row = row | {"response": "SECRET"}
    messages, replies = parts(read(row, **data))
    assert messages == parts(read(row, preset="grpo", **data))[0]
    assert "SECRET" not in str(messages) and replies == [said("assistant", "SECRET")]


def test_a_chat_is_cut_at_its_first_reply_and_a_prompt_is_kept_whole(read):
    later = [said("assistant", "", tool_calls=[CALL]), said("tool", "High."), REPLY]
    greeted = [said("system", "Be brief."), said("assistant", "Hello."), ASKED]
    assert parts(read({"messages": greeted + later})) == (greeted, later)
    assert parts(read({"prompt": [ASKED, REPLY, ASKED], "response": 7})) == (
        [ASKED, REPLY, ASKED],
        [said("assistant", "7")],
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?"}, 'no response to learn from.*add "response"'),
        ({"question": "Why?", "answer": "7"}, "set data.response_key=answer"),
        ({"response": "Because."}, 'no prompt. The columns are "response"'),
        ({"question": "", "response": "Because."}, '"question" is empty'),
        *((GOOD | {"response": blank}, '"response" is empty') for blank in ("", " \n", None, [], math.nan)),
        ({"text": "Why? Because."}, 'needs both a prompt and a response, and its only column is "text"'),
        ({"messages": [ASKED, said("assistant", None)]}, 'each with a "role" and text'),
        *((GOOD | {"response": odd}, '"response" must be text') for odd in (["a", "b"], {"a": 1}, True)),
        (GOOD | {"response": "\ud83d"}, "surrogate"),
        (GOOD | {"response": [REPLY, ASKED]}, 'ends with a "user" message'),
        ({"messages": [ASKED]}, 'ends with a "user" message'),
        ({"messages": [ASKED, REPLY, ASKED]}, 'ends with a "user" message'),
        ({"messages": [REPLY]}, "no message of the assistant's that follows a question"),
        ({"messages": [ASKED, said("assistant", ""), ASKED, REPLY]}, "an empty message"),
        ({"messages": [ASKED, REPLY | {"weight": 0}]}, "nothing to learn"),
        ({"messages": [ASKED, REPLY | {"weight": 0.5}]}, "neither 0 nor 1"),
    ],
    ids=lambda value: ascii(value)[:60],
)
def test_a_bad_row_is_refused_with_its_line_or_skipped_and_counted(read, row, message):
    with pytest.raises(UserError, match=f"line 3.*{message}"):
        read(GOOD, GOOD, row)
    tasks = read(GOOD, GOOD, row, bad_rows="skip")
    assert tasks.left_out == [2] and any("1 of 3 rows are skipped" in note for note in tasks.notes)


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("reward", ["auto", VOWELS])
def test_a_template_cannot_put_the_response_in_the_prompt(read, held_out, reward):
    with pytest.raises(UserError, match="would put the response in the prompt"):
        read(GOOD | {"answer": "7"}, held_out=held_out, reward=reward, prompt_template="{prompt} {response}")


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"question": "Why?"}, [ASKED]),
        (GOOD, [ASKED]),
        ({"messages": [ASKED, REPLY, ASKED, REPLY]}, [ASKED, REPLY, ASKED]),
        ({"messages": [ASKED, said("assistant", "", tool_calls=[CALL]), said("tool", "x"), REPLY]}, [ASKED]),
    ],
)
def test_a_held_out_row_is_generated_if_it_has_a_reference_or_the_reward_is_the_users(read, row, asked):
    graded = read(row | {"answer": "7"}, held_out=True)
    assert parts(graded) == (asked, []) and json.loads(graded[0].columns_json)["answer"] == "7"
    by_the_user = read(row, held_out=True, reward=VOWELS)
    assert parts(by_the_user) == (asked, []) and json.loads(by_the_user[0].columns_json) == row


@pytest.mark.parametrize(
    "row", [GOOD, {"messages": [ASKED, REPLY]}, {"instruction": "Why?", "output": "Because."}]
)
def test_a_held_out_row_with_only_a_reply_keeps_it_for_the_loss(read, row):
    assert parts(read(row, held_out=True)) == ([ASKED], [REPLY])


@pytest.mark.parametrize(
    ("row", "message"), [({"question": "Why?"}, "no answer"), (GOOD | {"answer": ""}, "must hold an answer")]
)
def test_a_held_out_row_with_a_missing_reference_is_still_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read(row, held_out=True)


def test_the_response_cannot_be_the_prompt_too(read):
    with pytest.raises(UserError, match="both the prompt and the response"):
        read(GOOD, response_key="question")


def test_a_question_is_the_same_in_a_chat_and_in_a_held_out_set(read):
    held_out = read({"question": "Why?", "answer": "7"}, held_out=True)
    assert read({"messages": [ASKED, REPLY]}).statement(0) == held_out.statement(0) == "Why?"


@pytest.mark.parametrize("place", [1, 3])
def test_a_reply_under_a_misspelt_role_is_pointed_out(read, place):
    chat = [ASKED, REPLY] * 3
    assert not read({"messages": chat}).notes
    chat[place] = REPLY | {"role": "assistent"}
    (note,) = read({"messages": chat}).notes
    assert 'line 1: a message with the role "assistent" is not learned' in note
