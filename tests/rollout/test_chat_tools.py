"""`episode.use_tools`, and a task's own prompt in `episode.chat`."""

import asyncio
import json
import sys
import threading
from bdb import BdbQuit
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from transformers.utils import get_json_schema

from areal_bus.events import Generate
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.function_tool import FunctionTool
from areal_bus.rollout.groups import roll_out
from tests.support.chats import ChatModel, said, template
from tests.support.speakers import Speaker, tool


def add(first: int, second: int = 0) -> int:
    """Add two numbers.

    Args:
        first: One.
        second: The other.
    """
    return first + second


@dataclass
class Place:
    x: int


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("model"), template("smollm2"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("model"), template("qwen2_5"), adds_start=True)


async def play(model, workflow, *turns, prompt="Why?", columns=None, max_turns=4, **settings):
    """A turn is text or a list of calls. Returns the answer, what the workflow returned, and the contexts."""
    speaker, returned = Speaker(model, **settings), []
    for turn in turns:
        speaker.will_say(turn) if isinstance(turn, str) else speaker.will_say(calls=turn)

    async def keeping(episode):
        returned.append(await workflow(episode))
        return 1.0

    limits = {
        "workflow": "my.py:own",
        "max_turns": max_turns,
        "max_new_tokens": 2000,
        "max_prompt_tokens": 2000,
    }
    config = speaker.config.model_copy(update={"rollout": speaker.config.rollout.model_copy(update=limits)})
    work = Generate(lease="a", task=model.task(prompt, columns, **settings), answers=1, evaluation=False)
    done = await roll_out(RolloutServices(config, speaker, speaker.chat, keeping, 8192, None), work)
    return done.group.answers[0], returned[0] if returned else None, [context for context, _ in speaker.turns]


