"""Refusals, retries and endings at the endpoint."""

import asyncio
import json
import random
from collections import defaultdict
from copy import deepcopy

import aiohttp
import anthropic
import openai
import pytest
from structlog.testing import capture_logs

from areal_bus.rollout import conversation, notices
from areal_bus.rollout.calls import CallRefused
from areal_bus.rollout.endpoint.chat_completions import ChatCompletions
from areal_bus.rollout.endpoint.exchange import Stored
from areal_bus.rollout.endpoint.messages import Messages
from areal_bus.rollout.endpoint.responses import Responses
from areal_bus.rollout.endpoint.routes import MOST_BYTES
from areal_bus.rollout.endpoint.server import open_endpoint
from areal_bus.rollout.requests.fields import MOST_VALUES, Fields
from tests.support.chats import ChatModel, said
from tests.support.endpoints import END, Served, serving

HI = [said("user", "Hi")]
CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/messages"
GOOD = {CHAT: {"messages": HI}, RESPONSES: {"input": HI}, MESSAGES: {"messages": HI}}
SDK_ERRORS = (openai.APIError, anthropic.APIError)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("model"), stops=[END])


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(notices, "_said", defaultdict(dict))
    with capture_logs() as logs:
        yield logs


def create(served, route, messages=HI, **request):
    if route == RESPONSES:
        return served.openai.responses.create(model="any", input=messages, **request)
    if route == CHAT:
        return served.openai.chat.completions.create(model="any", messages=messages, **request)
    return served.anthropic.messages.create(model="any", max_tokens=99, messages=messages, **request)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {
        "messages": [*HI, said("assistant", None, tool_calls=[call]), said("tool", "r", tool_call_id="c")]
    }


CALL = {"type": "function_call", "call_id": "c", "name": "f"}
RESULT = {"type": "tool_result", "tool_use_id": "c"}
REFUSED = [
    (CHAT, {"messages": []}, "no messages"),
    (CHAT, {"messages": [said("user", None)]}, "messages[0].content is required"),
    (CHAT, {"messages": [said("user", [{"type": "image_url"}])]}, 'content[0].type is "image_url"'),
    (CHAT, {"messages": HI * 4097}, "the limit is 4,096"),
    (CHAT, {"messages": [said("user", [{"type": "text", "text": ""}] * 4000)] * 9}, "100,000 JSON values"),
    (CHAT, {"messages": calling(json.dumps({"a": [0] * 60_000}))["messages"] * 2}, "100,000 JSON values"),
    (CHAT, {"tools": [{"name": f"f{n}"} for n in range(513)]}, "513 tools, and the limit is 512"),
    (RESPONSES, {"input": [CALL] * 513 + HI}, "513 calls in one message"),
    (MESSAGES, {"messages": [said("user", [RESULT] * 2049)] * 2}, "limit of 4,096 messages"),
    (CHAT, calling('{"a": '), "arguments is not valid JSON"),
    (CHAT, calling('{"a": NaN}'), "arguments is not valid JSON"),
    (CHAT, calling('{"a": 1e999}'), "arguments"),
    (CHAT, calling('{"a": "\\ud800"}'), "arguments is not valid JSON"),
    (CHAT, calling("[1]"), "arguments must be an object"),
    (CHAT, calling(nested(65)), "more than 64 levels"),
    (CHAT, {"messages": calling("{}")["messages"][:2]}, "results must follow"),
    (CHAT, {"n": 129}, "n must be at most 128"),
    (CHAT, {"max_tokens": True}, "max_tokens must be an integer"),
    (CHAT, {"max_tokens": 0}, "max_tokens must be at least 1"),
    (CHAT, {"stop": [""]}, "stop must hold strings"),
    (CHAT, {"logit_bias": {"7": 100}}, "logit_bias is not supported"),
    (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
    (CHAT, {"logprobs": True}, "logprobs is not supported"),
    (CHAT, {"guided_regex": "a+"}, "guided_regex is not supported"),
    (CHAT, {"response_format": {"type": "json_object"}}, "rollout.json_output"),
    (CHAT, {"tool_choice": "required"}, "has no tools"),
    (CHAT, {"tools": [{"name": "f"}] * 2}, "same name"),
    (CHAT, {"tools": [{"name": "f"}], "tool_choice": {"type": "function", "name": "g"}}, 'names "g"'),
    (RESPONSES, {"input": [said("user", [{"type": "input_image"}])]}, "input_image"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_x"}]}, "input[0].id names no item"),
    (RESPONSES, {"input": [{"type": "reasoning", "id": "x", "encrypted_content": "y"}]}, "names no item"),
    (RESPONSES, {"previous_response_id": "resp_x"}, "'resp_x' not found"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, 'tools[0].type is "web_search"'),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {}}}}, "rollout.json_output"),
    (RESPONSES, {"background": True}, "background is not supported"),
    (MESSAGES, {"messages": [], "system": "Be brief."}, "no messages"),
    (MESSAGES, {"messages": [said("user", [{"type": "image"}])]}, '"image"'),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "rollout.json_output"),
    (MESSAGES, {"stop_sequences": ["x"] * 65}, "the limit is 64"),
]
MALFORMED = [
    b"",
    b"[]",
    b"\xff",
    b'{"messages": ' + b"[" * 100_000,
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": NaN}',
    b'{"max_tokens": ' + b"9" * 100_000 + b"}",
]


