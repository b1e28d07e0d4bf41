"""The trainer over several ranks."""

import ctypes
import threading
from unittest import mock

import psutil
import pytest
import torch

from areal_bus.learning import checkpoint_writer
from areal_bus.learning import learner as learning
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.models import onednn
from areal_bus.weights.tensors import whole
from tests.support.batches import (
    equation_5,
    learner_config,
    make_batch,
    plain_samples,
    samples_of,
    trainable_copy,
)
from tests.support.models import make_model, plain_model
from tests.support.teams import on_ranks

pytestmark = pytest.mark.slow
M_MMAP_THRESHOLD = -3
UNEVEN = [[1.0, 0.0, 0.0, 1.0, 0.3], [0.2, 0.9], [1.0, 1.0, 1.0], [0.0, None, 1.0, 0.5]]


def gradients(ranks, model, cases, on_gpu=False):
    found = []
    for batch, settings in cases:
        learner = Learner(learner_config(model, max_grad_norm=1e9, **settings), model, on_gpu, ranks)
        passes = len(learner.plan(samples_of(batch)))
        metrics = learner.step(batch)
        found.append(
            (passes, metrics, [whole(weight.grad).cpu() for weight in learner.pretrained.parameters()])
        )
    return found


def train(ranks, model, batches, folder):
    learner = Learner(learner_config(model, lr=1e-2, eps=1e-3, minibatches=2), model, False, ranks)
    if (folder / "checkpoint").exists():
        learner.restore(folder / "checkpoint")
    for batch in batches:
        learner.step(batch)
    learner.save(folder / "saved", 1)
    learner.publish(folder / "published", 1)
    return [whole(weight.detach()) for weight in learner.pretrained.parameters()]


