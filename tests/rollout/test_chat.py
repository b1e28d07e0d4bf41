import json
import shutil

import pytest
from jinja2 import TemplateError
from tokenizers import AddedToken
from transformers import AutoTokenizer

from areal_bus.config.load import default_config
from areal_bus.errors import UserError
from areal_bus.rollout.chat import Chat
from tests.support.chats import CHATML, ChatModel, said, template
from tests.support.models import END, OTHER_END


async def test_a_turn_is_closed_exactly_once(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}a:"
    )
    chat, encode = Chat(model, default_config([]).data), AutoTokenizer.from_pretrained(model).encode
    assert chat.stop_ids == {END, OTHER_END}
    assert (await chat.next_turn("no", "user", after_a_stop=True)).ids == encode("u:no<end>a:")
    assert (await chat.next_turn("no", "tool", after_a_stop=False)).ids == encode("<end>t:no<end>a:")


async def test_two_closing_tokens_are_not_written_again(tmp_path):
    model = ChatModel(tmp_path, template("cohere2"))
    assert (await model.chat().next_turn("no", "user", True)).text.startswith("<|START_OF_TURN_TOKEN|><|USER")
    assert await model.chat().text(model.ids("7<|END_RESPONSE|>")) == "7"


async def test_the_next_speaker_is_named_unless_the_model_has_done_so(tmp_path):
    model = ChatModel(tmp_path, template("glm4_7"), stops=["<|user|>", "<|observation|>"])
    for last, start in ("<|user|>", "no"), ("</s>", "<|user|>no"):
        told = await model.chat().next_turn("no", "user", True, last_id=model.ids(last)[0])
        assert model.tokenizer.decode(told.ids).startswith(start)


async def test_a_message_that_no_role_can_carry_is_an_error(tmp_path):
    chat = ChatModel(tmp_path, "{{ messages[0].content }}").chat()
    with pytest.raises(TemplateError, match=r"would leave out .*: tool"):
        await chat.next_turn("7", "tool", True)


async def test_with_the_template_off_only_its_own_prompts_stop_at_its_end_of_turn(tmp_path):
    model = ChatModel(tmp_path)

    async def stops(text):
        prompt = await model.prompt(text, chat_template=False)
        return model.added(sorted(model.chat(chat_template=False).stop_ids_for(prompt)))

    assert await stops(model.rendered([said("user", "Why?")])) == ["</s>", "<|im_end|>"]
    assert await stops("Why <|im_end|>?") == await stops("[INST] Why? [/INST]") == ["</s>"]


async def test_a_reward_sees_every_token_but_those_that_end_or_pad_a_turn(tmp_path):
    source = CHATML.replace("{{ m.content }}", "<answer>{{ m.content }}</answer>")
    model = ChatModel(
        tmp_path, source, tokens=[AddedToken(tag, special=True) for tag in ("<answer>", "</answer>")]
    )
    ids = model.ids("<s><|im_start|><answer>7</answer><pad><|im_end|></s>")
    assert await model.chat().text(ids) == "<s><|im_start|><answer>7</answer>"
    assert await model.chat().text(ids, skip_special=True) == "7"
    assert await model.chat().whole_text(ids) == "<s><|im_start|><answer>7</answer><pad><|im_end|></s>"
    assert await model.chat(chat_template=False).text(model.ids("4<|im_end|>2")) == "4<|im_end|>2"


async def test_tools_go_to_a_template_that_takes_them_and_are_otherwise_listed(tmp_path):
    tools = [{"type": "function", "function": {"name": "tide", "description": "Its height."}}]
    qwen = ChatModel(tmp_path / "qwen", template("qwen3"))
    assert (await qwen.prompt("Why?", {"tools": tools})).text == qwen.rendered(
        [said("user", "Why?")], tools=tools
    )
    listed = f"You can call these tools:\n{json.dumps(tools[0])}\n\nWhy?"
    assert (await qwen.prompt("Why?", {"tools": tools}, chat_template=False)).text == listed
    assert (await ChatModel(tmp_path / "bare", None).prompt("Why?", {"tools": tools})).text == listed


async def test_a_prefill_needs_its_setting_and_follows_the_filled_question(tmp_path):
    model = ChatModel(tmp_path, tokens=[AddedToken("<think>", special=True)])
    row = [said("user", "Why <think>?"), said("assistant", "<think>\n<|im_end|>")]
    with pytest.raises(UserError, match=r"data\.prefill=true"):
        model.task(row)
    settings = {"prefill": True, "prompt_template": "{prompt} Be brief."}
    prompt = await model.prompt(row, **settings)
    assert prompt.text == model.rendered([said("user", "Why <think>? Be brief.")]) + "<think>\n<|im_end|>"
    assert model.added(prompt.ids) == ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<think>"]
    plain = await model.prompt(row, **settings, chat_template=False)
    assert plain.text == "Why <think>? Be brief.\n\n<think>\n<|im_end|>"
    assert model.added(plain.ids) == ["<think>"] and plain.in_reasoning


@pytest.mark.parametrize(
    ("name", "prefill", "ending"),
    [
        ("gptoss", "So", "assistant<|channel|>final<|message|>So"),
        ("gptoss", "<|channel|>analysis<|message|>So", "<|start|>assistant<|channel|>analysis<|message|>So"),
        ("gemma4_v7", "<|channel>thought\nSo", "<|turn>model\n<|channel>thought\nSo"),
        ("qwen3_5_think", "Hm.</think>So", "assistant\n<think>\nHm.</think>So"),
        ("qwen3_5_nothink", "<think>", "assistant\n<think>"),
    ],
)
async def test_a_prefill_takes_the_place_of_the_templates_own_opening(name, prefill, ending, tmp_path):
    model = ChatModel(tmp_path, template(name))
    prompt = await model.prompt([said("user", "Why?"), said("assistant", prefill)], prefill=True)
    assert prompt.text.endswith(ending) and prompt.ids == model.ids(prompt.text)
