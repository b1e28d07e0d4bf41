"""The real OpenAI and Anthropic clients against the endpoint, and the trees that their calls leave."""

import asyncio
import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from areal_bus.events import Generate
from areal_bus.rollout.calls import CallRefused, ChatRequest
from areal_bus.rollout.endpoint.server import open_endpoint
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from tests.support.chats import ChatModel, said, template
from tests.support.endpoints import END, ScriptedEngine, serving

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]
RESPONSES_TOOLS = [{"type": "function", **CHAT_TOOLS[0]["function"]}]
ANTHROPIC_TOOLS = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
ARGUMENTS = [{"a": 1, "note": "é the"}, {"a": 2}]
CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': one}, ensure_ascii=False)}\n</tool_call>"
    for one in ARGUMENTS
)
THINKS_AND_CALLS = f"<think>\nthe plan\n</think>\n\nthe start\n{CALLS}"
THINKS_AND_ANSWERS = "<think>\nthe check\n</think>\n\nthe sum"
QUESTION = said("user", "What is the sum?")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("qwen"), template("qwen3"), stops=[END])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("plain"), stops=[END])


async def chat(served, streams=False, **request):
    if not streams:
        return await served.openai.chat.completions.create(model="any", **request)
    state, options = ChatCompletionStreamState(), {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await served.openai.chat.completions.create(model="any", **options, **request):
        state.handle_chunk(chunk)
    return state.get_final_completion()


async def respond(served, streams=False, **request):
    if not streams:
        return await served.openai.responses.create(model="any", **request)
    async with served.openai.responses.stream(model="any", **request) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        response = await stream.get_final_response()
    assert "".join(deltas) == response.output_text
    return response


async def message(served, streams=False, **request):
    request = {"model": "any", "max_tokens": 999} | request
    if not streams:
        return await served.anthropic.messages.create(**request)
    async with served.anthropic.messages.stream(**request) as stream:
        return await stream.get_final_message()


def assert_one_path_with_both_turns(served):
    assert (served.paths, served.trained) == (1, [THINKS_AND_CALLS, THINKS_AND_ANSWERS])
    first, second = served.prompts
    assert first.startswith("<|im_start|>system\nBe brief.") and '"Adds."' in first
    assert "<tool_response>\nr0\n</tool_response>\n<tool_response>\nr1\n</tool_response>" in second


@pytest.mark.parametrize("streams", [False, True])
async def test_chat_completions_with_reasoning_and_parallel_calls_is_one_path(qwen, streams):
    async with serving(qwen, THINKS_AND_CALLS, THINKS_AND_ANSWERS) as served:
        messages = [said("developer", [{"type": "text", "text": "Be brief."}]), QUESTION]
        first = await chat(served, streams, messages=messages, tools=CHAT_TOOLS)
        reply = first.choices[0].message
        results = [said("tool", f"r{n}", tool_call_id=call.id) for n, call in enumerate(reply.tool_calls)]
        second = await chat(served, streams, messages=[*messages, reply, *results], tools=CHAT_TOOLS)
    assert (reply.content, reply.reasoning_content, reply.reasoning) == ("the start", "the plan", "the plan")
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == ARGUMENTS
    assert [one.choices[0].finish_reason for one in (first, second)] == ["tool_calls", "stop"]
    assert second.choices[0].message.content == "the sum"
    assert_one_path_with_both_turns(served)
    assert second.usage.prompt_tokens == len(served.engine.calls[1][0])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens
    assert second.usage.total_tokens == first.usage.prompt_tokens + len(served.answer.ids)
    assert first.usage.completion_tokens_details.reasoning_tokens == 1 + len("\nthe plan")


@pytest.mark.parametrize(
    ("streams", "history"),
    [(False, "items"), (True, "items"), (False, "id"), (False, "references"), (False, "bare")],
)
async def test_responses_is_one_path_however_the_history_comes_back(qwen, streams, history):
    async with serving(qwen, THINKS_AND_CALLS, THINKS_AND_ANSWERS) as served:
        common = {"instructions": "Be brief.", "tools": RESPONSES_TOOLS, "reasoning": {"summary": "auto"}}
        first = await respond(served, streams, input=QUESTION["content"], **common)
        thought, text, *calls = first.output
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": f"r{n}"}
            for n, call in enumerate(calls)
        ]
        bare = [
            {"type": "reasoning", "id": thought.id, "summary": []},
            said("assistant", "the start"),
            *(
                {
                    "type": "function_call",
                    "call_id": call.call_id,
                    "name": "add",
                    "arguments": json.dumps(given),
                }
                for call, given in zip(calls, ARGUMENTS, strict=True)
            ),
        ]
        request = {
            "items": {"input": [QUESTION, *first.output, *results]},
            "id": {"input": results, "previous_response_id": first.id},
            "references": {"input": [QUESTION, *({"id": item.id} for item in first.output), *results]},
            "bare": {"input": [QUESTION, *bare, *results]},
        }[history]
        second = await respond(served, streams, **request, **common)
    assert (thought.content[0].text, thought.summary[0].text) == ("the plan", "the plan")
    assert (text.content[0].text, second.output_text) == ("the start", "the sum")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert_one_path_with_both_turns(served)
    assert second.usage.total_tokens == first.usage.input_tokens + len(served.answer.ids)