async def test_the_plain_format_is_as_documented_and_its_turns_make_one_path(smol):
    calls = [("add", {"first": 1, "second": 2}), ("add", {"first": "4"})]
    answer, text, contexts = await play(smol, lambda episode: episode.use_tools([add]), calls, "It is 7.")
    assert (text, answer.branches, answer.truncated) == ("It is 7.", [], False)
    assert smol.tokenizer.decode(contexts[1]).partition("<|im_start|>user\n")[2] == (
        f"You can call these tools:\n{json.dumps(get_json_schema(add))}\nTo call one, write:\n"
        '<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>\n\nWhy?<|im_end|>\n'
        "<|im_start|>assistant\n"
        '<tool_call>\n{"name":"add","arguments":{"first":1,"second":2}}\n</tool_call>\n'
        '<tool_call>\n{"name":"add","arguments":{"first":"4"}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        "<tool_response>\n3\n</tool_response>\n<tool_response>\n4\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


async def test_a_template_with_tools_renders_them_as_transformers_would(qwen):
    messages = [said("user", "Mine?")]
    _, _, contexts = await play(
        qwen, lambda episode: episode.use_tools([add], messages), [("add", {"first": 1})], "1"
    )
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert contexts[0] == qwen.ids(qwen.rendered(messages[:1], tools=[add]))
    seen, expected = qwen.tokenizer.decode(contexts[1]), qwen.rendered(messages[:3], tools=[add])
    assert seen.replace(" ", "") == expected.replace(" ", "")


async def test_parallel_calls_run_at_once_and_their_results_keep_their_order(qwen):
    both_run, last_has_run, messages = threading.Barrier(2, timeout=30), asyncio.Event(), [said("user", "?")]

    async def first():
        await last_has_run.wait()
        return "first"

    def blocking(name):
        both_run.wait()
        return name

    async def last():
        last_has_run.set()
        return "last"

    calls = [
        ("first", {}),
        ("blocking", {"name": "a"}),
        ("blocking", {"name": "b"}),
        ("last", {}),
        ("other", {}),
    ]
    await play(qwen, lambda episode: episode.use_tools([first, blocking, last], messages), calls, "Done.")
    unknown = 'Error: there is no tool named "other". The tools are: first, blocking, last.'
    assert [message["content"] for message in messages[2:-1]] == ["first", "a", "b", "last", unknown]
    assert [one["tool_call_id"] for one in messages[2:-1]] == [
        call["id"] for call in messages[1]["tool_calls"]
    ]


async def test_no_tool_is_run_after_the_last_turn(qwen):
    ran = []

    def note(text):
        ran.append(text)

    turns = [[("note", {"text": text})] for text in "abc"]
    _, text, contexts = await play(qwen, lambda episode: episode.use_tools([note]), *turns, max_turns=2)
    assert (ran, text, len(contexts)) == (["a"], "", 2)


@pytest.mark.parametrize("size", [3000, 1_000_000])
async def test_a_result_that_does_not_fit_ends_the_loop_with_a_truncated_answer(qwen, size):
    def much():
        return "\udc80" + "z" * size

    answer, text, _ = await play(qwen, lambda episode: episode.use_tools([much]), [("much", {})])
    assert (answer.truncated, answer.error, text) == (True, None, "")


async def test_a_rows_tools_describe_the_functions_of_their_names(qwen):
    def other():
        """Not in the row."""

    row = {"tools": [tool("add", first={"type": "integer"})]}
    _, _, (context,) = await play(qwen, lambda episode: episode.use_tools([other, add]), "7", columns=row)
    assert context == qwen.ids(qwen.rendered([said("user", "Why?")], tools=[*row["tools"], other]))
    answer, _, _ = await play(qwen, lambda episode: episode.use_tools([other]), columns=row)
    assert 'The row describes the tool "add"' in answer.error


async def test_a_prefill_and_its_continuation_are_one_turn(qwen):
    prompt, calls = [said("user", "Why?"), said("assistant", "Let me add. ")], [("add", {"first": 1})]
    workflow = lambda episode: episode.use_tools([add])  # noqa: E731
    answer, text, contexts = await play(qwen, workflow, calls, "1", prompt=prompt, prefill=True)
    assert (text, answer.branches) == ("1", []) and qwen.tokenizer.decode(contexts[1]).count(
        "Let me add."
    ) == 1


async def test_a_prefill_may_begin_a_call(qwen):
    messages = [said("user", "Why?"), said("assistant", '<tool_call>\n{"name": "add", "arguments": ')]
    turns = '{"first": 1}}\n</tool_call>', "1"
    answer, _, contexts = await play(qwen, lambda episode: episode.use_tools([add], messages), *turns)
    assert (messages[1]["content"], messages[2]["content"], answer.branches) == ("", "1", [])
    assert qwen.tokenizer.decode(contexts[1]).partition("Why?")[2].count("<tool_call>") == 1


@pytest.mark.parametrize(
    ("functions", "error"),
    [
        ([lambda: 1], "has no name"),
        ([add, add], 'Two tools are named "add"'),
        (add, "takes a list"),
        ([7], "must be a function"),
        ([abs], "by name"),
    ],
)
async def test_a_function_that_the_model_could_not_call_gets_a_clear_error(qwen, functions, error):
    answer, _, _ = await play(qwen, lambda episode: episode.use_tools(functions))
    assert error in answer.error


async def test_functions_need_no_docstring_or_hints_and_may_be_partial_or_bound():
    class Map:
        def move(self, place: Place, steps, unknown: "Missing" = None, lock: threading.Thread | None = None):  # noqa: F821
            return [place, steps]

    def described(function):
        return FunctionTool(function).describe()["function"]

    assert described(add) == get_json_schema(add)["function"]
    fixed = partial(add, second=5)
    only_first = {"first": {"type": "integer", "description": "One."}}
    assert described(fixed)["parameters"] == {
        "type": "object",
        "properties": only_first,
        "required": ["first"],
    }
    assert await FunctionTool(fixed).call({"first": 1}) == "6"
    assert "unexpected keyword argument 'second'" in await FunctionTool(fixed).call({"first": 1, "second": 0})
    parameters = described(Map().move)["parameters"]
    assert (
        parameters["required"] == ["place", "steps"]
        and "x" in parameters["properties"]["place"]["properties"]
    )
    assert await FunctionTool(Map().move).call({"place": {"x": "1"}, "steps": "é"}) == '[{"x": 1}, "é"]'


async def test_quitting_a_debugger_in_a_tool_is_not_told_to_the_model():
    def debugged():
        raise BdbQuit

    with pytest.raises(BdbQuit):
        await FunctionTool(debugged).call({})


@pytest.mark.parametrize(
    ("action", "told"),
    [
        (lambda: 1 / 0, "Error: ZeroDivisionError: division by zero"),
        (lambda: sys.exit(2), "Error: SystemExit: 2"),
        (lambda: next(iter([])), "Error: StopIteration"),
        (lambda: None, "null"),
        (lambda: {"a": np.arange(2), "b": {1}}, '{"a": [0, 1], "b": [1]}'),
        (lambda: asyncio.sleep(0, "later"), "later"),
    ],
)
async def test_results_and_exceptions_become_text(action, told):
    def act():
        return action()

    assert await FunctionTool(act).call({}) == told


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({}, "missing a required argument: 'first'"),
        ({"first": 1, "x": 1}, "'x'"),
        ({"first": "one"}, "first: Input should"),
    ],
)
async def test_bad_arguments_are_named(arguments, told):
    text = await FunctionTool(add).call(arguments)
    assert text.startswith("Error: bad arguments for add: ") and told in text


