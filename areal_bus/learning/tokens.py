"""A micro-batch as tensors."""

from collections.abc import Iterable
from itertools import chain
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

    def __init__(
        self, micro_batch: MicroBatch, device: torch.device, step: int = 1, dummy: bool = False
    ) -> None:
        self.is_filler = not micro_batch
        self._device, self._is_dummy = device, dummy or self.is_filler
        micro_batch = micro_batch or _FILLER
        trees = [
            Tree(answers[0].prompt_ids, [training_answer.answer.ids[:-1] for training_answer in answers])
            for answers in micro_batch
        ]
        self.pack = Pack(trees, device)
        training_answers = list(chain(*micro_batch))
        self._answers = answers = [training_answer.answer for training_answer in training_answers]
        self.lengths = [answer.sampled_versions.size for answer in answers]
        # Read off the versions, never off the ids: a stop or padding id is a token like any other.
        self._sampled = np.concatenate([answer.versions for answer in answers]) != NOT_SAMPLED
        starts = [training_answer.prompt_ids.size - 1 for training_answer in training_answers]
        predictors = [path[start:] for path, start in zip(self.pack.paths, starts, strict=True)]
        self.behaviour_N = self.array_N("logprobs")
        self.lags_N = (step - 1 - self.array_N("versions")).clamp(min=0)
        self.predictors_N = self._joined(predictors)
        self.ids_N = self._joined(answer.ids.astype(np.int64) for answer in answers)
        self.answers_N = self._joined(np.full(answer.ids.size, index) for index, answer in enumerate(answers))
        advantages = [training_answer.advantage for training_answer in training_answers]
        self.advantages_N = torch.tensor(advantages, dtype=torch.float32, device=device)[self.answers_N]
        self.lengths_N = torch.tensor(self.lengths, device=device)[self.answers_N]

    def array_N(self, name: str) -> Tensor:
        """A named per-token array, which every real answer must have. Dummy answers give zeros."""
        if self._is_dummy and name not in self._answers[0].arrays:
            return torch.zeros_like(self.behaviour_N)
        return self._joined(answer.arrays[name] for answer in self._answers)

    def _joined(self, parts: Iterable[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(parts))[self._sampled]).to(self._device)

    def answer_sums(self, terms_N: Tensor) -> Tensor:
        """For each token, the sum over its answer."""
        return terms_N.new_zeros(len(self.lengths)).index_add(0, self.answers_N, terms_N)[self.answers_N]


def dummy_tokens(size: int, longest: list[int], device: torch.device) -> Tokens:
    """A micro-batch of `size` tokens, in as few sequences as possible. Each is a prefix of `longest`."""
    lengths = [min(len(longest), size - start) for start in range(0, size, len(longest))]
    prompt = np.array(longest[-1:], np.int32)
    answers = (Answer.of(longest[:length], [0.0] * length, [0] * length, 1.0) for length in lengths)
    return Tokens([[TrainingAnswer(0, prompt, answer, 1.0)] for answer in answers], device, dummy=True)
