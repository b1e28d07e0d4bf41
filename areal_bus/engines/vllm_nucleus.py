"""Getting the size of each sampled token's nucleus out of vLLM.

vLLM can return the kept tokens themselves, but only under top-k, and only from its V2 runner. It does return
each sampled token's rank, which we do not use, and it computes that from the truncated logits. So our workers
put the size in its place, negated, so that a true rank is never taken for a size.
"""

from collections.abc import Callable
from typing import Any

import torch

from areal_bus.errors import RunFailed

_ROWS = 64  # that are counted at once, because vLLM has set no memory aside for it


def replace_ranks() -> None:
    """Call it once in each of vLLM's workers."""
    from vllm.v1.sample.sampler import Sampler
    from vllm.v1.worker.gpu.sample import sampler as v2_sampler

    Sampler.gather_logprobs = staticmethod(_with_sizes(Sampler.gather_logprobs, 0))
    # This takes over for the whole batch while any request in it is a `score`.
    Sampler.gather_specific_token_logprobs = _with_sizes(Sampler.gather_specific_token_logprobs, 1)
    v2_sampler.compute_topk_scores = _with_sizes(v2_sampler.compute_topk_scores, 0)


def _with_sizes(gather: Callable[..., Any], place_of_logits: int) -> Callable[..., Any]:
    def gather_with_sizes(*arguments: Any, **options: Any) -> Any:
        gathered = gather(*arguments, **options)
        sizes_B = torch.cat([(part > -torch.inf).sum(-1) for part in arguments[place_of_logits].split(_ROWS)])
        return gathered._replace(selected_token_ranks=-sizes_B.to(gathered.selected_token_ranks))

    return gather_with_sizes


def size_from(rank: int) -> int:
    if rank >= 0:
        raise RunFailed(
            "vLLM did not report the size of a token's nucleus, which rollout.top_p needs. Remove options "
            "that change its sampler from generator.vllm, or set generator.engine=torch or rollout.top_p=1."
        )
    return -rank
