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

    def __init__(self, micro_batch: MicroBatch, device: torch.device, step: int = 1) -> None:
        self.is_filler = not micro_batch
        micro_batch = micro_batch or _FILLER
        trees = [
            Tree(answers[0].prompt_ids, [training_answer.answer.ids[:-1] for training_answer in answers])
            for answers in micro_batch
        ]
        self.pack = Pack(trees, device)
        training_answers = list(chain(*micro_batch))
        answers = [training_answer.answer for training_answer in training_answers]
        self.lengths = [answer.sampled_versions.size for answer in answers]
        # Read off the versions, never off the ids: a stop or padding id is a token like any other.
        sampled = np.concatenate([answer.versions for answer in answers]) != NOT_SAMPLED
        starts = [training_answer.prompt_ids.size - 1 for training_answer in training_answers]
        predictors = [path[start:] for path, start in zip(self.pack.paths, starts, strict=True)]

        def joined(parts: Iterable[NDArray[Any]]) -> Tensor:
            return torch.from_numpy(np.concatenate(list(parts))[sampled]).to(device)

        arrays = [answer.arrays for answer in answers]
        self.arrays_N = {name: joined(named[name] for named in arrays) for name in arrays[0]}
        self.behaviour_N = self.arrays_N["logprobs"]
        self.lags_N = (step - 1 - self.arrays_N["versions"]).clamp(min=0)
        self.predictors_N = joined(predictors)
        self.ids_N = joined(answer.ids.astype(np.int64) for answer in answers)
        self.answers_N = joined(np.full(answer.ids.size, index) for index, answer in enumerate(answers))
        advantages = [training_answer.advantage for training_answer in training_answers]
        self.advantages_N = torch.tensor(advantages, dtype=torch.float32, device=device)[self.answers_N]
        self.lengths_N = torch.tensor(self.lengths, device=device)[self.answers_N]

    def answer_sums(self, terms_N: Tensor) -> Tensor:
        """For each token, the sum over its answer."""
        return terms_N.new_zeros(len(self.lengths)).index_add(0, self.answers_N, terms_N)[self.answers_N]


def dummy_tokens(size: int, longest: list[int], device: torch.device) -> Tokens:
    """A micro-batch of `size` tokens, in as few sequences as possible. Each is a prefix of `longest`."""
    lengths = [min(len(longest), size - start) for start in range(0, size, len(longest))]
    prompt = np.array(longest[-1:], np.int32)
    answers = (Answer.of(longest[:length], [0.0] * length, [0] * length, 1.0) for length in lengths)
    return Tokens([[TrainingAnswer(0, prompt, answer, 1.0)] for answer in answers], device)
