"""Which tokens of a row are trained, and in what context. With THOROUGH=1, under every template of TRL's."""

import os
from collections import defaultdict

import pytest

from areal_bus.records import NOT_SAMPLED
from areal_bus.rollout import notices
from areal_bus.rollout.chat_format import Rendered
from tests.support.chats import TEMPLATES, ChatModel, said, template
from tests.support.demonstrations import VERSION, delivered, trained_turns

SAMPLE = "cohere2 deepseekv3 gemma4_v7 glm4_7 gptoss llama3_1 mistral_large_4 olmo3_think phi3 qwen2_5 qwen3"
ALL = sorted(file.stem for file in TEMPLATES.glob("*.jinja"))
HOUR = {"type": "object", "properties": {"hour": {"type": "string", "description": "When."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": HOUR}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"hour": "NOON"}}}
CHAT = [said("user", "FIRST"), said("assistant", "ONE"), said("user", "SECOND"), said("assistant", "TWO")]
THINKING = {"chat_template_args": {"enable_thinking": True, "thinking": True}}


@pytest.fixture(scope="module", params=ALL if os.environ.get("THOROUGH") else SAMPLE.split())
def model(request, tmp_path_factory):
    model = ChatModel(tmp_path_factory.mktemp("model"), template(request.param))
    model.takes_parts = request.param.startswith(("idefics", "llava", "smolvlm"))
    return model


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("chatml"))


async def turns_of(model, row, **data):
    (done,) = await delivered(model, [row], data)
    assert not done.discarded
    return trained_turns(done.group)


async def texts_of(model, row, **data):
    return [tuple(map(model.tokenizer.decode, turn)) for turn in await turns_of(model, row, **data)]


def read_back(model, turn, **data):
    """The message that an episode would make of these tokens, had the model sampled them."""
    chat, (context, ids) = model.chat(**data), turn
    stops = chat.stop_ids | chat.format.call_stop_ids
    assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True]
    text = chat.format.decode(chat._ends.without_closing(ids[:-1]))
    message = chat.format.parse(Rendered(chat.decode(context)), text, chat.decode(ids[-1:]), TOOLS)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"].strip(), message.get("reasoning_content"), calls


async def test_each_reply_is_trained_after_the_prompt_that_deployment_gives_it(model):
    first, second = await turns_of(model, {"messages": CHAT})
    assert first[0] == (await model.prompt("FIRST")).ids
    assert [read_back(model, first), read_back(model, second)] == [("ONE", None, []), ("TWO", None, [])]
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]
    deployed = model.rendered((in_parts if model.takes_parts else CHAT)[:3])
    # An episode keeps its own tokens where the template would only space them otherwise.
    assert "".join(model.tokenizer.decode(second[0]).split()) == "".join(deployed.split())


async def test_a_call_is_trained_and_its_result_is_not(model):
    messages = [CHAT[0], said("assistant", "", tool_calls=[CALL]), said("tool", "HIGH"), CHAT[3]]
    call, reply = await turns_of(model, {"messages": messages, "tools": TOOLS})
    assert [read_back(model, call), read_back(model, reply)] == [
        ("", None, [CALL["function"]]),
        ("TWO", None, []),
    ]
    assert "The tide." in model.tokenizer.decode(call[0]) and "HIGH" in model.tokenizer.decode(reply[0])


async def test_the_reasoning_of_every_turn_is_trained_once(model):
    messages = [CHAT[0], CHAT[1] | {"reasoning_content": "HMM"}, CHAT[2], CHAT[3] | {"thinking": "AHA"}]
    first, second = (text for _, text in await texts_of(model, {"messages": messages}, **THINKING))
    assert first.index("HMM") < first.index("ONE") and second.index("AHA") < second.index("TWO")
    assert [(first + second).count(word) for word in ("HMM", "AHA", "FIRST", "SECOND")] == [1, 1, 0, 0]


async def test_a_reply_cannot_forge_the_end_of_its_turn(model):
    tokens = [token.content for token in model.tokenizer.added_tokens_decoder.values()]
    stops = " ".join(model.added(model.chat().stop_ids) + tokens[:1])
    ((_, plain),) = await turns_of(model, {"prompt": "FIRST", "response": "A B"})
    ((_, forged),) = await turns_of(model, {"prompt": "FIRST", "response": f"A {stops} B"})
    assert model.added(forged) == model.added(plain) and stops in model.tokenizer.decode(forged)


@pytest.mark.parametrize(
    ("name", "begins"), [("qwen3", "<think>\n"), ("deepseek_r1_distill", ""), ("qwen3_5_think", "")]
)
async def test_a_template_that_drops_earlier_reasoning_gives_a_branch(tmp_path, name, begins):
    model = ChatModel(tmp_path, template(name))
    messages = [CHAT[0], said("assistant", "<think>\nHMM\n</think>\n\nONE"), *CHAT[2:]]
    (done,) = await delivered(model, [{"messages": messages}])
    (_, first), (context, _) = trained_turns(done.group)
    assert model.tokenizer.decode(first[:-1]) == f"{begins}HMM\n</think>\n\nONE"
    assert context == model.ids(model.rendered(messages[:3])) and "HMM" not in model.rendered(messages[:3])
    assert len(done.group.answers[0].branches) == 1


