"""Training gated delta nets packed, against plain transformers on each call alone."""

import pytest
import torch

from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from tests.learning.test_trees import REWARDS, batch_of, plain_gradient
from tests.support import bf16, fake_fla
from tests.support.batches import learner_config, make_batch, trainable_copy
from tests.support.bf16 import ROUNDING, bf16_learner, gradient_of, relative_error
from tests.support.gpu_kernels import gpu_kernels_on_the_cpu
from tests.support.hybrids import FAST_KERNELS, HYBRIDS, fast_kernels_on_the_cpu, hybrid_model
from tests.support.models import make_model, plain_model
from tests.support.teams import on_ranks
from tests.support.trees import random_groups

GROUPS = random_groups(REWARDS, seed=3)
GENTLE = {"initializer_range": 0.05}  # with larger weights, plain transformers' own bf16 is far from fp32


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return hybrid_model(tmp_path_factory.mktemp("hybrid"), **GENTLE)


@pytest.fixture(scope="module")
def expected(hybrid):
    """Plain transformers, holding its gradient."""
    plain_gradient(plain := trainable_copy(hybrid), GROUPS)
    return plain


def trained(model, ranks=ALONE, dtype="float32", **settings):
    config = learner_config(model, lr=0.0, max_grad_norm=1e9, **settings)
    learner = Learner(config.model_copy(update={"dtype": dtype}), model, False, ranks)
    assert learner.policy.model.packs
    learner.step(batch_of(GROUPS))
    return learner


@pytest.mark.parametrize(("budget", "recomputes"), [(4096, False), (40, True)])
def test_trees_train_as_their_calls_in_micro_batches_of_any_size(hybrid, expected, budget, recomputes):
    learner = trained(hybrid, micro_batch_tokens=budget, activation_checkpointing=recomputes)
    for (name, ours), plain in zip(learner.pretrained.named_parameters(), expected.parameters(), strict=True):
        assert relative_error(ours.grad, plain.grad) < 1e-3, name


@pytest.mark.families
@pytest.mark.parametrize("kind", list(HYBRIDS)[1:])
def test_every_family_with_this_layer_trains_packed(tmp_path, kind):
    model = hybrid_model(tmp_path, kind)
    found = gradient_of(trained(model, micro_batch_tokens=150).pretrained)
    assert relative_error(found, plain_gradient(trainable_copy(model), GROUPS)) < 1e-3


def test_bf16_is_within_rounding(hybrid, expected):
    found = gradient_of(trained(hybrid, dtype="bfloat16").pretrained)
    assert 1e-3 < relative_error(found, gradient_of(expected)) < ROUNDING


def test_lora_trains_a_linear_layers_projections(hybrid, expected):
    learner = trained(hybrid, lora={"rank": 4}, activation_checkpointing=True)
    # B starts at zero, so its gradient is that of the whole weight, times A.
    ours, plain = (model.model.layers[0].linear_attn.in_proj_qkv for model in (learner.pretrained, expected))
    wanted = ours.scaling["default"] * plain.weight.grad @ ours.lora_A["default"].weight.T
    assert relative_error(ours.lora_B["default"].weight.grad, wanted) < 1e-3


def with_fla_installed(ranks, model, unpacked):
    with fake_fla.installed(refuses_the_cpu=True) as stand_in:
        with pytest.raises(ValueError, match="cpu tensor"):  # so transformers has taken the stand-in up
            plain_model(model)(torch.tensor([[3, 4]]))
        stand_in.calls.clear()
        assert not Learner(learner_config(unpacked), unpacked, False, ranks).policy.model.packs
        settings = {"micro_batch_tokens": 100, "activation_checkpointing": True}
        learners = [trained(model, ranks, dtype, **settings) for dtype in ("float32", "bfloat16")]
        return [gradient_of(learner.pretrained) for learner in learners], stand_in.calls


@pytest.mark.slow
def test_two_ranks_give_the_same_gradient_and_send_no_cpu_tensor_to_fla(hybrid, expected, tmp_path):
    unpacked = make_model(tmp_path / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    for (in_fp32, in_bf16), calls in on_ranks(2, tmp_path, with_fla_installed, hybrid, unpacked):
        assert relative_error(in_fp32, gradient_of(expected)) < 1e-3
        assert relative_error(in_bf16, gradient_of(expected)) < ROUNDING
        assert not calls


@pytest.mark.families
def test_a_gpu_compiles_the_attention_layers_once_and_gives_the_others_to_fla(hybrid):
    batches = [make_batch(hybrid, bf16.REWARDS, seed=seed) for seed in range(2)]
    with gpu_kernels_on_the_cpu() as flash, fast_kernels_on_the_cpu() as fla:
        learner = bf16_learner(hybrid, logits_chunk_tokens=512)
        assert learner.kernels == ["FlashAttention 2", *FAST_KERNELS, "compiled layers", "fused head"]
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch in batches:
                bf16.assert_trains_as_plain_transformers(learner, hybrid, batch)
            for stand_in in (flash, fla):
                stand_in.calls.clear()
            learner.step(batch)
    assert flash.calls["forward"] == flash.calls["backward"] > 0 < fla.calls["chunk"]
    assert fla.calls["convolution"] == 2 * 2 * flash.calls["forward"]  # two layers, which are recomputed


@pytest.mark.gpu
def test_a_gpu_trains_in_bf16_as_plain_transformers_does(tmp_path):
    model = hybrid_model(tmp_path, linear_key_head_dim=64, linear_value_head_dim=64, **GENTLE)
    learner = bf16_learner(model, on_gpu=True)
    bf16.assert_trains_as_plain_transformers(learner, model, make_batch(model, bf16.REWARDS))
