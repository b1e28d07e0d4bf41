"""A micro-batch as tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.packing import MicroBatch
from areal_bus.models.pack import Pack, Tree
from areal_bus.records import NOT_SAMPLED, Answer

# A rank with nothing to do must still take part in each pass. A size of 1 would need compiling again.
_FILLER = [[TrainingAnswer(0, np.zeros(2, np.int32), Answer.of([0] * 4, [0.0] * 4, [0] * 4, 0.0), 0.0)]]


class Tokens:
    """N counts the tokens that the model sampled, answer after answer."""

    # From passes before the step's first update, for the algorithms that need them.
    before_N: Tensor | None = None
    reference_N: Tensor | None = None
    values_N: Tensor | None = None
    returns_N: Tensor | None = None

    def __init__(self, micro_batch: MicroBatch, device: torch.device, step: int = 1) -> None:
        self.is_filler = not micro_batch
        micro_batch = micro_batch or _FILLER
        trees = [
            Tree(unit[0].prompt_ids, [sample.answer.ids[:-1] for sample in unit]) for unit in micro_batch
        ]
        self.pack = Pack(trees, device)
        samples = [sample for unit in micro_batch for sample in unit]
        self.lengths = [sample.answer.sampled_versions.size for sample in samples]
        # Read off the versions, never off the ids: a stop or padding id is a token like any other.
        sampled = np.concatenate([sample.answer.versions for sample in samples]) != NOT_SAMPLED
        predictors = [
            path[each.prompt_ids.size - 1 :] for path, each in zip(self.pack.paths, samples, strict=True)
        ]

        def joined(parts: Iterable[NDArray[Any]]) -> Tensor:
            return torch.from_numpy(np.concatenate(list(parts))[sampled]).to(device)

        arrays = [sample.answer.arrays for sample in samples]
        self.arrays_N = {name: joined(named[name] for named in arrays) for name in arrays[0]}
        self.behaviour_N = self.arrays_N["logprobs"]
        self.lags_N = (step - 1 - self.arrays_N["versions"]).clamp(min=0)
        self.predictors_N = joined(predictors)
        self.ids_N = joined(sample.answer.ids.astype(np.int64) for sample in samples)
        self.answers_N = joined(
            np.full(sample.answer.ids.size, index) for index, sample in enumerate(samples)
        )
        advantages = [sample.advantage for sample in samples]
        self.advantages_N = torch.tensor(advantages, dtype=torch.float32, device=device)[self.answers_N]
        self.lengths_N = torch.tensor(self.lengths, device=device)[self.answers_N]

    def answer_sums(self, terms_N: Tensor) -> Tensor:
        """For each token, the sum over its answer."""
        return terms_N.new_zeros(len(self.lengths)).index_add(0, self.answers_N, terms_N)[self.answers_N]


def made_up(size: int, longest: list[int], device: torch.device) -> Tokens:
    """A micro-batch of that many tokens, in as few sequences as those ids allow."""
    lengths = [min(len(longest), size - start) for start in range(0, size, len(longest))]
    prompt = np.array(longest[-1:], np.int32)
    answers = (Answer.of(longest[:length], [0.0] * length, [0] * length, 1.0) for length in lengths)
    return Tokens([[TrainingAnswer(0, prompt, answer, 1.0)] for answer in answers], device)
