"""Holding a learner that computes in bf16 to plain transformers in fp32."""

import torch

from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.learning.tokens import Tokens
from areal_bus.weights.tensors import whole
from tests.support.batches import equation_5, learner_config, plain_samples, samples_of, trainable_copy
from tests.support.models import plain_logprobs, plain_model

REWARDS = [[1.0, 0.0, 0.0, 1.0, 0.3], [0.2, 0.9], [0.0, 1.0, 0.5]]
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
ROUNDING = 0.06  # of a gradient, as a share of its norm. A misaligned kernel's error is about 1.


def bf16_learner(model, on_gpu=False, ranks=ALONE, **settings):
    defaults = {"max_grad_norm": 1e9, "lr": 0.0, "logits_chunk_tokens": 16, "micro_batch_tokens": 100}
    config = learner_config(model, **(defaults | settings)).model_copy(update={"dtype": "bfloat16"})
    return Learner(config, model, on_gpu, ranks)


def gradient_of(model):
    return torch.cat(
        [whole(weight.grad).flatten().cpu() for weight in model.parameters() if weight.requires_grad]
    )


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def plain_gradient(model, batch, temperature=1.0):
    plain = trainable_copy(model)
    equation_5(plain, plain, plain_samples(batch), temperature).backward()
    return gradient_of(plain)


@torch.no_grad()
def assert_logprobs_are_plain(learner, model, batch, temperature=1.0):
    for group in batch:
        tokens = Tokens([list(samples_of([group]))], learner.policy.model.device)
        plain = [
            plain_logprobs(plain_model(model), group.prompt_ids, answer.ids, temperature)
            for answer in group.answers
        ]
        assert (learner.forward(tokens).logprobs_N.cpu() - torch.cat(plain)).abs().max() < 0.1


def assert_trains_as_plain_transformers(learner, model, batch, temperature=1.0):
    assert_logprobs_are_plain(learner, model, batch, temperature)
    learner.step(batch)
    assert (
        relative_error(gradient_of(learner.pretrained), plain_gradient(model, batch, temperature)) < ROUNDING
    )
