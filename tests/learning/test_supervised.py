"""A supervised step and a held-out loss, against plain transformers with labels of its own."""

import pytest
import torch

from areal_bus.engines.load import load_engine
from areal_bus.learning.learner import Learner
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.system.threads import race
from tests.support.batches import trainable_copy
from tests.support.chats import ChatModel, said, template
from tests.support.demonstrations import delivered, supervised_config
from tests.support.models import make_model

# transformers makes the mask from the generation block, by way of the tokens' offsets.
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
ASKED = said("user", "What is the sum?")
CHATS = [
    [ASKED, said("assistant", "7")],
    [ASKED, said("assistant", "7")],
    [ASKED, said("assistant", "It is the end of the start, and then a good deal more than that.")],
    [said("system", "Be brief."), ASKED, said("assistant", "No."), ASKED, said("assistant", "It is 7.")],
    [
        ASKED,
        said("assistant", "Look."),
        said("tool", "3 and 4"),
        said("assistant", "So 7."),
        *[ASKED, said("assistant", "7")] * 2,
    ],
]
ROWS = [{"messages": chat} for chat in CHATS]


def with_weights(folder, source):
    make_model(folder, vocab_size=320)
    return ChatModel(folder, source)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_weights(tmp_path_factory.mktemp("marked"), MARKED)


def plain_loss(model, reference):
    options = {"return_assistant_tokens_mask": True, "return_tensors": "pt", "padding": True}
    batch = model.tokenizer.apply_chat_template(CHATS, **options)
    labels = batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)
    return reference(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


async def assert_same_step(model, rows, reference, expected, **settings):
    expected.backward()
    settings["train"] = settings.get("train", {}) | {"max_grad_norm": 1e9}
    batch = [done.group for done in await delivered(model, rows, **settings)]
    learner = Learner(supervised_config(model, rows, **settings), model.folder, on_gpu=False)
    assert learner.step(batch)["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert max(weight.grad.abs().max() for weight in reference.parameters()) > 1e-3
    for ours, plain in zip(learner.pretrained.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, plain.grad, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train": {"micro_batch_tokens": 90, "logits_chunk_tokens": 7}},
        {"train": {"micro_batch_tokens": 1}},
        {"rollout": {"temperature": 0.6, "group_size": 3}},
    ],
    ids=str,
)
async def test_the_loss_and_gradient_equal_those_of_transformers(model, settings):
    reference = trainable_copy(model.folder)
    await assert_same_step(model, ROWS, reference, plain_loss(model, reference), **settings)


async def test_turns_that_the_template_rewrites_train_as_if_each_were_a_row(tmp_path):
    model = with_weights(tmp_path, template("qwen3"))
    chat = [ASKED, said("assistant", "7", reasoning_content="Hmm."), ASKED]
    chat += [said("assistant", "Still 7.", reasoning_content="As before."), ASKED, said("assistant", "Yes.")]
    whole = [model.rendered(chat[:end], add_generation_prompt=False).rstrip("\n") for end in (2, 4, 6)]
    batch = model.tokenizer(whole, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, end in enumerate((1, 3, 5)):
        labels[row, : len(model.ids(model.rendered(chat[:end])))] = -100
    reference = trainable_copy(model.folder)
    expected = reference(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss
    await assert_same_step(model, [{"messages": chat}], reference, expected)


async def test_the_held_out_loss_equals_that_of_transformers(model):
    config = supervised_config(model, ROWS, dtype="float32", rollout={"temperature": 0.6})
    engine = await load_engine(config, model.folder, False)
    groups = [done.group for done in await race(engine.run(), delivered(model, ROWS, engine=engine))]
    evaluations = Evaluations({"chats": ROWS}, samples=1)
    evaluations.open([(0, "chats")])
    *_, line = (
        evaluations.record_answers(EvalTask(0, "chats", row), group.answers)
        for row, group in enumerate(groups)
    )
    assert line["loss"] == pytest.approx(plain_loss(model, trainable_copy(model.folder)).item(), abs=1e-4)
    assert (line["accuracy"], line["skipped_tasks"], line["grading_errors"]) == (None, 0, 0)
