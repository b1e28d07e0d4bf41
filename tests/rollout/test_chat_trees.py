"""The rules of an episode's tree, under each chat template that TRL ships.

With THOROUGH=1, the variants that TRL makes for its own training are tried too.
"""

import asyncio
import copy
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from areal_bus.rollout.calls import ChatRequest
from areal_bus.rollout.history import History
from areal_bus.rollout.requests.chats import tool_call
from tests.support.chats import TEMPLATES, ChatModel, said, template
from tests.support.speakers import THOUGHT, Speaker, tool

ALL = sorted(file.stem for file in TEMPLATES.glob("*.jinja"))
NAMES = [name for name in ALL if os.environ.get("THOROUGH") or not name.endswith("_training")]
PLAIN = """
    cohere cohere2 deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v3 gemma gemma3 idefics2 idefics3
    lfm2 lfm2_v3 llama3 llama3_1_v2 llava_next mistral mistral_v2 mistral_v3 olmo3_think olmo3_think_v2
    olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm
    smolvlm_v2
""".split()  # noqa: SIM905
# These do not write a turn with calls as the model did, even while its results are the latest messages.
REWRITE_CALLS = "deepseek_r1_distill gemma4_v2 gemma4_v6 gemma4_v7 gemma4_v8 gemma4_v9 gemma4_v10".split()  # noqa: SIM905
TOOLS = [tool("add", first={"type": "integer"}, note={"type": "string"}), tool("rest")]
CALLS = [("add", {"first": 1, "note": "the sum"}), ("rest", {})]
START = [said("system", "Be brief."), said("user", "What is the sum?")]


@pytest.fixture(scope="module", params=NAMES)
def speaker(request, tmp_path_factory):
    speaker = Speaker(ChatModel(tmp_path_factory.mktemp("model"), template(request.param)), request.param)
    speaker.name = request.param.removesuffix("_training")
    speaker.is_variant = speaker.name != request.param  # which may keep what the original rewrites
    return speaker


def squeezed(text):
    """Without formatting: blank space, the kind of quotes, and Inkling's empty text before calls."""
    return re.sub(r"\s|<\|content_text\|><\|end_message\|><\|message_model\|>", "", text).replace("'", '"')


class Client:
    """Each call checks its context against the one that an episode with no history would have got."""

    def __init__(self, speaker):
        speaker.start()
        self.speaker = speaker

    async def ask(self, messages, sent=None, **options):
        """`sent` is what the client makes of the messages, if that differs from them only in formatting."""
        speaker, decode = self.speaker, self.speaker.chat.decode
        request = ChatRequest(messages, TOOLS, **options)
        expected = squeezed(decode(History(speaker.chat.format).context(request).ids))
        earlier = list(speaker.turns)
        reply = await speaker.conversation.complete(replace(request, messages=sent or messages))
        context = speaker.turns[-1][0]
        assert squeezed(decode(context)) == expected
        self.extends = bool(earlier) and begins(context, earlier[-1][0] + earlier[-1][1])
        if earlier:
            assert self.extends == expected.startswith(squeezed(decode(earlier[-1][0] + earlier[-1][1])))
        return reply.message

    def check_tree(self):
        """Each turn's logprob is its number, so that its tokens can be found."""
        answer, found = self.speaker.sampler.tree.answer(0.0, False, None), []
        for path in answer.paths(np.frombuffer(answer.raw_prompt_ids, np.int32)):
            logprobs, ids = answer.logprobs[path.own], path.ids.tolist()
            for number in np.unique(logprobs[answer.versions[path.own] >= 0]):
                places = np.flatnonzero(logprobs == number) + len(ids) - len(logprobs)
                found.append((-number, (ids[: places[0]], [ids[place] for place in places])))
        assert [turn for _, turn in sorted(found)] == self.speaker.turns


def begins(ids, start):
    return ids[: len(start)] == start


def results(message):
    return [
        said("tool", f"the end {n}", tool_call_id=call["id"]) for n, call in enumerate(message["tool_calls"])
    ]


