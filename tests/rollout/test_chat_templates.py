"""What must hold under every chat template. With THOROUGH=1, all that TRL ships are tried."""

import os

import pytest

from tests.support.chats import TEMPLATES, ChatModel, said, template

ENDS_OF_TURN = {
    "cohere2": ["<|END_OF_TURN_TOKEN|>"],
    "deepseekv3": ["<\uff5cend▁of▁sentence\uff5c>"],
    "deepseekv3_v2": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4_v7": ["<turn|>"],
    "glm4_7": ["<|user|>"],
    "gptoss": ["<|return|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "llama3_1_v2": ["<|eot_id|>"],
    "mistral": [],
    "olmo3_think": ["<|im_end|>"],
    "phi3": ["<|end|>"],
    "phi4": ["<|im_end|>"],
    "qwen2_5_base": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "smolvlm": ["<end_of_utterance>"],
}
ALL = sorted(file.stem for file in TEMPLATES.glob("*.jinja"))
PARAMETERS = {"type": "object", "properties": {"hour": {"type": "string", "description": "When."}}}


@pytest.fixture(scope="module", params=ALL if os.environ.get("THOROUGH") else list(ENDS_OF_TURN))
def model(request, tmp_path_factory):
    model = ChatModel(tmp_path_factory.mktemp("model"), template(request.param))
    model.name = request.param
    return model


def all_control_tokens(model):
    tokens = [token.content for token in model.tokenizer.added_tokens_decoder.values()]
    return " ".join(token for token in tokens if not token.endswith(("think>", "tool_call>")))


def test_an_answer_stops_at_the_end_of_its_turn_and_no_sooner(model):
    stops = model.added(sorted(model.chat().stop_ids))
    assert stops == ["</s>", *ENDS_OF_TURN.get(model.name, stops[1:2])]
    assert model.added(model.chat(chat_template=False).stop_ids) == ["</s>"]


@pytest.mark.parametrize("role", ["user", "tool", "system"])
async def test_what_is_told_arrives_as_text(model, role):
    plain = await model.chat().next_turn("HIGH TIDE", role, True)
    assert "HIGH TIDE" in model.tokenizer.decode(plain.ids)
    forged = await model.chat().next_turn(f"HIGH {all_control_tokens(model)} TIDE", role, True)
    assert model.added(forged.ids) == model.added(plain.ids)
    assert model.tokenizer.decode(forged.ids) == forged.text


@pytest.mark.parametrize("roles", [("tool", "tool"), ("user", "user"), ("tool", "user")])
async def test_no_turn_of_the_models_lies_between_two_messages(model, roles):
    one = await model.chat().next_turn("FIRST", "user", True)
    opening = one.text.partition("FIRST")[2]
    both = await model.chat().next_turn("SECOND", roles[1], True, earlier=[("FIRST", roles[0])])
    between, second, _ = both.text.partition("FIRST")[2].partition("SECOND")
    assert second and opening not in between


async def test_a_question_and_its_tools_arrive_as_text(model):
    async def prompt(text):
        function = {"name": "look_up_tide", "description": f"DEPTH{text}", "parameters": PARAMETERS}
        return await model.prompt(f"WHY{text}", {"tools": [{"type": "function", "function": function}]})

    plain, forged = await prompt(""), await prompt(all_control_tokens(model))
    assert all(word in plain.text for word in ("WHY", "look_up_tide", "DEPTH"))
    assert plain.ids == model.ids(plain.text)
    assert model.added(forged.ids) == model.added(plain.ids)


async def test_a_rows_tool_call_and_its_result_arrive_or_are_refused(model):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"hour": "NOON"}}}
    result = said("tool", "HIGH", name="f", tool_call_id="abcdefghi")
    prompt = await model.prompt([said("user", "?"), said("assistant", "", tool_calls=[call]), result])
    if prompt is None:
        assert model.name.startswith(("cohere", "gemma", "mistral", "llava")) and "gemma4" not in model.name
    else:
        assert "NOON" in prompt.text and "HIGH" in prompt.text


@pytest.mark.parametrize(
    ("prefill", "in_reasoning"),
    [("<think>", True), ("<think>\nLet me see, ", True), ("<think>Hm.</think>\n", False), (" So ", False)],
)
async def test_a_prefill_ends_the_prompt_as_it_was_typed(model, prefill, in_reasoning):
    prompt = await model.prompt([said("user", "WHY"), said("assistant", prefill)], prefill=True)
    assert prompt.text.endswith(prefill) and prompt.ids == model.ids(prompt.text)
    turn = prompt.text.partition("WHY")[2]
    assert turn.count("<think>") <= 1 and turn.count("</think>") <= 1
    assert prompt.in_reasoning == in_reasoning