@pytest.mark.parametrize("streams", [False, True])
async def test_messages_with_thinking_and_parallel_calls_is_one_path(qwen, streams):
    async with serving(qwen, THINKS_AND_CALLS, THINKS_AND_ANSWERS) as served:
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        common = {"system": system, "tools": ANTHROPIC_TOOLS}
        first = await message(served, streams, messages=[QUESTION], **common)
        thought, text, *calls = first.content
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": f"r{n}"}
            for n, call in enumerate(calls)
        ]
        messages = [QUESTION, said("assistant", first.content), said("user", results)]
        second = await message(served, streams, messages=messages, **common)
    assert (thought.thinking, text.text, [call.input for call in calls]) == (
        "the plan",
        "the start",
        ARGUMENTS,
    )
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert_one_path_with_both_turns(served)
    usage = second.usage
    assert usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == len(served.engine.calls[1][0])


async def test_anthropics_tool_runner_goes_on_with_the_system_prompt_and_tools_of_its_thread(plain):
    @anthropic.beta_async_tool
    async def add(a: int, note: str = "") -> str:
        """Adds."""
        if a == 2:
            raise ValueError("too big")
        return f"sum {a}"

    async with serving(plain, CALLS, CALLS, "the sum") as served:
        final = await served.anthropic.beta.messages.tool_runner(
            model="any", max_tokens=999, system="Be brief.", tools=[add], messages=[QUESTION]
        ).until_done()
    assert final.content[0].text == "the sum"
    assert (served.paths, served.trained) == (1, [CALLS, CALLS, "the sum"])
    assert served.prompts[2].count("sum 1") == served.prompts[2].count("too big") == 2


async def test_responses_have_every_field_that_the_sdks_require(qwen):
    async with serving(qwen, *[THINKS_AND_CALLS] * 6) as served:
        strict = {"_extra_kwargs": {"_strict_response_validation": True}}
        served.openai, served.anthropic = served.openai.copy(**strict), served.anthropic.copy(**strict)
        for streams in (False, True):
            await chat(served, streams, messages=[QUESTION], tools=CHAT_TOOLS)
            await respond(
                served, streams, input=[QUESTION], tools=RESPONSES_TOOLS, reasoning={"summary": "auto"}
            )
            await message(served, streams, messages=[QUESTION], tools=ANTHROPIC_TOOLS)
        for client in (served.openai, served.anthropic):
            assert [model.id async for model in client.models.list()] == ["policy"]
            assert (await client.models.retrieve("org/name")).id == "org/name"
    assert served.paths == 6
    assert len(set(served.prompts)) == 1  # the three APIs give the model the same prompt


