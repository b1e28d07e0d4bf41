"""One step of learning, against equation 5 of the paper."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from areal_bus import Config
from areal_bus.errors import RunFailed
from areal_bus.learning import loss
from areal_bus.learning.learner import Learner
from areal_bus.learning.tokens import Tokens
from areal_bus.models import attention
from areal_bus.records import NOT_SAMPLED, Answer, Group, pack_ids
from areal_bus.weights.manifest import verify
from tests.support.batches import (
    equation_5,
    learner_config,
    make_batch,
    plain_samples,
    samples_of,
    trainable_copy,
)
from tests.support.models import TOKENS, make_model, plain_logprobs, plain_model

REWARDS = [[1.0, 0.0, 0.0, 1.0], [0.2, 0.9], [1.0, 1.0, 1.0], [0.0, None, 1.0, 0.5], [0.7]]
CPU = torch.device("cpu")


def learner_for(model, temperature=1.0, **train):
    return Learner(learner_config(model, temperature, **train), model, on_gpu=False)


def assert_same_gradient(learner, reference):
    assert max(weight.grad.abs().max() for weight in reference.parameters()) > 1e-3
    for ours, plain in zip(learner.pretrained.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, plain.grad, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"micro_batch_tokens": 50, "logits_chunk_tokens": 7},
        {"micro_batch_tokens": 1},
        {"activation_checkpointing": True},
        {"temperature": 0.6},
    ],
    ids=str,
)
def test_the_loss_and_gradient_equal_equation_5(tiny_model, settings):
    temperature = settings.get("temperature", 1.0)
    batch = make_batch(tiny_model, REWARDS, temperature)
    learner = learner_for(tiny_model, max_grad_norm=1e9, **settings)
    reference = trainable_copy(tiny_model)
    expected = equation_5(reference, reference, plain_samples(batch), temperature)
    expected.backward()
    assert learner.step(batch)["loss"] == pytest.approx(expected.item(), abs=1e-6)
    assert_same_gradient(learner, reference)


def test_later_minibatches_are_clipped_around_the_weights_before_the_step(tiny_model):
    batch = make_batch(tiny_model, [[1.0, 0.0, 0.5, 0.0]] * 3)
    learner = learner_for(tiny_model, minibatches=3, lr=3e-3, eps=1e-4, max_grad_norm=0.5)
    reference, samples, losses = trainable_copy(tiny_model), plain_samples(batch), []
    optimizer = torch.optim.AdamW(reference.parameters(), lr=3e-3, eps=1e-4, weight_decay=0)
    for start in (0, 4, 8):
        optimizer.zero_grad()
        losses.append(equation_5(reference, plain_model(tiny_model), samples[start : start + 4]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
    metrics = learner.step(batch)
    assert metrics["clip_share"] > 0.05
    assert metrics["loss"] == pytest.approx(sum(losses).item() / 3, abs=1e-5)
    assert_same_gradient(learner, reference)


def test_tokens_that_the_model_did_not_sample_are_read_but_not_trained_on(tiny_model):
    answers = [
        Answer.of([4, 5, 6, 7, 8], [-3.0, 0.0, 0.0, -4.0, -3.5], [0, NOT_SAMPLED, NOT_SAMPLED, 1, 1], 1.0),
        Answer.of([9, 10], [-3.0, -4.0], [0, 0], 0.0),
    ]
    batch = [Group(raw_prompt_ids=pack_ids([3, 4]), answers=answers)]
    learner, reference = learner_for(tiny_model, max_grad_norm=1e9), trainable_copy(tiny_model)
    equation_5(reference, reference, plain_samples(batch)).backward()
    assert learner.step(batch)["trained_tokens"] == 5
    assert_same_gradient(learner, reference)


@pytest.mark.parametrize("largest_mask", [0, 1 << 20])
@torch.no_grad()
def test_packed_answers_equal_one_at_a_time_and_cannot_see_each_other(tiny_model, largest_mask, monkeypatch):
    monkeypatch.setattr(attention, "_LARGEST_MASK", largest_mask)
    learner = learner_for(tiny_model)
    samples = samples_of(make_batch(tiny_model, [[0.0, 1.0, 0.0], [1.0, 0.0]]))
    packed = learner.forward(Tokens([samples[:3], samples[3:]], CPU)).logprobs_N
    alone = [
        plain_logprobs(plain_model(tiny_model), sample.prompt_ids, sample.answer.ids) for sample in samples
    ]
    torch.testing.assert_close(packed, torch.cat(alone), atol=1e-5, rtol=0)
    size = len(alone[0])
    edited = samples[0]._replace(answer=Answer.of([7] * size, [0.0] * size, [0] * size, 0.0))
    after = learner.forward(Tokens([[edited, *samples[1:3]], samples[3:]], CPU)).logprobs_N
    assert torch.equal(after[size:], packed[size:]) and not torch.equal(after[:size], packed[:size])


def test_logits_for_all_tokens_never_exist_at_once(tmp_path):
    vocabulary, chunk = 1009, 8
    model = make_model(tmp_path, vocab_size=vocabulary)
    learner = learner_for(model, logits_chunk_tokens=chunk)
    (tokens,) = learner.plan(samples_of(make_batch(model, [[0.0, 1.0] * 6])))
    rows_made, rows_saved = [], []

    def rows_of(tensor):
        is_logits = (
            isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (vocabulary,) and tensor.is_contiguous()
        )
        return tensor.numel() // vocabulary if is_logits else 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            rows_made.append(rows_of(result))
            return result

    def save(tensor):
        rows_saved.append(rows_of(tensor))
        return tensor

    with Watch(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        learner.forward(tokens)
    assert len(tokens.ids_N) > 10 * chunk
    assert max(rows_made) == chunk and sum(rows_saved) <= 2 * chunk


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny_model):
    answers = [Answer.of([4], [-1e30], [0], 1.0), Answer.of([5], [-1.0], [0], 0.0)]
    learner = learner_for(tiny_model, lr=0.1)
    assert learner.step([Group(raw_prompt_ids=pack_ids([3]), answers=answers)])["skipped_updates"] == 1
    assert all(map(torch.equal, learner.pretrained.parameters(), plain_model(tiny_model).parameters()))
    assert learner.step(make_batch(tiny_model, REWARDS))["skipped_updates"] == 0


def test_a_loss_that_is_not_finite_is_skipped_even_if_its_gradient_is(tiny_model, monkeypatch):
    monkeypatch.setitem(loss._BUILT_IN, "ppo", lambda terms: loss.ppo(terms) + math.inf)
    learner = learner_for(tiny_model, lr=0.1)
    assert learner.step(make_batch(tiny_model, REWARDS))["skipped_updates"] == 1
    assert all(map(torch.equal, learner.pretrained.parameters(), plain_model(tiny_model).parameters()))


@pytest.mark.slow
def test_a_restored_learner_goes_on_exactly_as_the_saved_one(tiny_model, tmp_path):
    first, second = (make_batch(tiny_model, REWARDS, seed=seed) for seed in range(2))
    saved, restored = learner_for(tiny_model, lr=1e-2), learner_for(tiny_model, lr=1e-2)
    saved.step(first)
    saved.save(tmp_path / "1", 1)
    restored.restore(tmp_path / "1")
    assert saved.step(second) == restored.step(second)
    assert all(map(torch.equal, saved.pretrained.parameters(), restored.pretrained.parameters()))


def test_a_published_version_is_a_plain_model_and_damage_to_it_is_noticed(tiny_model, tmp_path):
    learner, folder = learner_for(tiny_model, lr=1e-2), tmp_path / "weights" / "1"
    learner.step(make_batch(tiny_model, REWARDS))
    checksum = learner.publish(folder, 1)
    verify(folder, checksum)
    assert all(map(torch.equal, learner.pretrained.parameters(), trainable_copy(folder).parameters()))
    assert list(folder.parent.iterdir()) == [folder]
    with pytest.raises(RunFailed, match="not the version"):
        verify(folder, "0" * 32)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-len(TOKENS), 2)
        file.write(b"damage")
    with pytest.raises(RunFailed, match="damaged"):
        verify(folder, checksum)


UNEVEN = [[1.0, 0.0, 0.0, 1.0, 0.3], [0.2, 0.9], [1.0, 1.0, 1.0], [0.0, None, 1.0, 0.5]]


@pytest.mark.slow
def test_a_bf16_checkpoint_still_learns_at_a_rate_of_1e_6(tmp_path):
    model = make_model(tmp_path, dtype=torch.bfloat16)
    learner = Learner(learner_config(model, lr=1e-6).model_copy(update={"dtype": "bfloat16"}), model, False)
    batch = make_batch(model, UNEVEN)
    learner.step(batch)
    states = [tensor for state in learner.optimizer.state.values() for tensor in state.values()]
    assert {tensor.dtype for tensor in (*states, *learner.pretrained.parameters())} == {torch.float32}
    moved = torch.cat(
        [
            (a != b).flatten()
            for a, b in zip(learner.pretrained.parameters(), plain_model(model).parameters(), strict=True)
        ]
    )
    assert moved.float().mean() > 0.9
    trained = trainable_copy(model)
    trained.load_state_dict(learner.pretrained.state_dict())
    before, after = (
        equation_5(weights, plain_model(model), plain_samples(batch))
        for weights in (plain_model(model), trained)
    )
    assert after < before - 1e-4


PROMPT = list(range(3, 20)) * 9  # longer than a block of vLLM's prefix cache


@pytest.mark.slow
def test_a_step_on_two_threads_gives_the_same_weights_each_time(tmp_path):
    model = make_model(tmp_path, hidden_size=128, intermediate_size=512)  # wide enough to be split up
    answers = [
        Answer.of(PROMPT[n:], [-3.0] * len(PROMPT[n:]), [0] * len(PROMPT[n:]), n % 2.0) for n in range(8)
    ]
    learners = [Learner(learner_config(model), model, on_gpu=False) for _ in range(2)]
    torch.set_num_threads(2)
    try:
        for learner in learners:
            assert learner.step([Group(raw_prompt_ids=pack_ids(PROMPT), answers=answers)])["grad_norm"] > 0
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, *(learner.pretrained.parameters() for learner in learners)))


def config_for(model):
    return Config(model=str(model), output="unused", data={"train": "unused"}, train={"lr": 0.01})


@pytest.mark.gpu
def test_a_trainer_that_reserved_its_memory_takes_no_more_in_a_step(tiny_model):
    learner = Learner(config_for(tiny_model), tiny_model, on_gpu=True)
    learner.reserve_memory(context=512)
    reserved = torch.cuda.memory_reserved()
    answers = [Answer.of([5] * 200, [-3.0] * 200, [0] * 200, float(reward)) for reward in range(8)]
    learner.step([Group(raw_prompt_ids=pack_ids([4] * 100), answers=answers)] * 4)
    assert torch.cuda.memory_reserved() <= 1.1 * reserved
