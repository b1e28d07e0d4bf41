"""Drawing the next tokens, and their logprobs under the distribution they were drawn from."""

import math
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_bus.engines.protocol import Completion, Sampling
from areal_bus.models.placed_images import placed_in_ids

_BLOCK = 128
_NUCLEUS_GUESSES = (64, 2048)  # most are small, and sorting a whole vocabulary is slow


@dataclass(eq=False)
class Generation:
    """A `generate` call in progress in the torch engine: its request, and its `Completion` so far."""

    prompt: tuple[int, ...]
    sampling: Sampling
    completion: Completion = field(default_factory=Completion)
    abandoned: bool = False
    was_stopped: bool = False  # by `Sampling.should_stop`
    error: Exception | None = None  # what that raised
    routes: bytearray = field(default_factory=bytearray)  # of each token after the first, if recorded

    def __post_init__(self) -> None:
        self.rng = random.Random(self.sampling.seed)  # its own, so that the rest of the batch cannot move it
        self.images = placed_in_ids(self.prompt)

    @property
    def ids(self) -> list[int]:
        return [*self.prompt, *self.completion.ids]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion.ids)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.sampling.max_new_tokens

    @property
    def last_id(self) -> int:
        return (self.completion.ids or self.prompt)[-1]

    @property
    def has_diverged(self) -> bool:
        logprobs = self.completion.logprobs
        return bool(logprobs) and not math.isfinite(logprobs[-1])

    @property
    def may_be_extended(self) -> bool:
        return not self.has_diverged and not self.sampling.episode_has_ended()

    @property
    def finished(self) -> bool:
        if self.has_diverged or self.was_stopped:
            return True
        ids = self.completion.ids
        return bool(ids) and (ids[-1] in self.sampling.stop_ids or self.length >= self.max_length)

    def append(self, token: int, logprob: float, version: int) -> None:
        self.completion.ids.append(token)
        self.completion.logprobs.append(logprob)
        self.completion.versions.append(version)
        if self.sampling.should_stop and not self.has_diverged:
            try:
                self.was_stopped = self.sampling.should_stop(self.completion.ids)
            except Exception as error:  # it fails this call, and not the whole batch
                self.was_stopped, self.error = True, error


def sample(logits_BV: Tensor, generations: list[Generation], version: int) -> None:
    """Add one token to each generation. Logits that give no distribution give a logprob of NaN."""
    settings = [
        (generation.sampling.temperature, generation.sampling.top_p, generation.rng.random())
        for generation in generations
    ]
    temperature_B1, top_p_B1, draw_B1 = (
        torch.tensor(settings, dtype=torch.float64).to(logits_BV.device).split(1, 1)
    )
    greedy_B1 = temperature_B1 == 0
    if any(temperature != 1 for temperature, _, _ in settings):
        logits_BV = logits_BV / temperature_B1.masked_fill(greedy_B1, 1).float()
    probabilities_BV = logits_BV.softmax(-1)
    sizes = [logits_BV.shape[1]] * len(generations)
    if any(top_p < 1 for _, top_p, _ in settings):
        sizes = _truncate(probabilities_BV, top_p_B1).tolist()
    ids_B1, total_B1 = _draw(probabilities_BV, draw_B1)
    if any(temperature == 0 for temperature, _, _ in settings):
        ids_B1 = torch.where(greedy_B1, logits_BV.argmax(-1, keepdim=True), ids_B1)
    ids_B1 = ids_B1.clamp(max=logits_BV.shape[1] - 1)  # a row of NaN may draw the padding
    logprobs = (probabilities_BV.gather(-1, ids_B1) / total_B1).log().flatten().tolist()
    ids = ids_B1.flatten().tolist()
    for generation, token, logprob, size in zip(generations, ids, logprobs, sizes, strict=True):
        if generation.sampling.counts_nucleus:
            generation.completion.nucleus_sizes.append(size)
        generation.append(token, logprob, version)


def _draw(probabilities_BV: Tensor, draw_B1: Tensor) -> tuple[Tensor, Tensor]:
    """The token at which the running sum passes the draw, and the whole sum.

    The sum is in fp64, or it would swallow the rare tokens. Choosing a block first keeps that cheap.
    """
    if padding := -probabilities_BV.shape[1] % _BLOCK:
        probabilities_BV = F.pad(probabilities_BV, (0, padding))
    blocks_BKS = probabilities_BV.unflatten(1, (-1, _BLOCK))
    masses_BK = blocks_BKS.sum(-1).double()
    block_B1, rest_B1 = _inverse_cdf(masses_BK, draw_B1)
    chosen_BS = blocks_BKS.take_along_dim(block_B1[:, :, None], 1)[:, 0].double()
    return block_B1 * _BLOCK + _inverse_cdf(chosen_BS, rest_B1)[0], masses_BK.sum(-1, keepdim=True)


def _inverse_cdf(masses_BK: Tensor, quantile_B1: Tensor) -> tuple[Tensor, Tensor]:
    """The index at which the running sum passes that quantile, and the quantile within that entry."""
    ends_BK = masses_BK.cumsum(-1)
    point_B1 = quantile_B1.clamp(0, 1 - 1e-12) * ends_BK[:, -1:]
    index_B1 = torch.searchsorted(ends_BK, point_B1, right=True).clamp(max=masses_BK.shape[1] - 1)
    return index_B1, 1 - (ends_BK.gather(-1, index_B1) - point_B1) / masses_BK.gather(-1, index_B1)


def _truncate(probabilities_BV: Tensor, top_p_B1: Tensor) -> Tensor:
    """Zero all but the fewest likeliest tokens that reach top-p, and count those. A row of NaN stays so."""
    vocabulary = probabilities_BV.shape[1]
    sizes_B = torch.full_like(top_p_B1[:, 0], vocabulary, dtype=torch.long)
    rows_R = ((top_p_B1 < 1) & probabilities_BV[:, :1].isfinite()).nonzero()[:, 0]
    for guess in (*(guess for guess in _NUCLEUS_GUESSES if guess < vocabulary), vocabulary):
        top_RK, ids_RK = probabilities_BV[rows_R].topk(guess)
        short_R = (top_RK.cumsum(-1, dtype=torch.float64) < top_p_B1[rows_R]).sum(-1)
        fits_R = (short_R < guess) | (guess == vocabulary)
        top_RK *= torch.arange(guess, device=top_RK.device) <= short_R[:, None]
        rows_F, rows_R = rows_R[fits_R], rows_R[~fits_R]
        probabilities_BV.index_fill_(0, rows_F, 0)[rows_F[:, None], ids_RK[fits_R]] = top_RK[fits_R]
        sizes_B[rows_F] = (short_R[fits_R] + 1).clamp(max=vocabulary)
        if not len(rows_R):
            break
    return sizes_B
