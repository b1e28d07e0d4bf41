"""Reading reasoning and tool calls from what the model writes."""

import random
import re

import pytest
from trl.chat_template_utils import add_response_schema

from areal_bus.rollout.calls import ChatRequest
from areal_bus.rollout.requests.chats import tool_call
from tests.support.chats import ChatModel, said, template
from tests.support.speakers import Speaker, tool

FAMILIES = """qwen3 qwen3_coder glm4moe llama3_1 gptoss mistral_large_4 deepseekv3_v2 deepseekv3_v5
deepseekv4_1_flash muse_spark gemma4 inkling lfm2_v2 olmo3_instruct smollm2""".split()  # noqa: SIM905
QUESTION = [said("user", "Why?")]
TOOLS = [
    tool(
        "write",
        text={"type": "string"},
        count={"type": "integer"},
        items={"type": "array"},
        place={"$ref": "#/$defs/Place"},
        untyped={},
    )
]


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    class Speakers(dict):
        def __missing__(self, name):
            self[name] = Speaker(ChatModel(tmp_path_factory.mktemp("model"), template(name)), name)
            return self[name]

    return Speakers()


def parsed(chat, text, tools=TOOLS, end="</s>", messages=QUESTION):
    return chat.format.parse(chat.format.render(messages, ChatRequest(messages, tools)), text, end, tools)


def turn_with(speaker, calls):
    prompt = speaker.chat.format.render(QUESTION, ChatRequest(QUESTION)).escaped
    return "</think>" * prompt.rstrip().endswith("<think>") + speaker.calls_text(calls)


def calls_of(message):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_come_back_with_their_types_and_text_to_the_letter(speakers, name):
    speaker = speakers[name]
    for text in ("12", "true", '  if a < b:\n\tsay("é", {x: 1})\n', ""):
        calls = [("write", {"text": text, "count": 12, "items": [1, None, True], "untyped": 2.5})]
        assert calls_of(parsed(speaker.chat, turn_with(speaker, calls))) == calls


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_or_damaged_is_whole_or_else_text(speakers, name):
    speaker, rng = speakers[name], random.Random(0)
    calls = [("write", {"text": "abc", "count": 12})]
    whole, chat = turn_with(speaker, calls), speaker.chat
    prompt = chat.format.render(QUESTION, ChatRequest(QUESTION, TOOLS))
    for length in range(len(whole)):
        message = chat.format.parse(prompt, whole[:length], "", TOOLS)
        assert calls_of(message) in ([], calls)
        assert calls_of(message) or "abc" not in whole[:length] or "abc" in str(message)
        damaged = whole[:length] + rng.choice('<>{}["\\\0') + whole[length + 1 :]
        assert isinstance(chat.format.parse(prompt, damaged, "</s>", TOOLS)["content"], str)


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "write", "arguments": {"count": 1}',
        '{"arguments": {}}',
        '{"name": "", "arguments": {}}',
        '{"name": 7, "arguments": {}}',
        '{"name": "write", "arguments": [1]}',
        '{"name": "write", "arguments": "{}"}',
        '{"name": "write", "arguments": {"count": NaN}}',
        '{"name": "write", "arguments": {"count": 1e999}}',
        '{"name": "write", "arguments": {"text": "\\ud800"}}',
        pytest.param('{"name": "write", "arguments": {"items": %s}}' % ("[" * 60 + "]" * 60), id="deep"),
        pytest.param(
            '{"name": "write", "arguments": {"items": %s}}' % ("[" * 9999 + "]" * 9999), id="deeper"
        ),
        "[]",
        "",
    ],
)
def test_a_broken_call_comes_back_as_text_with_its_neighbours(speakers, call):
    text = f'So <tool_call>{{"name": "write", "arguments": {{}}}}</tool_call>\n<tool_call>{call}</tool_call>'
    message = parsed(speakers["qwen3"].chat, f"<think>Hm.</think>{text}")
    assert message == said("assistant", text, reasoning_content="Hm.")


@pytest.mark.parametrize(
    "call", ["write(1)", "write(**a)", "write(text=open('x'))", "write(items={1})", "x = 1", ""]
)
def test_a_call_in_python_is_never_run_and_takes_only_named_literals(speakers, call):
    text = f"<function_calls>{call}</function_calls>"
    assert parsed(speakers["olmo3_instruct"].chat, text) == said("assistant", text)


def test_a_call_in_python_may_name_a_tool_with_a_hyphen(speakers):
    text = '<|tool_call_start|>[look-up(text="a-b(c)"), files.read-all()]<|tool_call_end|>'
    assert calls_of(parsed(speakers["lfm2_v2"].chat, text)) == [
        ("look-up", {"text": "a-b(c)"}),
        ("files.read-all", {}),
    ]


def test_a_value_between_tags_may_be_written_as_python(speakers):
    given = "<parameter=items>\n['a']\n</parameter><parameter=place>\n{\"x\": true}\n</parameter>"
    message = parsed(
        speakers["qwen3_coder"].chat, f"<tool_call><function=write>{given}</function></tool_call>"
    )
    assert calls_of(message) == [("write", {"items": ["a"], "place": {"x": True}})]


def test_an_argument_may_spell_the_tag_that_closes_its_call(speakers):
    calls = [("write", {"text": "end with </tool_call> there"})]
    for speaker in (speakers["qwen3"], speakers["qwen3_coder"], speakers["glm4moe"]):
        assert calls_of(parsed(speaker.chat, speaker.calls_text(calls))) == calls


