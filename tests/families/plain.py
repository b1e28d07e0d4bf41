"""What the tests of every family share: which run by default, a trained model, and plain transformers."""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import transformers

from areal_bus.config.schema import GeneratorConfig
from areal_bus.learning.learner import Learner
from tests.support.batches import learner_config, make_batch
from tests.support.models import make_model
from tests.support.zoo import ZOO, checkpoint

# Between them: linear attention, experts, sinks, windows, a tower, and other names in memory than on disk.
ONE_OF_EACH_KIND = ("qwen3_5_moe", "gpt_oss", "gemma3_vlm")


def every_family(by_default=ONE_OF_EACH_KIND, marks=()):
    behind = (*marks, pytest.mark.families)
    cases = [pytest.param(name, marks=marks if name in by_default else behind) for name in ZOO]
    return pytest.mark.parametrize("family", cases)


def on_gpu():
    return torch.cuda.is_available()


def learner_for(model, on_gpu=False, **options):
    settings = {"dtype": "float32", "generator": GeneratorConfig(engine="torch")}
    return Learner(learner_config(model, **options).model_copy(update=settings), model, on_gpu)


def any_batch(folder):
    """Two groups, whose answers share their prompts. The logprobs that they carry are another model's."""
    return make_batch(make_model(folder / "sampler"), [[0.0, 1.0, 0.5], [1.0, 0.0]])


class Plain:
    """A checkpoint in the class that its config names, with eager attention and none of our code."""

    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
        self.model, self.report = kind.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        rotary = getattr(config.get_text_config(), "rope_parameters", None) or {}
        is_longrope = rotary.get("rope_type") == "longrope"
        self._short_tokens = rotary["original_max_position_embeddings"] if is_longrope else None

    def __call__(self, ids):
        """With longrope, the first tokens were sampled before the sequence became a long one."""
        logits = self.model(ids, use_cache=False).logits
        if short := self._short_tokens:
            logits = torch.cat([self.model(ids[:, :short], use_cache=False).logits, logits[:, short:]], dim=1)
        return SimpleNamespace(logits=logits)


class Trained(NamedTuple):
    """A family's checkpoint, and what a trainer wrote after one large step."""

    base: Path
    version: Path
    final: Path
    weights: dict

    @classmethod
    def of(cls, family, folder):
        learner = learner_for(base := checkpoint(family, folder / "base"), lr=0.05)
        learner.step(any_batch(folder))
        learner.publish(folder / "1", 1)
        learner.write_final(folder / "final")
        return cls(base, folder / "1", folder / "final", learner.pretrained.state_dict())