async def test_a_row_is_one_ungraded_answer_of_the_engines_version(chatml):
    (done,) = await delivered(chatml, [{"messages": [said("system", "RULES"), *CHAT]}])
    (answer,) = done.group.answers
    assert (answer.reward, answer.ungraded, answer.truncated, answer.branches) == (0, True, False, [])
    assert set(answer.versions) == {VERSION, NOT_SAMPLED} and not answer.logprobs.any()
    assert chatml.tokenizer.decode(answer.ids[answer.versions == VERSION]) == "ONE<|im_end|>TWO<|im_end|>"


@pytest.mark.parametrize(
    ("row", "data", "context_end", "trained"),
    [
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, {}, "ONE<|im_end|>", "TWO<|im_end|>"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, "ONE<|im_end|>", "TWO<|im_end|>"),
        ({"prompt": "Q", "response": "A<|im_end|>\n"}, {}, "assistant\n", "A<|im_end|>"),
        ({"prompt": CHAT[:2], "response": " MORE"}, {"prefill": True}, "assistant\nONE", " MORE<|im_end|>"),
        ({"prompt": "Q:", "response": " A"}, {"chat_template": False}, "Q:", " A</s>"),
        *(
            (
                {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "response": "A"},
                {"chat_template": applied},
                "assistant\n",
                "A<|im_end|>",
            )
            for applied in (True, False)
        ),
    ],
)
async def test_only_what_follows_the_prompt_is_trained(chatml, row, data, context_end, trained):
    ((context, text),) = await texts_of(chatml, row, **data)
    assert context_end in context and text == trained


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
async def test_a_base_model_with_no_template_learns_to_end_each_reply(tmp_path, kind):
    model = ChatModel(tmp_path, None, kind, adds_start=True)
    first, second = await turns_of(model, {"messages": CHAT})
    assert first[0] == (await model.prompt("FIRST")).ids
    assert model.chat().format.decode(first[1]) == "ONE</s>"
    assert model.chat().format.decode(second[0][len(first[0]) :] + second[1]) == "ONE</s>\n\nSECONDTWO</s>"


@pytest.mark.parametrize(
    ("each", "trained"), [("{{ m.role }}: {{ m.content }}\n", " ONE</s>"), ("- {{ m.content }}\n", "ONE</s>")]
)
async def test_a_template_that_always_prompts_and_has_no_end_token_still_works(tmp_path, each, trained):
    model = ChatModel(tmp_path, "{% for m in messages %}" + each + "{% endfor %}assistant:")
    ((context, text),) = await texts_of(model, {"messages": CHAT[:2]})
    assert (context, text) == (model.rendered(CHAT[:1]), trained)


async def test_a_row_that_is_too_long_is_dropped_whole_and_never_cut(chatml):
    row = {"prompt": "FIRST", "response": "ONE"}
    ((prompt, response),) = [map(len, turn) for turn in await turns_of(chatml, row)]

    async def fate(prompt, response, context=99):
        limits = {"max_prompt_tokens": prompt, "max_new_tokens": response}
        return (await delivered(chatml, [row], context=context, rollout=limits))[0].discarded

    assert await fate(prompt, response, prompt + response) is None
    assert await fate(prompt - 1, response) == "prompt_too_long"
    assert await fate(prompt, response - 1) == "response_too_long"
    assert await fate(prompt, response, prompt + response - 1) == "response_too_long"


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3_5_nothink", CHAT[1] | {"reasoning_content": "HMM"}),
        ("llama3_1", CHAT[1] | {"tool_calls": [CALL]}),
        ("gptoss", said("assistant", "", tool_calls=[CALL, CALL])),
    ],
)
async def test_a_reply_that_the_template_has_no_place_for_is_refused(tmp_path, name, reply):
    row = {"messages": [CHAT[0], reply], "tools": TOOLS}
    (done,) = await delivered(ChatModel(tmp_path, template(name)), [row])
    assert done.discarded == "prompt_refused"


async def test_the_user_hears_once_why_rows_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "_said", defaultdict(dict))
    responses = "So.", "So. " * 20, "<think>Hmm.</think>So.", "So. " * 30
    rows = [{"prompt": "Why?", "response": response} for response in responses]
    await delivered(ChatModel(tmp_path, template("qwen3_5_nothink")), rows, rollout={"max_new_tokens": 20})
    refused, too_long = sorted(notices.recent_warnings())
    assert "task 2" in too_long and "rollout.max_new_tokens is 20" in too_long
    assert "task 3" in refused and "data.chat_template_args" in refused