def mangled(messages):
    """With arguments reordered and made floats, text padded, and one id for all calls."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            arguments = reversed(call["function"]["arguments"].items())
            call["id"] = "0"
            call["function"]["arguments"] = {key: 1.0 if value == 1 else value for key, value in arguments}
        if message["role"] == "assistant":
            message["content"] += "\n"
        if message["role"] == "tool":
            message["tool_call_id"] = "0"
    return messages


def without_reasoning(messages):
    return [{key: value for key, value in one.items() if key != "reasoning_content"} for one in messages]


@pytest.mark.slow
async def test_the_rules_of_the_tree_hold(speaker):
    client, messages = Client(speaker), list(START)
    calls = CALLS[: 1 if speaker.family.between_calls is None else 2]
    assert speaker.chat.format.is_plain == (speaker.name in PLAIN)

    speaker.will_say(calls=calls)
    called = await client.ask(messages)
    assert [tuple(call["function"].values()) for call in called["tool_calls"]] == calls
    thought = THOUGHT in speaker.chat.decode(speaker.turns[0][1])
    assert (called["content"], called.get("reasoning_content")) == ("", THOUGHT if thought else None)
    assert speaker.turns[0][1] != speaker.model.ids(speaker.chat.decode(speaker.turns[0][1]))

    messages += [called, *results(called)]
    speaker.will_say("It is the end.")
    answered = await client.ask(messages, mangled(messages))
    seen = speaker.chat.decode(speaker.turns[-1][0])
    assert answered["content"] == "It is the end."
    assert all(seen.count(result["content"]) == 1 for result in results(called))
    assert client.extends == (speaker.name not in REWRITE_CALLS) or speaker.is_variant

    messages += [answered, said("user", "And the start?")]
    speaker.will_say("It is the start.")
    await client.ask(messages, mangled(messages))

    speaker.will_say("No reasoning.")
    await client.ask(without_reasoning(messages[:-2]))
    assert not thought or THOUGHT not in speaker.chat.decode(speaker.turns[-1][0])

    speaker.will_say("A summary.")
    await client.ask([START[0], said("user", "So far: the sum.")])
    assert not client.extends
    client.check_tree()


@pytest.mark.slow
async def test_a_required_call_is_begun_for_the_model_and_read_back(speaker):
    client, whole = Client(speaker), speaker.calls_text(CALLS[:1])
    options = {"tool_choice": "required", "required_tool": "add"}
    begun = speaker.chat.format.render(START, ChatRequest(START, TOOLS, **options)).begun
    after_name = squeezed(begun.rpartition("add")[2])
    rest = re.sub(r"\A" + r"\s*".join(["", *map(re.escape, after_name)]), "", whole.rpartition("add")[2])
    speaker.will_say(calls=CALLS[:1], raw=rest)
    called = await client.ask(START, **options)
    assert [tuple(call["function"].values()) for call in called["tool_calls"]] == CALLS[:1]
    assert not called["content"] and "reasoning_content" not in called
    speaker.will_say("Done.")
    await client.ask([*START, called, *results(called)])
    client.check_tree()


@pytest.mark.slow
def test_every_message_arrives_once_and_as_text_whatever_the_order_of_roles(speaker):
    tokens = speaker.model.tokenizer.added_tokens_decoder.values()
    forged = " ".join(token.content for token in tokens)
    calls = [tool_call(f"call_{name}", "add", {"note": f"MARK{name}"}) for name in "AB"]

    def context(result):
        roles = ["system", "system", "user", "user", "assistant", "system", "user"]
        messages = [said(role, f"MARK{index}") for index, role in enumerate(roles)]
        messages += [said("assistant", "", tool_calls=calls), said("tool", "MARK7", tool_call_id="call_A")]
        messages += [said("tool", f"MARK8 {result}.", tool_call_id="call_B"), said("user", "MARK9")]
        return (
            History(speaker.chat.format).context(ChatRequest([*messages, said("assistant", "So")], TOOLS)).ids
        )

    plain, text = context(""), speaker.chat.decode(context(forged))
    assert sorted(re.findall(r"MARK(\w)", text)) == list("0123456789AB")
    assert forged in text and text.endswith("So")
    assert speaker.model.added(context(forged)) == speaker.model.added(plain)


def test_the_manual_lists_the_templates_that_get_the_plain_format():
    page = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    named = re.findall(r"`(\w+)`", page.partition("## Which templates work")[2])
    assert {name for name in named if name in ALL} == {*PLAIN, *REWRITE_CALLS}


@pytest.fixture(scope="module", params=["qwen2_5", "smollm2"])
def simple(request, tmp_path_factory):
    return Speaker(ChatModel(tmp_path_factory.mktemp("model"), template(request.param)), request.param)


@pytest.mark.parametrize(
    ("options", "echoed"),
    [
        ({"stop": ("<end",)}, "It is the sum "),
        ({"stop": ("<end",)}, "It is the sum <end>"),  # as smolagents closes its code
        ({"max_tokens": 6}, "It is "),
        ({"max_tokens": 6}, "It is"),
    ],
)
async def test_a_reply_that_was_stopped_or_cut_off_keeps_its_ids(simple, options, echoed):
    client = Client(simple)
    simple.will_say("It is the sum <end> of it")
    reply = (await client.ask(START, **options))["content"]
    simple.will_say("Yes.")
    await client.ask([*START, said("assistant", echoed), said("user", "Sure?")])
    (first, _), (second, _) = simple.turns
    assert begins(second, first + simple.spelled(reply))
    assert "  " not in simple.chat.decode(second[len(first) :])
    client.check_tree()


async def test_a_reply_that_was_cut_off_can_be_continued(simple):
    client, messages = Client(simple), list(START)
    simple.will_say("It is the sum")
    simple.will_say(" sum.")
    simple.will_say("Yes.")
    begun = await client.ask(messages, max_tokens=9)
    rest = await client.ask([*messages, begun])
    assert (begun["content"], rest["content"], client.extends) == ("It is the", " sum.", True)
    await client.ask([*messages, said("assistant", "It is the sum."), said("user", "Sure?")])
    assert client.extends


@pytest.mark.parametrize("prefill", ["It is", "It is \n"])
async def test_a_prefill_keeps_its_blank_space_though_it_repeats_a_reply(simple, prefill):
    client = Client(simple)
    simple.will_say("It is the sum")
    simple.will_say("so.")
    await client.ask(START, max_tokens=6)
    await simple.conversation.complete(ChatRequest([*START, said("assistant", prefill)], TOOLS))
    assert simple.chat.decode(simple.turns[1][0]).endswith(f"assistant\n{prefill}")


@pytest.mark.parametrize("changed", ["if x:\n    a\nb", "if x:\n    a\n    b # more"])
async def test_an_edited_reply_is_a_branch_even_if_only_its_indentation_changed(simple, changed):
    client = Client(simple)
    simple.will_say("if x:\n    a\n    b")
    simple.will_say("Yes.")
    await client.ask(START)
    await simple.conversation.complete(ChatRequest([*START, said("assistant", changed), START[1]], TOOLS))
    context = simple.turns[1][0]
    assert changed in simple.chat.decode(context) and context == simple.model.ids(simple.chat.decode(context))
    client.check_tree()


async def test_a_call_whose_json_the_template_writes_otherwise_keeps_its_ids(simple):
    simple.start()
    simple.will_say(
        raw='<tool_call>{"arguments": {"note": "\\u00e9 <b>", "first": 1e0}, "name": "add"}</tool_call>'
    )
    simple.will_say("Done.")
    called = (await simple.conversation.complete(ChatRequest(START, TOOLS))).message
    await simple.conversation.complete(ChatRequest([*START, called, *results(called)], TOOLS))
    assert begins(simple.turns[1][0], simple.turns[0][0] + simple.turns[0][1])


async def test_a_call_that_the_client_was_not_given_is_not_in_its_next_context(simple):
    client = Client(simple)
    simple.will_say(calls=CALLS)
    simple.will_say("Done.")
    called = await client.ask(START, parallel_tool_calls=False)
    await client.ask([*START, called, *results(called)])
    assert len(called["tool_calls"]) == 1 and not client.extends
    client.check_tree()


@pytest.mark.parametrize("found_by", ["reply id", "call ids", "messages"])
async def test_equal_replies_at_once_each_get_their_own_continuation(simple, found_by):
    client, complete = Client(simple), simple.conversation.complete
    text, end = simple.calls_text(CALLS[:1]), simple.model.ids("<|im_end|>")
    for ids in (simple.spelled(text), simple.model.ids(text)):
        simple.will_say(raw=ids + end)
    replies = await asyncio.gather(*(complete(ChatRequest(START, TOOLS)) for _ in range(2)))
    for reply in reversed(replies):
        messages = [*START, reply.message, *results(reply.message)]
        request = ChatRequest(mangled(messages) if found_by == "messages" else messages, TOOLS)
        simple.will_say("Done.")
        await complete(
            ChatRequest(messages[-1:], TOOLS, previous_id=reply.id) if found_by == "reply id" else request
        )
    paths = [context + ids for context, ids in simple.turns[:2]]
    parents = [[begins(context, path) for path in paths].index(True) for context, _ in simple.turns[2:]]
    assert sorted(parents) == [0, 1] and (found_by == "messages" or parents == [1, 0])
    client.check_tree()


async def test_reasoning_that_comes_back_within_the_content_keeps_its_ids(tmp_path):
    speaker = Speaker(ChatModel(tmp_path, template("qwen3")), "qwen3")
    client = Client(speaker)
    speaker.will_say(
        raw='<think>\nthe sum\n</think>\n\n<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>'
    )
    speaker.will_say("Done.")
    called = await client.ask(START)
    inline = without_reasoning([called | {"content": "<think>\nthe sum\n</think>"}])
    await client.ask([*START, *inline, *results(called)])
    assert client.extends


async def test_gpt_oss_keeps_its_ids_though_its_template_orders_a_calls_header_otherwise(tmp_path):
    speaker = Speaker(ChatModel(tmp_path, template("gptoss"), tokens=["<|constrain|>"]), "gptoss")
    speaker.will_say(
        calls=CALLS, raw="<|channel|>commentary to=functions.rest <|constrain|>json<|message|>{}"
    )
    speaker.will_say("Done.")
    called = (await speaker.conversation.complete(ChatRequest(START, TOOLS))).message
    await speaker.conversation.complete(ChatRequest([*START, called, *results(called)], TOOLS))
    assert begins(speaker.turns[1][0], speaker.turns[0][0] + speaker.turns[0][1])


async def test_with_no_template_the_path_goes_on_after_the_end_token(tmp_path):
    speaker = Speaker(ChatModel(tmp_path, None, adds_start=True))
    speaker.will_say(calls=CALLS[1:])
    speaker.will_say("Done.")
    called = (await speaker.conversation.complete(ChatRequest(START, TOOLS))).message
    await speaker.conversation.complete(ChatRequest([*START, called, *results(called)], TOOLS))
    (first, ids), (second, _) = speaker.turns
    assert second == first + ids + speaker.model.ids("\n\n<tool_response>\nthe end 0\n</tool_response>")
    assert speaker.model.added(second) == ["<s>", "</s>"]


async def test_sentencepiece_adds_no_space_where_a_stop_string_cut_a_token(tmp_path):
    speaker = Speaker(ChatModel(tmp_path, kind="pieces"))
    ids = speaker.model.ids("<|im_end|>Go, the sum")[1:]
    speaker.will_say(raw=ids)
    speaker.will_say(raw=speaker.model.ids("<|im_end|>"))
    reply = (await speaker.conversation.complete(ChatRequest(START, stop=("e s",)))).message
    messages = [*START, reply, START[1]]
    await speaker.conversation.complete(ChatRequest(messages))
    assert reply["content"] == "Go, th"
    assert speaker.chat.decode(speaker.turns[1][0]) == speaker.model.rendered(messages)


@pytest.mark.parametrize(
    ("written", "options"),
    [("It is<b>", {"stop": ("<",)}), ("It is<b>", {"max_tokens": 6}), ("It is<|im_end|>", {"stop": ("|>",)})],
)
async def test_sampled_text_never_takes_the_place_of_the_token_that_ends_its_turn(simple, written, options):
    simple.start()
    simple.will_say(raw=[token for letter in written for token in simple.model.ids(letter)])
    simple.will_say("Yes.")
    await simple.conversation.complete(ChatRequest(START, **options))
    messages = [*START, said("assistant", "It is"), START[1]]
    await simple.conversation.complete(ChatRequest(messages))
    expected, context = simple.model.ids(simple.model.rendered(messages)), simple.turns[1][0]
    assert simple.model.added(context) == simple.model.added(expected)
    assert simple.chat.decode(context) == simple.chat.decode(expected)


@pytest.mark.parametrize("name", ["llama3_1", "smollm2"])
async def test_results_that_have_changed_places_between_calls_are_a_changed_history(tmp_path, name):
    speaker = Speaker(ChatModel(tmp_path, template(name)), name)
    calls = [tool_call(key, "add", {"note": f"CALL_{key}"}) for key in "ab"]

    def messages(answered):
        told = [said("tool", f"RESULT_{number}", tool_call_id=key) for number, key in enumerate(answered)]
        return [*START, said("assistant", "", tool_calls=calls), *told]

    speaker.will_say("So.")
    speaker.will_say("Yes.")
    reply = (await speaker.conversation.complete(ChatRequest(messages("ab"), TOOLS))).message
    await speaker.conversation.complete(ChatRequest([*messages("ba"), reply, START[1]], TOOLS))
    seen = speaker.chat.decode(speaker.turns[1][0])
    pairs = zip(re.findall("CALL_(.)", seen), re.findall("RESULT_(.)", seen), strict=True)
    assert dict(pairs) == {"b": "0", "a": "1"}
