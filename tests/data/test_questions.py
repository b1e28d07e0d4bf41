"""Everything that belongs in a prompt reaches it, from columns and from chats."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from areal_bus import UserError
from areal_bus.data.prompts import Prompt
from tests.support.data_files import from_rows, question_of, read, save, shown

ASKED = {"role": "user", "content": "How many?"}
TOOL = {
    "type": "function",
    "function": {"name": "count", "parameters": {"properties": {"of": {"type": "string"}}}},
}
CALL = {"type": "function", "function": {"name": "count", "arguments": {"of": "figs"}}}
WITH_A_CALL = [
    ASKED,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "8"},
]


@pytest.mark.parametrize(
    "row",
    [
        {"Body": "I have 8.", "Question": "How many?", "Equation": "8", "Answer": 8},
        {"context": "I have 8.", "question": "How many?", "answer": 8},
        {"passage": ["I have 8."], "query": "How many?", "answer": 8},
        {"instruction": "I have 8.", "input": "How many?", "output": "8"},
        {"instruction": "I have 8.\n\nHow many?", "input": "", "output": "8"},
        {"input": "I have 8.\n\nHow many?", "target": 8},
        {"body": "I have 8.", "question": "I have 8.\n\nHow many?", "answer": 8},
        {"body": "I have 8.\n\nHow many?", "question": "How many?", "answer": 8},
        {"context": "I have 8.", "messages": [ASKED], "answer": 8},
        {"context": 4096, "body": None, "images": [], "question": "I have 8.\n\nHow many?", "answer": 8},
    ],
)
def test_the_parts_of_a_question_are_joined_once(row, tmp_path):
    assert shown(tmp_path, row) == {
        "messages": [ASKED | {"content": "I have 8.\n\nHow many?"}],
        "answer": "8",
    }


def test_a_later_row_is_not_taken_for_plain_because_the_first_had_a_blank_part(tmp_path):
    rows = [{"body": body, "question": "How many?", "answer": 8} for body in ("", "I have 8.")]
    (note,) = from_rows(tmp_path, rows).notes
    assert 'line 2: the prompt includes "body"' in note


def test_a_template_or_a_setting_takes_a_part_out_of_our_hands(tmp_path):
    row = {"body": "I have 8.", "question": "How many?", "answer": 8}
    assert question_of(tmp_path, row, "data.prompt_template={prompt} ({body})") == "How many? (I have 8.)"
    assert question_of(tmp_path, row, "data.not_in_prompt=[Body]") == "How many?"


def test_a_part_that_cannot_be_added_to_a_templated_prompt_is_named(tmp_path):
    prompt = "<|im_start|>user\nHow many?<|im_end|>\n<|im_start|>assistant\n"
    tasks = from_rows(tmp_path, [{"context": "I have 8.", "prompt": prompt, "answer": 8}])
    assert json.loads(tasks[0].prompt_json) == prompt
    assert 'the prompt lacks "context"' in tasks.notes[0] and tasks.unread_columns == ["context"]


def test_a_system_column_is_the_system_message(tmp_path):
    row = {"system": "Be brief.", "question": "How many?", "answer": 8}
    assert shown(tmp_path, row)["messages"] == [{"role": "system", "content": "Be brief."}, ASKED]
    assert shown(tmp_path, row, "data.system_prompt=Think.")["messages"][0]["content"] == "Think."


@pytest.mark.parametrize(
    "chat",
    [
        [ASKED, WITH_A_CALL[1] | {"content": None}, WITH_A_CALL[2] | {"tool_calls": None, "name": None}],
        [
            {
                "role": "user",
                "content": [{"type": "text", "text": "How "}, {"type": "input_text", "text": "many?"}],
            },
            {
                "role": "assistant",
                "tool_calls": [CALL | {"function": {"name": "count", "arguments": '{"of": "figs"}'}}],
            },
            WITH_A_CALL[2],
        ],
        [
            {"from": "human", "value": "How many?"},
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": "8"},
        ],
        json.dumps(WITH_A_CALL),
        repr(WITH_A_CALL).replace("}, {'role'", "}\n {'role'"),
    ],
    ids=["nulls", "parts", "from and value", "JSON", "NumPy"],
)
def test_a_chat_reads_the_same_in_every_form(chat, tmp_path):
    assert shown(tmp_path, {"conversations": chat, "answer": 8})["messages"] == WITH_A_CALL


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_row_may_be_a_bare_dialogue(name, tmp_path):
    dialogue = [
        {"from": "human", "value": "How many?"},
        {"from": "assistant", "ground_truth": {"value": "8"}},
    ]
    for text in (json.dumps([dialogue] * 2), f"{json.dumps(dialogue)}\n" * 2):
        assert read(save(tmp_path / name, text)) == [{"messages": [ASKED], "answer": "8"}] * 2


def test_a_finished_chat_gives_way_to_the_question_unless_it_is_a_prefill(tmp_path):
    chat = [ASKED, {"role": "assistant", "content": "<think>"}]
    row = {"problem": "How many?", "messages": chat, "answer": 8}
    assert shown(tmp_path, row)["messages"] == [ASKED]
    assert shown(tmp_path, row, "data.prefill=true")["messages"] == chat


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
        {"prompt": [{"role": "user", "content": "<image> How many?"}], "images": [{"path": "a.png"}]},
        {"question": "How many?", "image": "a.png"},
    ],
)
def test_an_image_that_is_not_there_is_refused(row, tmp_path):
    with pytest.raises(UserError, match=r"line 1: .* is missing: there is no .*a\.png"):
        shown(tmp_path, row | {"answer": 8})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]}]},
        {"question": "How many?", "audio": "a.wav"},
        {"question": "How many?", "videos": ["a.mp4"]},
    ],
)
def test_sound_and_video_are_refused(row, tmp_path):
    with pytest.raises(UserError, match="nly text and images can be trained on"):
        shown(tmp_path, row | {"answer": 8})


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [json.dumps(TOOL)], TOOL])
def test_tools_go_with_the_prompt(tools, tmp_path):
    tasks = from_rows(tmp_path, [{"question": "How many?", "tools": tools, "answer": 8}])
    assert Prompt.from_json(tasks[0].prompt_json).tools == [TOOL]


def test_a_tool_does_not_get_the_parameters_that_parquet_lends_it(tmp_path):
    other = json.loads(json.dumps(TOOL).replace('"of"', '"in"'))
    rows = [{"question": "How many?", "tools": [tool], "answer": 8} for tool in (TOOL, other)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [task["tools"] for task in read(tmp_path / "a.parquet")] == [[TOOL], [other]]


def test_the_columns_that_nothing_reads_are_named(tmp_path):
    rows = [
        {"id": 1, "question": "How many?", "hint": "8", "unit": "cm", "reward_model": {"ground_truth": 8}},
        {
            "text": "Add.",
            "test_list": ["assert add(1) == 1"],
            "code": "def add(a): return a",
            "unit": "",
            "url": "",
        },
        {"question": "How many?", "answer": 8, "tools": ["python"], "unit": "cm"},
    ]
    tasks = from_rows(tmp_path, rows, "data.prompt_template={prompt} In {unit}.")
    assert tasks.unread_columns == ["id", "hint", "url", "tools"]


def test_a_question_that_the_prompt_lacks_is_pointed_out(tmp_path):
    row = {"prompt": "Solve this.", "question": "How many?", "answer": 8}
    assert 'lacks "question"' in from_rows(tmp_path, [row]).notes[0]
    assert not from_rows(tmp_path, [row | {"prompt": "Solve this. How many?"}]).notes


def test_an_unknown_speaker_is_refused_because_a_template_may_drop_its_words(tmp_path):
    with pytest.raises(UserError, match='is from "alice"'):
        shown(tmp_path, {"conversations": [{"from": "Alice", "value": "How many?"}], "answer": 8})


def test_an_input_is_added_even_if_the_instruction_happens_to_hold_it(tmp_path):
    assert question_of(tmp_path, {"instruction": "Multiply by 2", "input": "2", "output": 4}).endswith(
        "\n\n2"
    )
    assert question_of(tmp_path, {"prompt": "Make 3 of 1 and 2", "input": [1, 2], "answer": 3}).endswith(
        "and 2"
    )