async def test_what_cannot_be_served_gets_its_apis_own_error_and_the_episode_goes_on(model):
    cases = [(route, GOOD[route] | change, words) for route, change, words in REFUSED]
    cases += [(route, body, "The request") for route in GOOD for body in MALFORMED]
    async with serving(model, "fine") as served:
        for route, body, words in cases:
            status, reply = await served.post(route, body)
            assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), reply
            assert words in reply["error"]["message"]
            assert reply.get("type") == "error" if route == MESSAGES else "param" in reply["error"]
        assert (await served.post("/embeddings", {}))[0] == 404
        assert (await served.post(CHAT, GOOD[CHAT], headers={}))[0] == 401
        await create(served, CHAT)
    assert (served.trained, served.answer.truncated) == (["fine"], False)


@pytest.mark.parametrize("text", ['[{,"', "\\", '\\"', 'a\\\\",'])
def test_only_values_count_towards_their_limit_whatever_the_strings_hold(text):
    def body(values):
        return json.dumps({text: text * MOST_VALUES, "list": [text] * (values - 2)}).encode()

    assert len(Fields.of_a_request(body(MOST_VALUES)).raw("list")) == MOST_VALUES - 2
    with pytest.raises(CallRefused, match="JSON values"):
        Fields.of_a_request(body(MOST_VALUES + 1))


async def test_heartbeats_carry_the_first_few_warnings_of_each_kind_for_a_while(model, warnings, monkeypatch):
    async with serving(model, "a") as served:
        for number in range(5):
            await served.post(CHAT, GOOD[CHAT] | {f"field{number}": 1})
        await create(served, CHAT, temperature=0)
    overridden, *refused = notices.recent_warnings()
    assert "set temperature" in overridden and len(warnings) == 6
    assert [f"refused: field{2 - n} is" in text for n, text in enumerate(refused)] == [True] * 3
    monkeypatch.setattr(notices, "SHOWN_S", 0)
    assert not notices.recent_warnings()


