"""Small mixtures of experts, and plain transformers with a given choice of experts."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import transformers

from areal_bus.engines.protocol import Completion
from areal_bus.engines.routing import add_routing
from areal_bus.models.loading import auto_class
from tests.support import zoo
from tests.support.models import plain_logprobs

_GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_TEXT, _VL = zoo.ZOO["qwen3"].settings, zoo.ZOO["qwen3_vl"].settings
_MORE = {
    "mixtral": zoo.Family("Mixtral", "mixtral", _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma4_moe": zoo.Family("Gemma 4 MoE", "gemma4_text", zoo.ZOO["gemma4_text"].settings | _GEMMA4),
    "qwen3_vl_moe": zoo.Family(
        "Qwen3-VL-MoE",
        "qwen3_vl_moe",
        _VL | {"text_config": _VL["text_config"] | zoo.ZOO["qwen3_moe"].settings},
    ),
}
FAMILIES = ["qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_5_moe", "glm4_moe", *_MORE]


def checkpoint(name, folder, seed=0):
    with mock.patch.dict(zoo.ZOO, _MORE):
        return zoo.checkpoint(name, folder, seed)


def plain_experts_model(folder, dtype=torch.float32):
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@contextmanager
def watching(model):
    """Yields a list that gets each layer's choice."""
    chosen = []
    with ExitStack() as hooks:
        for module in experts_of(model):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, given: chosen.append(given[1])))
        yield chosen


@torch.no_grad()
def plain_routes(model, prompt, ids):
    """For each of `ids`, the experts of each layer at the token before it, in rising order."""
    with watching(model) as chosen:
        plain_logprobs(model, prompt, ids)
    return torch.stack(chosen, 1)[len(prompt) - 1 :][: len(ids)].sort().values.numpy()


def completion_with(ids, routes, keeps_routes=True, logprob=-3.0):
    """`routes` has one for each of `ids`, of which an engine records all but the first."""
    completion = Completion(list(ids), [logprob] * len(ids), [0] * len(ids))
    add_routing(completion, np.asarray(routes)[1:], 4, keeps_routes)
    return completion


@contextmanager
def qwen_routed_by(model, routes):
    """Qwen3-MoE's router, written out. `routes` gives each layer's experts at some places of a sequence."""

    def route(layer, router, hidden):
        logits = hidden @ router.weight.T
        probabilities = logits.softmax(-1)
        chosen = probabilities.topk(2).indices
        for place, experts in routes.items():
            if place < len(chosen):
                chosen[place] = torch.tensor(experts[layer])
        weights = probabilities.gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True) if router.norm_topk_prob else weights, chosen

    with ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            hook = layer.mlp.gate.register_forward_hook(
                lambda router, given, _, number=number: route(number, router, given[0])
            )
            hooks.enter_context(hook)
        yield