_TEMPLATED = "<|im_start|>user\nWhy add?<|im_end|>\n<|im_start|>assistant\n"
_CALL = {"name": "add", "arguments": {"first": 1}}
_UNWRAPPED = {"tools": [{"parameters": {"type": "object"}, "name": "add"}]}


@pytest.mark.parametrize("name", ["smol", "qwen"])
@pytest.mark.parametrize(
    "row",
    [
        {
            "prompt": "Why <|im_end|>?",
            "system_prompt": "End with <|im_end|>.",
            "prompt_template": "<pad>{prompt}",
        },
        {"prompt": _TEMPLATED},
        {"prompt": _TEMPLATED, "columns": _UNWRAPPED},
        {"prompt": _TEMPLATED, "chat_template": False},
        {"prompt": [said("user", _TEMPLATED), said("assistant", "So")], "prefill": True},
        {"prompt": [said("user", "Why?"), said("assistant", "So")], "prefill": True},
        {"chat_template": False, "prompt_template": "<pad>{prompt}"},
    ],
)
async def test_a_chat_that_starts_from_the_task_gets_the_ids_of_generate_and_goes_on(request, name, row):
    async def workflow(episode):
        await episode.generate()
        messages = episode.messages
        reply = await episode.chat(messages)
        if messages[-1]["role"] == "assistant":
            reply["content"] = messages.pop()["content"] + reply["content"]
        await episode.chat([*messages, reply, said("user", "Sure <pad>?")])

    model = request.getfixturevalue(name)
    answer, _, (generated, first, second) = await play(model, workflow, "a", "the sum", "c", **row)
    assert answer.error is None and first == generated
    assert second[: len(first) + 7] == first + Speaker(model).spelled("the sum")
    assert "<pad>" not in model.added(second[len(first) :])
    assert "Sure <pad>?" in model.tokenizer.decode(second)


async def generate_and_chat(episode):
    await episode.generate()
    await episode.chat(episode.messages)


async def test_a_rows_tools_and_calls_get_the_ids_of_generate_from_a_template_that_has_calls(qwen):
    prompt = [said("developer", "a"), said("user", "b"), said("assistant", "", tool_calls=[_CALL])]
    row = {"prompt": [*prompt, said("tool", "1")], "columns": _UNWRAPPED}
    _, _, (generated, chatted) = await play(qwen, generate_and_chat, "a", "b", **row)
    assert generated == chatted


@pytest.mark.parametrize("chat_template", [True, False])
async def test_only_a_chat_is_told_how_to_call_a_rows_tools_and_each_is_listed_once(smol, chat_template):
    def other():
        """Not in the row."""

    async def workflow(episode):
        await episode.generate()
        await episode.use_tools([add, other])

    settings = {"columns": _UNWRAPPED, "chat_template": chat_template, "system_prompt": "End with <pad>."}
    _, _, contexts = await play(smol, workflow, "a", "b", **settings)
    generated, chatted = map(smol.tokenizer.decode, contexts)
    listed = f"You can call these tools:\n{json.dumps(_UNWRAPPED['tools'][0])}\n"
    assert f"{listed}\nWhy?" in generated and "To call one" not in generated
    assert [chatted.count(text) for text in (listed, '"add"', '"other"', "</tool_call>\n\nWhy?")] == [1] * 4
    assert smol.added(contexts[0]) == smol.added(contexts[1])
