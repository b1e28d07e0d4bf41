"""Drawing the next tokens, and their logprobs under the distribution they were drawn from."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from areal_bus.engines.protocol import Completion, Sampling
from areal_bus.errors import RunFailed


@dataclass(eq=False)
class Draft:
    """An answer in progress."""

    prompt: tuple[int, ...]
    sampling: Sampling
    completion: Completion = field(default_factory=Completion)
    abandoned: bool = False

    def __post_init__(self) -> None:
        self.chance = random.Random(self.sampling.seed)  # its own, so that its neighbours do not matter

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion.ids)

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.sampling.max_new_tokens

    @property
    def last_id(self) -> int:
        return (self.completion.ids or self.prompt)[-1]

    @property
    def finished(self) -> bool:
        ids = self.completion.ids
        return bool(ids) and (ids[-1] in self.sampling.stop_ids or self.length >= self.longest)


def sample(logits_BV: Tensor, drafts: list[Draft], version: int) -> None:
    """Add one token to each draft."""
    settings = [(each.sampling.temperature, each.sampling.top_p, each.chance.random()) for each in drafts]
    temperature_B1, top_p_B1, draw_B1 = (
        torch.tensor(settings, dtype=torch.float64).to(logits_BV.device).split(1, 1)
    )
    greedy_B1 = temperature_B1 == 0
    if any(temperature != 1 for temperature, _, _ in settings):
        logits_BV = logits_BV / temperature_B1.masked_fill(greedy_B1, 1).float()
    if any(top_p < 1 for _, top_p, _ in settings):
        logits_BV = _nucleus(logits_BV, top_p_B1)
    logprobs_BV = logits_BV.log_softmax(-1)
    # In fp64, or the running sum would swallow the rare tokens.
    cumulative_BV = logprobs_BV.exp().cumsum(-1, dtype=torch.float64)
    ids_B1 = torch.searchsorted(cumulative_BV, draw_B1 * cumulative_BV[:, -1:], right=True)
    if any(temperature == 0 for temperature, _, _ in settings):
        ids_B1 = torch.where(greedy_B1, logits_BV.argmax(-1, keepdim=True), ids_B1)
    if not cumulative_BV[:, -1].isfinite().all():
        raise RunFailed(f"version {version} of the model gives logits that are not finite.")
    logprobs = logprobs_BV.gather(-1, ids_B1).flatten().tolist()
    for draft, token, logprob in zip(drafts, ids_B1.flatten().tolist(), logprobs, strict=True):
        draft.completion.ids.append(token)
        draft.completion.logprobs.append(logprob)
        draft.completion.versions.append(version)


def _nucleus(logits_BV: Tensor, top_p_B1: Tensor) -> Tensor:
    probabilities_BV, order_BV = logits_BV.softmax(-1).sort(descending=True)
    mass_before_BV = probabilities_BV.cumsum(-1) - probabilities_BV
    cut_BV = (mass_before_BV >= top_p_B1) & (top_p_B1 < 1)
    return logits_BV.masked_fill(cut_BV.scatter(-1, order_BV, cut_BV), -torch.inf)