@pytest.mark.parametrize("streams", [False, True])
async def test_n_replies_are_branches_with_seeds_of_their_own(plain, streams):
    async with serving(plain, "the a", "the b", "the c", "the end") as served:
        first = await chat(served, streams, messages=[QUESTION], n=3)
        await chat(served, messages=[QUESTION, first.choices[1].message, said("user", "Go on.")])
    assert [choice.message.content for choice in first.choices] == ["the a", "the b", "the c"]
    assert first.usage.completion_tokens == 3 * (len("the a") + 1)
    assert (served.paths, served.trained) == (3, ["the a", "the b", "the end", "the c"])
    assert len({sampling.seed for _, sampling in served.engine.calls}) == 4


async def test_a_stop_string_is_trained_on_but_not_returned(plain):
    async with serving(plain, "the sum STOP more", "the end STOP more") as served:
        completion = await chat(served, messages=[QUESTION], stop="STOP")
        reply = await message(served, True, messages=[QUESTION], stop_sequences=["x", "STOP"])
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (
        "the sum ",
        "stop",
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "the end ",
        "stop_sequence",
        "STOP",
    )
    assert served.trained == ["the sum STOPthe end STOP"]


@pytest.mark.parametrize("streams", [False, True])
async def test_a_requests_token_limit_does_not_end_the_episode(plain, streams):
    async with serving(plain, *["abcdef"] * 3) as served:
        choice = (await chat(served, messages=[QUESTION], max_completion_tokens=2)).choices[0]
        response = await respond(served, streams, input=[QUESTION], max_output_tokens=3)
        reply = await message(served, streams, messages=[QUESTION], max_tokens=4)
    assert (choice.message.content, choice.finish_reason) == ("ab", "length")
    assert (response.output_text, response.incomplete_details.reason) == ("abc", "max_output_tokens")
    assert (reply.content[0].text, reply.stop_reason) == ("abcd", "max_tokens")
    assert not served.answer.truncated


async def test_a_last_message_of_the_assistants_is_continued_only_where_its_api_says_so(plain):
    messages = [QUESTION, said("assistant", "It is")]
    async with serving(plain, *[" 7"] * 4) as served:
        assert (await message(served, messages=messages)).content[0].text == " 7"
        await chat(served, messages=messages, extra_body={"continue_final_message": True})
        await chat(served, messages=messages)
        await respond(served, input=messages)
    continued, new = plain.rendered(messages[:1]) + "It is", plain.rendered(messages)
    assert served.prompts == [continued, continued, new, new]


async def test_tool_choice_decides_whether_there_are_calls(plain):
    rest = '{"a": 1}}\n</tool_call>'
    async with serving(plain, CALLS, CALLS, " " + rest, " " + rest, " " + rest) as served:
        request = {"messages": [QUESTION], "tools": CHAT_TOOLS}
        none = (await chat(served, **request, tool_choice="none")).choices[0].message
        single = (await chat(served, **request, parallel_tool_calls=False)).choices[0].message
        named = await chat(served, **request, tool_choice={"type": "function", "function": {"name": "add"}})
        response = await respond(
            served, input=[QUESTION], tools=RESPONSES_TOOLS, tool_choice={"type": "function", "name": "add"}
        )
        reply = await message(
            served, messages=[QUESTION], tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "add"}
        )
    assert (none.content, none.tool_calls, len(single.tool_calls)) == (CALLS, None, 1)
    assert (
        named.choices[0].message.tool_calls[0].function.arguments
        == response.output[0].arguments
        == '{"a": 1}'
    )
    assert reply.content[0].input == {"a": 1}


async def test_only_the_allowed_tools_are_shown(plain):
    tools = [*RESPONSES_TOOLS, {"type": "function", "name": "hidden"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}]}
    async with serving(plain, "a") as served:
        await respond(served, input="Hi", tools=tools, tool_choice=choice)
    assert "Adds." in served.prompts[0] and "hidden" not in served.prompts[0]


async def test_an_untrained_model_is_answered_and_leaves_no_trace(plain):
    settings = {"untrained_models": ["*haiku*"], "max_prompt_tokens": 60, "context": 300}
    async with serving(plain, "a title", "the sum", **settings) as served:
        title = await message(served, model="claude-haiku-9", messages=[said("user", "x" * 100)])
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await message(served, model="claude-haiku-9", messages=[said("user", "x" * 300)])
        await message(served, messages=[QUESTION])
    assert title.content[0].text == "a title"
    assert (served.paths, served.trained, served.answer.truncated) == (1, ["the sum"], False)