def test_a_value_of_any_type_in_any_place_is_read_or_refused():
    text = [{"type": "text", "text": "a"}]
    tool = {"name": "f", "description": "d", "parameters": {}, "input_schema": {}}
    items = [
        said("user", text),
        {"type": "reasoning", "id": "r", "summary": [], "content": []},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": text},
    ]
    blocks = [
        {"type": "thinking", "thinking": "t"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": text, "is_error": True}]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]}
    requests = {
        ChatCompletions: calling("{}")
        | {"tools": [{"function": tool}], "tool_choice": allowed, "stop": ["a"]},
        Responses: {"input": items, "tools": [tool], "include": ["a"], "text": {"format": {"type": "text"}}},
        Messages: {
            "messages": [*HI, said("assistant", blocks), said("user", result)],
            "system": text,
            "tools": [tool],
            "tool_choice": {"type": "tool", "name": "f"},
            "thread": {"type": "create"},
        },
    }

    def places(value):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            if isinstance(child, dict | list):
                yield from places(child)

    for api, request in requests.items():
        api(Fields(deepcopy(request)), Stored())
        refused = 0
        for holder, key in list(places(request)):
            original = holder[key]
            for holder[key] in (None, True, -1, 0.5, "", "x", [], [[]], [None], {}, {"type": []}):
                try:
                    read = api(Fields(request), Stored()).request
                except CallRefused:
                    refused += 1
                else:
                    assert all(type(message["content"]) is str for message in read.messages)
            holder[key] = original
        assert refused > 100


async def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length(model):
    async def pieces():
        for _ in range(9):
            yield b" " * (MOST_BYTES // 8)

    async with serving(model) as served:
        with pytest.raises(anthropic.RequestTooLargeError, match="limit of 8 MiB"):
            await create(served, MESSAGES, [said("user", "x" * MOST_BYTES)])
        assert (await served.post(CHAT, pieces()))[0] == 413


async def test_a_huge_text_overflows_without_being_tokenised(model, monkeypatch):
    async with serving(model, context=100) as served:
        monkeypatch.setattr(type(model.chat()._controls), "encode", None)
        with pytest.raises(
            openai.BadRequestError, match="more than 16 for each of the 100 tokens"
        ) as refusal:
            await create(served, CHAT, [said("user", "x" * 1601)])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GOOD)
async def test_overflow_is_an_http_error_in_the_apis_words_and_truncates(model, route, stream, monkeypatch):
    monkeypatch.setattr(conversation, "KEEP_ALIVE_S", 1e-4)
    words = (
        r"prompt is too long: \d+ tokens > \d+ maximum" if route == MESSAGES else "context_length_exceeded"
    )
    async with serving(model, "a", max_new_tokens=30) as served:
        await create(served, route)
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=words):
            await create(served, route, [*HI, said("assistant", "a"), said("user", "x" * 30)], stream=stream)
    assert (served.trained, served.answer.truncated) == (["a"], True)


async def test_harmless_fields_pass_in_silence_and_overridden_ones_are_named_once(model, warnings):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "presence_penalty": 0, "audio": None}
    async with serving(model, *"abc") as served:
        await create(served, CHAT, temperature=1, **harmless)
        assert not warnings
        for _ in range(2):
            await create(served, CHAT, temperature=0, seed=7)
    seed, temperature = (log["event"] for log in warnings)
    assert "set seed" in seed and "set temperature" in temperature
    assert {sampling.temperature for _, sampling in served.engine.calls} == {1.0}