def test_text_is_left_as_it_is_where_there_is_nothing_to_read(speakers):
    call = ' <tool_call>{"name": "write", "arguments": {}}</tool_call>\n'
    assert parsed(speakers["qwen3"].chat, call, tools=[]) == said("assistant", call)
    assert parsed(speakers["qwen3"].chat, "Use <think>a</think>.") == said(
        "assistant", "Use <think>a</think>."
    )
    assert parsed(speakers["smollm2"].chat, "<think>a</think>b") == said("assistant", "<think>a</think>b")
    assert parsed(speakers["llama3_1"].chat, '{"name": "Ada"}') == said("assistant", '{"name": "Ada"}')


def test_reasoning_that_the_prompt_opened_or_a_limit_cut_off_is_not_the_answer(speakers):
    chat, begun = speakers["qwen3"].chat, [*QUESTION, said("assistant", "<think>\nFirst,")]
    assert parsed(chat, "<think>Hm", end="") == said("assistant", "", reasoning_content="Hm")
    assert parsed(chat, " a</think>b", messages=begun) == said("assistant", "b", reasoning_content="First, a")
    opened = speakers["qwen3_5_think"].chat
    assert parsed(opened, "a\n</think>\n\nb") == said("assistant", "b", reasoning_content="a")


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "lfm2_2_5", "olmo3_think"])
def test_reasoning_goes_back_through_the_key_that_the_template_reads(speakers, name):
    call = {"id": "a", "type": "function", "function": {"name": "write", "arguments": {}}}
    reply = said("assistant", "TEXT", reasoning_content="THOUGHT", tool_calls=[call])
    messages = [*QUESTION, reply, said("tool", "1", tool_call_id="a")]
    text = speakers[name].chat.format.render(messages, ChatRequest(messages, TOOLS)).escaped
    assert (text.count("THOUGHT"), text.count("TEXT")) == (1, 1)


def test_older_mistral_templates_list_their_calls_and_take_only_short_ids(tmp_path):
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] ["
        "{% for c in m.tool_calls %}{{ raise_exception('') if c.id|length != 9 }}{{ c.function | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}]</s>{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    chat = ChatModel(tmp_path, source).chat()
    text = '[TOOL_CALLS] [{"name": "a", "arguments": {"n": 1}}, {"name": "b", "arguments": {}, "id": "x"}]'
    assert calls_of(parsed(chat, text)) == [("a", {"n": 1}), ("b", {})]
    assert not chat.format.takes_any_call_id


@pytest.mark.parametrize("name", ["qwen3_6", "glm4moe"])
def test_a_tokenizers_own_response_template_does_not_trim_the_code_in_an_argument(speakers, name, tmp_path):
    model, speaker = ChatModel(tmp_path, template(name)), speakers[name]
    add_response_schema(model.tokenizer).save_pretrained(tmp_path)
    end = speaker.chat.decode(speaker._end(calls=True))
    calls = [("write", {"text": "    return 1\n"})]
    assert calls_of(parsed(model.chat(), turn_with(speaker, calls), end=end)) == calls


def test_a_tokenizers_own_response_template_reads_a_format_that_we_do_not_know(tmp_path):
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}(({{ c.function | tojson }})){% endfor %}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    model = ChatModel(tmp_path, source)
    assert model.chat().format.is_plain
    fields = {"content": {}, "tool_calls": {"open": "((", "close": "))", "content": "json", "repeats": True}}
    model.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model.tokenizer.save_pretrained(tmp_path)
    chat = model.chat(prefill=True)
    assert calls_of(parsed(chat, '(({"name": "write", "arguments": {}}))', end="<|im_end|>")) == [
        ("write", {})
    ]
    assert parsed(chat, "(({oh))", end="<|im_end|>") == said("assistant", "(({oh))")


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_where_a_turn_holds_one_call_each_is_followed_by_its_own_result(speakers, name):
    calls = [tool_call(key, "write", {"text": f"CALL_{key}"}) for key in "ab"]
    results = [said("tool", f"RESULT_{key}", tool_call_id=key) for key in "ba"]
    messages = [*QUESTION, said("assistant", "", tool_calls=calls), *results]
    text = speakers[name].chat.format.render(messages, ChatRequest(messages, TOOLS)).escaped
    assert re.findall(r"(?:CALL|RESULT)_.", text) == ["CALL_b", "RESULT_b", "CALL_a", "RESULT_a"]


def test_a_tokenizers_own_response_template_reads_reasoning_that_we_do_not_know(tmp_path):
    model = ChatModel(tmp_path, template("qwen3").replace("think>", "ponder>"))
    fields = {
        "content": {},
        "reasoning_content": {"open": "<ponder>", "close": "</ponder>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True},
    }
    model.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    model.tokenizer.save_pretrained(tmp_path)
    message = parsed(model.chat(), "<ponder>Hm.</ponder>So.", end="<|im_end|>")
    assert message == said("assistant", "So.", reasoning_content="Hm.")


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma4"])
async def test_the_token_that_follows_calls_ends_a_chats_turn_and_no_other(speakers, name):
    speaker = speakers[name]
    end = speaker.model.ids(speaker.family.end_of_calls)
    speaker.start()
    speaker.will_say(raw=speaker.model.ids(speaker.calls_text([("write", {"count": 1})])) + end)
    reply = await speaker.conversation.complete(ChatRequest(QUESTION, TOOLS))
    assert reply.finish == "tool_calls" and speaker.chat.stop_ids.isdisjoint(end)
