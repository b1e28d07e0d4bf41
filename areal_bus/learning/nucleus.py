"""The trainer's side of top-p: the tokens over which a sampled token's probability is renormalised.

The engine records the size k of the nucleus from which it drew each token. The trainer's nucleus is that
token and the k - 1 likeliest others. Applying top-p again would not do: with rounding or newer weights, a
token would enter or leave, and the logprob would jump by that token's mass. With k fixed, a token enters only
by replacing one of equal probability, so the logprob is a continuous function of the weights.
"""

import torch
from torch import Tensor

_CPU_ROWS, _GPU_ROWS = 8, 64  # that are searched at once. This bounds the memory, however large a nucleus is.


@torch.no_grad()
def find_edges(logits_CV: Tensor, ids_C: Tensor, sizes_C: Tensor, scale: float) -> Tensor:
    """Three columns: the least logit that is kept, the weight of a token that has just that logit, and the
    log of the softmax's denominator over the nucleus. Tokens that tie at the edge share the places left.

    `sizes_C` is on the CPU. A row of size 0 or 1 is not searched: it keeps all tokens, and its log is +inf.
    """
    edges_C3 = torch.ones(len(ids_C), 3, device=logits_CV.device)
    edges_C3[:, 0], edges_C3[:, 2] = -torch.inf, torch.inf
    sizes_S, rows_S = sizes_C.sort(descending=True)  # so that a few large ones do not slow down the rest
    sizes = [size for size in sizes_S.tolist() if size > 1]
    sizes_S, rows_S = (part[: len(sizes)].to(ids_C.device, non_blocking=True) for part in (sizes_S, rows_S))
    step = _CPU_ROWS if logits_CV.is_cpu else _GPU_ROWS
    for start in range(0, len(sizes), step):
        rows_B, sizes_B1 = rows_S[start : start + step], sizes_S[start : start + step, None]
        block_BV, ids_B1 = logits_CV.index_select(0, rows_B), ids_C.index_select(0, rows_B)[:, None]
        edges_C3.index_copy_(0, rows_B, _edges(block_BV, ids_B1, sizes_B1, sizes[start], scale))
    return edges_C3


def _edges(logits_BV: Tensor, ids_B1: Tensor, sizes_B1: Tensor, largest: int, scale: float) -> Tensor:
    """Overwrites the sampled tokens' logits, so that those come first."""
    sampled_B1, vocabulary = logits_BV.gather(1, ids_B1), logits_BV.shape[1]
    top_BK = logits_BV.scatter_(1, ids_B1, torch.inf).topk(min(largest, vocabulary)).values
    sizes_B1 = sizes_B1.clamp(max=vocabulary)
    least_B1 = top_BK.gather(1, sizes_B1 - 1)
    places_B1 = sizes_B1 - (top_BK > least_B1).sum(1, keepdim=True)
    weight_B1 = places_B1 / (logits_BV == least_B1).sum(1, keepdim=True, dtype=torch.int32)
    top_BK[:, :1] = sampled_B1
    is_outside_BK = torch.arange(top_BK.shape[1], device=top_BK.device) >= sizes_B1
    log_total_B1 = (top_BK.float() * scale).masked_fill_(is_outside_BK, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([least_B1.float(), weight_B1, log_total_B1], 1)


def membership(logits_CV: Tensor, edges_C3: Tensor) -> Tensor:
    """1 within the nucleus, 0 outside, and between them in a tie. The caller sees to the sampled token."""
    least_C1, weight_C1 = edges_C3[:, :1], edges_C3[:, 1:2]
    return torch.where(logits_CV == least_C1, weight_C1, logits_CV > least_C1)


def renormalised(logprobs_N: Tensor, log_masses_N: Tensor, sizes_N: Tensor) -> Tensor:
    """The only token of a nucleus is certain, so it has no gradient."""
    is_certain_N = (sizes_N == 1).to(logprobs_N.device, non_blocking=True)
    return (logprobs_N - log_masses_N).masked_fill(is_certain_N, 0)
