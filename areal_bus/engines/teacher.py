"""An engine as a teacher: its settings, and the logprobs that it gives to an answer's tree."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from areal_bus.config.experts import ExpertsConfig
from areal_bus.config.images import ImagesConfig
from areal_bus.config.schema import Config, GeneratorConfig, LoraConfig
from areal_bus.engines.protocol import Engine, ModelInput
from areal_bus.errors import UserError
from areal_bus.records import FLOAT32, TokenPath

# vLLM sets no memory aside for the logits of a prompt, so these leave more free than a generator does.
_GPU_MEMORY, _SHARED_GPU_MEMORY = 0.8, 0.5


def engine_config(config: Config, shares_a_gpu: bool = False) -> Config:
    """Engines read the `generator` section, so this puts the teacher's settings there."""
    teacher = config.teacher
    generator = GeneratorConfig(
        engine=teacher.engine,
        tensor_parallel=teacher.tensor_parallel,
        gpu_memory=teacher.gpu_memory or (_SHARED_GPU_MEMORY if shares_a_gpu else _GPU_MEMORY),
        prefix_cache_gb=0.0,
        vllm={"language_model_only": True} | teacher.vllm,  # a teacher reads no images
    )
    unused = {"lora": LoraConfig(), "experts": ExpertsConfig(compare_routing=False), "images": ImagesConfig()}
    return config.model_copy(update={"generator": generator, **unused})


@contextmanager
def naming_the_teachers_settings() -> Iterator[None]:
    """For errors that come of using `engine_config`."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("generator.", "teacher.")) from None


async def score_own_tokens(engine: Engine, path: TokenPath) -> NDArray[np.float32]:
    """A logprob for each token that the path adds to its answer's arrays, in the context of that path."""
    # A branch may share nothing. Its first token then has no context, and was not sampled either.
    ids, start = path.ids.tolist(), max(path.shared, 1)
    logprobs = await engine.score(ModelInput(ids[:start]), ids[start:]) if ids[start:] else []
    return np.asarray([0.0] * (start - path.shared) + logprobs, FLOAT32)
