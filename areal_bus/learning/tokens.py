"""A micro-batch as tensors."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from areal_bus.config.rollout import NUCLEUS_SIZES
from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.packing import MicroBatch
from areal_bus.learning.sequences import SharedPrefixes
from areal_bus.models.pack import Pack
from areal_bus.models.placed_images import Segment
from areal_bus.records import NOT_SAMPLED, Answer

# A rank with nothing to do must still take part in each pass. A size of 1 would need compiling again.
_FILLER = [[TrainingAnswer(0, np.zeros(2, np.int32), Answer.of([0] * 4, [0.0] * 4, [0] * 4, 0.0), 0.0)]]


class PolicyLoss(NamedTuple):
    """A piece's part in the policy loss of its whole answer."""

    loss_N: Tensor
    gradient_N: Tensor  # with respect to the logprobs
    clipped_N: Tensor


class SampledTokens:
    """N counts the tokens that the model sampled, answer after answer. Of a piece, it counts only its own."""

    # From passes before the step's first update, for the algorithms that need them.
    before_N: Tensor | None = None
    reference_N: Tensor | None = None
    values_N: Tensor | None = None
    returns_N: Tensor | None = None

    def __init__(
        self, answers: Sequence[TrainingAnswer], device: torch.device, step: int = 1, dummy: bool = False
    ) -> None:
        self.answers, self.device, self.step, self.is_dummy = answers, device, step, dummy
        # Read off the versions, never off the ids: a stop or padding id is a token like any other.
        self._sampled = [answer.answer.versions != NOT_SAMPLED for answer in answers]
        whole_lengths = [np.count_nonzero(sampled) for sampled in self._sampled]
        self.piece = answers[0].piece
        self.lengths = [self.piece.sampled.stop - self.piece.sampled.start] if self.piece else whole_lengths
        self.behaviour_N = self.array_N("logprobs")
        self.lags_N = (step - 1 - self.array_N("versions")).clamp(min=0)
        self.ids_N = self._joined(answer.answer.ids for answer in answers).long()
        self.answers_N = torch.from_numpy(np.repeat(np.arange(len(answers)), self.lengths)).to(device)
        advantages = [answer.advantage for answer in answers]
        self.advantages_N = torch.tensor(advantages, dtype=torch.float32, device=device)[self.answers_N]
        self.lengths_N = torch.tensor(whole_lengths, device=device)[self.answers_N]

    def array_N(self, name: str) -> Tensor:
        """A named per-token array, which every real answer must have. Dummy answers give zeros."""
        if self.is_dummy and name not in self.answers[0].answer.arrays:
            return torch.zeros_like(self.behaviour_N)
        return self._joined(answer.answer.arrays[name] for answer in self.answers)

    def array_or_zeros_N(self, name: str) -> Tensor:
        """A named per-token array that some answers may lack."""
        held = (trained.answer for trained in self.answers)
        return self._joined(answer.arrays.get(name, np.zeros(answer.ids.size, np.float32)) for answer in held)

    def _joined(self, arrays: Iterable[NDArray[Any]]) -> Tensor:
        return self._joined_on_cpu(arrays).to(self.device)

    def _joined_on_cpu(self, arrays: Iterable[NDArray[Any]]) -> Tensor:
        joined = np.concatenate([array[mask] for array, mask in zip(arrays, self._sampled, strict=True)])
        return torch.from_numpy(joined[self.piece.sampled].copy() if self.piece else joined)

    def answer_sums(self, terms_N: Tensor) -> Tensor:
        """For each token, the sum over its answer."""
        return terms_N.new_zeros(len(self.lengths)).index_add(0, self.answers_N, terms_N)[self.answers_N]


class Tokens(SampledTokens):
    """With the row of tokens that the model reads, and the place in it that predicts each sampled token."""

    policy_loss: PolicyLoss | None = None  # for a piece, if the loss needs whole answers
    nucleus_sizes_N: Tensor | None = None  # on the CPU, if top-p sampled any of the answers

    def __init__(
        self, micro_batch: MicroBatch, device: torch.device, step: int = 1, dummy: bool = False
    ) -> None:
        self.is_filler = not micro_batch
        micro_batch = micro_batch or _FILLER
        super().__init__(list(chain(*micro_batch)), device, step, dummy or self.is_filler)
        held = [answer.answer for answer in self.answers]
        if any(NUCLEUS_SIZES in answer.raw_arrays for answer in held):  # a resume may have changed top-p
            sizes = (answer.arrays.get(NUCLEUS_SIZES, np.zeros(answer.ids.size)) for answer in held)
            self.nucleus_sizes_N = self._joined_on_cpu(sizes).long()
        trees, scored = [], []
        self.segments: list[Segment] = []  # of the row, with their images
        for answers in micro_batch:
            prefixes = SharedPrefixes()
            paths = [(answer.answer.versions, path) for answer in answers for path in answer.paths()]
            trees.append([prefixes.add(path) for _, path in paths])
            for (_, path), fork in zip(paths, trees[-1], strict=True):
                self.segments.append(Segment(path.images, fork.shared, path.ids.size))
            scored += [(path.context, versions[path.scored] != NOT_SAMPLED) for versions, path in paths]
        self.pack = Pack(trees, device)
        predictors = [
            places[context - 1 :][sampled]
            for places, (context, sampled) in zip(self.pack.paths, scored, strict=True)
        ]
        self.predictors_N = torch.from_numpy(np.concatenate(predictors)).to(device)


def dummy_tokens(size: int, longest: list[int], device: torch.device) -> Tokens:
    """A micro-batch of `size` tokens, in as few sequences as possible. Each is a prefix of `longest`."""
    lengths = [min(len(longest), size - start) for start in range(0, size, len(longest))]
    prompt = np.array(longest[-1:], np.int32)
    answers = (Answer.of(longest[:length], [0.0] * length, [0] * length, 1.0) for length in lengths)
    return Tokens([[TrainingAnswer(0, prompt, answer, 1.0)] for answer in answers], device, dummy=True)