async def test_counting_tokens_samples_nothing_and_ends_nothing(plain):
    async with serving(plain, "a", max_prompt_tokens=60) as served:
        count = served.anthropic.messages.count_tokens
        assert (await count(model="any", messages=[said("user", "x" * 100)])).input_tokens > 100
        counted = await count(model="any", messages=[QUESTION])
        also = await served.openai.responses.input_tokens.count(model="any", input=[QUESTION])
        await message(served, messages=[QUESTION])
    assert [counted.input_tokens] == [also.input_tokens] == [len(ids) for ids, _ in served.engine.calls]


async def test_both_sdks_take_either_url_and_either_kind_of_key(plain):
    async with serving(plain, *"abc") as served:
        origin = {"base_url": served.endpoint.origin}
        served.openai = served.openai.with_options(**origin)
        await chat(served, messages=[QUESTION])
        served.anthropic = served.anthropic.with_options(**origin)
        await message(served, messages=[QUESTION])
        served.anthropic = served.anthropic.with_options(api_key="from elsewhere")
        await message(served, messages=[QUESTION], extra_headers={"Authorization": f"Bearer {served.key}"})
        with pytest.raises(openai.AuthenticationError):
            await served.openai.with_options(api_key="sk-wrong").models.list()
    assert served.trained == [*"abc"]


async def test_generate_chat_and_a_blocking_client_share_a_prompt_but_no_seed(plain):
    async def workflow(episode):
        await episode.generate()
        await episode.chat(episode.messages)
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=http) as client:
            await asyncio.to_thread(client.chat.completions.create, model="any", messages=episode.messages)
        return 1.0

    engine, work = ScriptedEngine(plain, "abc"), {"lease": "g0", "answers": 1, "evaluation": False}
    async with open_endpoint() as endpoint:
        services = RolloutServices(
            plain.config(), engine, plain.chat(), workflow, 999, None, endpoint=endpoint
        )
        (answer,) = (await roll_out(services, Generate(task=plain.task("Why?"), **work))).group.answers
    assert (plain.tokenizer.decode(answer.ids), len(answer.branches)) == (f"a{END}b{END}c{END}", 2)
    assert len({sampling.seed for _, sampling in engine.calls}) == 3


async def test_a_workflows_messages_are_read_as_chat_completions_reads_them(qwen):
    calls = [
        {"function": {"name": "add", "arguments": '{"a":1}'}},
        {"function": {"name": "add", "arguments": {"a": 2}}},
    ]
    parts = [{"type": "text", "text": "r0"}]
    messages = [QUESTION, said("assistant", None, tool_calls=calls), said("tool", parts), said("tool", "r1")]
    async with serving(qwen, "a", "b") as served:
        await served.conversation.complete(ChatRequest(messages, [CHAT_TOOLS[0]["function"]]))
        await chat(served, messages=messages, tools=CHAT_TOOLS)
    assert served.prompts[0] == served.prompts[1]
    assert '"arguments": {"a": 1}' in served.prompts[0] and "<tool_response>\nr0\n" in served.prompts[0]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (ChatRequest([]), "no messages"),
        (ChatRequest("Hi"), "messages must be a list"),
        (ChatRequest([said("user", 7)]), r"messages\[0\].content must be a string"),
        (ChatRequest([said("user", "\ud800")]), "messages cannot be written as JSON"),
        (ChatRequest([said("bot", "Hi")]), r'messages\[0\].role is "bot"'),
        (ChatRequest([QUESTION], [len]), "tools cannot be written as JSON"),
        (ChatRequest([QUESTION], max_tokens=0), "max_new_tokens must be at least 1"),
    ],
)
async def test_a_workflows_mistake_is_named(plain, request_, words):
    async with serving(plain) as served:
        with pytest.raises(CallRefused, match=words):
            await served.conversation.complete(request_)