async def test_a_setting_shows_the_model_the_schema_of_typed_output(model):
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}}
    typed = {"type": "json_schema", "schema": schema}
    async with serving(model, *"abc", json_output="prompt") as served:
        await create(served, CHAT, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        await create(served, RESPONSES, text={"format": typed})
        await create(served, MESSAGES, output_config={"format": typed})
    (prompt,) = set(served.prompts)
    assert json.dumps(schema) in prompt


async def test_a_thread_that_is_not_found_has_the_code_on_which_the_sdk_starts_again(model):
    async with serving(model) as served:
        with pytest.raises(anthropic.NotFoundError) as refusal:
            await create(
                served, MESSAGES, extra_body={"thread": {"type": "continue", "previous_message_id": "x"}}
            )
    assert refusal.value.body["error"]["details"] == {"error_code": "thread_not_found"}


@pytest.mark.slow
@pytest.mark.parametrize("route", [CHAT, MESSAGES])
async def test_a_retry_after_a_real_time_out_gets_the_first_reply(model, route):
    async def start_the_clock_once_it_is_sampled(event, _):
        if event == "http11.receive_response_headers.started":
            await served.engine.started.acquire()

    async def before_sending(request):
        tries.append(request.headers["x-stainless-retry-count"])
        if tries == ["0"]:
            request.extensions["trace"] = start_the_clock_once_it_is_sampled
        else:
            request.extensions["timeout"]["read"] = None
            served.engine.gate.set()

    tries = []
    async with serving(model, "first", "second") as served:
        served.engine.gate.clear()
        for client in (served.openai, served.anthropic):
            client._client.event_hooks["request"].append(before_sending)
        reply = await create(served, route, timeout=openai.Timeout(60, read=0.1))
    assert "first" in reply.to_json() and tries == ["0", "1"]
    assert (len(served.engine.calls), served.paths, served.trained) == (1, 1, ["first"])


async def test_a_retry_of_a_reply_that_was_lost_gets_it_again_but_a_repeat_is_sampled_anew(model):
    async with serving(model, *"abcd") as served:
        first = await create(served, CHAT, n=2)
        again = await create(served, CHAT, n=2, extra_headers={"x-stainless-retry-count": "1"})
        await create(served, CHAT, n=2)
    assert (again.id, again.choices) == (first.id, first.choices)
    assert served.trained == [*"abcd"]


async def test_a_reply_whose_client_has_gone_is_not_trained_on(model, monkeypatch):
    serve, cancelled = conversation.Conversation.serve, asyncio.Event()

    async def watched(*arguments):
        try:
            return await serve(*arguments)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    monkeypatch.setattr(conversation.Conversation, "serve", watched)
    async with serving(model, "unseen", "seen") as served:
        served.engine.gate.clear()
        call = asyncio.create_task(create(served, CHAT))
        await served.engine.started.acquire()
        call.cancel()
        await cancelled.wait()
        served.engine.gate.set()
        await create(served, CHAT)
    assert (served.paths, served.trained) == (1, ["seen"])


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("route", GOOD)
async def test_a_stream_is_kept_alive_until_its_reply_or_its_error(model, route, ends, monkeypatch):
    monkeypatch.setattr(conversation, "KEEP_ALIVE_S", 0.01)
    async with serving(model, "late") as served:
        served.engine.gate.clear()
        stream = await create(served, route, stream=True)  # it returns once the headers have come
        if ends:
            served.end()
            with pytest.raises(SDK_ERRORS, match="episode has ended"):
                [event async for event in stream]
        else:
            served.engine.gate.set()
            assert any(["late" in event.to_json() async for event in stream])
    assert served.trained == ([] if ends else ["late"])


async def test_a_key_dies_with_its_episode_even_in_mid_call(model):
    async with serving(model, *"abc") as served:
        served.engine.gate.clear()
        calls = asyncio.gather(*(create(served, route) for route in GOOD), return_exceptions=True)
        for _ in GOOD:
            await served.engine.started.acquire()
        served.end()
        errors = [*await calls, *await asyncio.gather(create(served, CHAT), return_exceptions=True)]
    assert [error.status_code for error in errors] == [401] * 4
    assert not served.trained


@pytest.mark.parametrize("route", GOOD)
async def test_an_engines_failure_is_a_500_that_is_not_retried(model, route, caplog):
    async with serving(model, failure := RuntimeError("out of memory"), "a") as served:
        with pytest.raises(
            (openai.InternalServerError, anthropic.InternalServerError), match="out of memory"
        ):
            await create(served, route)
    assert (served.sampler.engine_failure, len(served.engine.calls), caplog.records) == (failure, 1, [])


@pytest.mark.slow
async def test_hundreds_of_episodes_wait_at_once_and_each_gets_its_own_reply(model):
    async def call(served):
        url, headers = endpoint.base_url + CHAT, {"x-api-key": served.key}
        async with session.post(url, json=GOOD[CHAT], headers=headers) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async with (
        open_endpoint() as endpoint,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        episodes = [Served(endpoint, model, [str(number)]) for number in range(300)]
        for served in episodes:
            served.engine.gate.clear()
        replies = asyncio.gather(*map(call, episodes))
        for served in episodes:
            await served.engine.started.acquire()
        for served in random.Random(0).sample(episodes, len(episodes)):
            served.engine.gate.set()
        assert [[text] for text in await replies] == [served.trained for served in episodes]
    assert episodes[-1].trained == ["299"]


async def test_the_endpoint_closes_although_a_call_is_unanswered(model):
    async with open_endpoint() as endpoint:
        served = Served(endpoint, model, ["a"])
        served.engine.gate.clear()
        call = asyncio.create_task(served.post(CHAT, GOOD[CHAT]))
        await served.engine.started.acquire()
    with pytest.raises(aiohttp.ClientConnectionError):
        await call
    served.end()