def own_memory():
    """Mapped files do not count: the kernel shares them between ranks, and takes them back at need."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def peak_memory_beyond_the_shards(ranks, model, target):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor stops counting
    before, peaks, stop = own_memory(), [0], threading.Event()

    def watch():
        while not stop.wait(0.002):
            peaks.append(own_memory() - before)

    threading.Thread(target=watch, daemon=True).start()
    learner = Learner(learner_config(model), model, False, ranks)
    learner.publish(target, 0)
    stop.set()
    return max(peaks), sum(weight.to_local().nbytes for weight in learner.pretrained.parameters())


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_the_gradient_does_not_depend_on_ranks_or_micro_batches(tmp_path, tied):
    model = make_model(tmp_path / "model", tie_word_embeddings=tied)
    batch = make_batch(model, UNEVEN)
    cases = [
        (batch, {}),
        (batch, {"micro_batch_tokens": 45, "activation_checkpointing": True, "logits_chunk_tokens": 7}),
    ]
    reference = trainable_copy(model)
    loss = equation_5(reference, reference, plain_samples(batch))
    loss.backward()
    one, (two, other_rank) = gradients(ALONE, model, cases), on_ranks(2, tmp_path, gradients, model, cases)
    assert two[0][0] == 1 and two[1][0] == other_rank[1][0] >= 2 and one[1][0] >= 3
    for _, metrics, found in (*one, *two):
        assert metrics == pytest.approx(one[0][1] | {"loss": loss.item()}, abs=1e-5)
        torch.testing.assert_close(
            found, [weight.grad for weight in reference.parameters()], atol=2e-6, rtol=1e-4
        )


def gradients_through_onednn(*arguments):
    with mock.patch.multiple(onednn, is_faster=lambda: True, SMALLEST_WEIGHT=0):
        return gradients(*arguments)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gives_the_same_gradient_on_sharded_and_checkpointed_layers(tiny_model, tmp_path):
    cases = [(make_batch(tiny_model, UNEVEN), {"activation_checkpointing": True, "logits_chunk_tokens": 7})]
    [(_, _, plain)] = gradients(ALONE, tiny_model, cases)
    sharded, _ = on_ranks(2, tmp_path, gradients_through_onednn, tiny_model, cases)
    for _, _, found in (*gradients_through_onednn(ALONE, tiny_model, cases), *sharded):
        torch.testing.assert_close(found, plain, atol=2e-6, rtol=1e-4)


def test_a_users_loss_that_writes_in_place_gives_the_same_gradient(tiny_model, tmp_path, capfd):
    (tmp_path / "mine.py").write_text(
        "def plain(terms): return terms.logprobs * -terms.advantage\n"
        "def in_place(terms):\n"
        "    terms.behaviour_logprobs.zero_()\n"
        "    return terms.logprobs.mul_(terms.advantage.neg_())\n"
    )
    batch = make_batch(tiny_model, UNEVEN)
    cases = [(batch, {"algorithm": {"loss": f"{tmp_path}/mine.py:{name}"}}) for name in ("plain", "in_place")]
    one, (two, _) = gradients(ALONE, tiny_model, cases), on_ranks(2, tmp_path, gradients, tiny_model, cases)
    for _, _, found in (one[1], *two):
        torch.testing.assert_close(found, one[0][2], atol=2e-6, rtol=1e-4)
    assert "returned a view tensor" not in capfd.readouterr().err


def test_fewer_answers_than_ranks_give_the_same_gradient(tiny_model, tmp_path):
    cases = [(make_batch(tiny_model, rewards), {}) for rewards in ([[0.0, 1.0]], [[1.0]])]
    three = on_ranks(3, tmp_path, gradients, tiny_model, cases)[0]
    for (_, *expected), (_, *found) in zip(gradients(ALONE, tiny_model, cases), three, strict=True):
        assert found[0] == pytest.approx(expected[0], abs=1e-5)
        torch.testing.assert_close(found[1], expected[1], atol=2e-6, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_flash_attention_in_bf16_gives_nearly_the_fp32_gradient(tiny_model, tmp_path, count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    cases = [(make_batch(tiny_model, UNEVEN), {})]
    found = on_ranks(count, tmp_path, gradients, tiny_model, cases, True, on_gpu=True)[0]
    ours, plain = (
        torch.cat([part.flatten() for part in results[0][2]])
        for results in (found, gradients(ALONE, tiny_model, cases))
    )
    assert torch.cosine_similarity(ours, plain, dim=0) > 0.99


def test_a_checkpoint_from_two_ranks_resumes_on_one(tiny_model, tmp_path):
    # The second batch's first minibatch has no signal, so only momentum moves the weights.
    rewards = [UNEVEN, [[1.0, 1.0], [0.0, 1.0]], UNEVEN]
    batches = [make_batch(tiny_model, groups, seed=seed) for seed, groups in enumerate(rewards)]
    sharded = on_ranks(2, tmp_path, train, tiny_model, batches[:2], tmp_path)[0]
    assert all(map(torch.equal, sharded, plain_model(tmp_path / "published").parameters()))
    (tmp_path / "saved").rename(tmp_path / "checkpoint")
    resumed = train(ALONE, tiny_model, batches[2:], tmp_path)
    torch.testing.assert_close(
        resumed, train(ALONE, tiny_model, batches, tmp_path / "straight"), atol=2e-5, rtol=0
    )


def test_a_large_checkpoint_is_written_in_several_files_and_restores(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "FILE_VALUES", 50_000)
    trained = train(ALONE, tiny_model, [make_batch(tiny_model, UNEVEN)], tmp_path)
    sizes = [path.stat().st_size for path in (tmp_path / "saved").glob("*.distcp")]
    assert len(sizes) > 3 and max(sizes) < 2 * 4 * 50_000
    (tmp_path / "saved").rename(tmp_path / "checkpoint")
    assert all(map(torch.equal, train(ALONE, tiny_model, [], tmp_path), trained))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_rank_holds_the_whole_fp32_model_to_load_or_publish_it(tmp_path, dtype):
    model = make_model(
        tmp_path / "model", dtype=dtype, hidden_size=512, intermediate_size=2048, num_hidden_layers=8
    )
    for peak, shard in on_ranks(2, tmp_path, peak_memory_beyond_the_shards, model, tmp_path / "0"):
        # Its half of the weights, of their gradients and of Adam's two moments, but not another half.
        assert 4 * shard < peak < 5 * shard


def memory_while_loading(ranks, small, model):
    """For the policy and then the KL reference: the peak before sharding, and within it beyond its result."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    Learner(learner_config(small), small, False, ranks)  # so that imports do not count
    samples, found, shard, probe = [], [], learning.shard, learning.CausalModel

    def watch():
        while True:
            samples.append(own_memory())
            threading.Event().wait(0.002)

    def probed(*arguments, **options):
        model = probe(*arguments, **options)
        found.append(max(*samples, own_memory()) - before)
        return model

    def sharded(*arguments):
        samples.clear()
        shard(*arguments)
        found.append(max(*samples, own_memory()) - own_memory())

    before = own_memory()
    threading.Thread(target=watch, daemon=True).start()
    with mock.patch.multiple(learning, shard=sharded, CausalModel=probed):
        Learner(learner_config(model, algorithm={"kl_penalty": 0.1}), model, False, ranks)
    return found


def test_no_rank_copies_a_model_with_experts_to_check_it_or_to_shard_it(tmp_path):
    shape = {"kind": "qwen3_moe", "dtype": torch.bfloat16, "num_experts": 32, "num_experts_per_tok": 2}
    small = make_model(tmp_path / "small", **shape, moe_intermediate_size=32)
    model = make_model(
        tmp_path / "model", **shape, hidden_size=256, moe_intermediate_size=128, num_hidden_layers=12
    )
    size = (model / "model.safetensors").stat().st_size
    for peaks in on_ranks(2, tmp_path, memory_while_loading, small, model):
        assert len(peaks) == 4 and max(peaks) < size / 3
