"""What a batch shows before it is trained on."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from areal_bus.records import Rollout, all_equal


def batch_metrics(step: int, rollouts: Sequence[Rollout]) -> dict[str, Any]:
    batch = [answer for rollout in rollouts if rollout.fate == "trained" for answer in rollout.group.answers]
    answers = [answer for answer in batch if answer.trainable]
    versions = [answer.sampled_versions for answer in answers]
    tokens = sum(each.size for each in versions)
    graded = [rewards for rollout in rollouts if (rewards := rollout.group.rewards)]
    parts = defaultdict(list)
    for answer in answers:
        for name, score in answer.parts.items():
            parts[f"reward/{name}"].append(score)
    return {name: statistics.fmean(scores) for name, scores in parts.items()} | {
        "samples": len(answers),
        "response_tokens": tokens,
        "reward_mean": statistics.fmean(answer.reward for answer in answers if answer.reward is not None),
        "reward_unfiltered": statistics.fmean(reward for rewards in graded for reward in rewards),
        "no_signal_share": statistics.fmean(map(all_equal, graded)),
        # A token that the model did not sample has logprob 0.
        "entropy": -sum(float(answer.logprobs.sum()) for answer in answers) / tokens,
        "staleness_max": step - 1 - min(int(each.min()) for each in versions),
        "staleness_mean": step - 1 - sum(int(each.sum()) for each in versions) / tokens,
        "interrupted": sum(bool(each.min() != each.max()) for each in versions),
        "truncated": sum(answer.truncated for answer in batch),
        "truncated_share": statistics.fmean(
            answer.truncated for rollout in rollouts for answer in rollout.group.answers
        ),
        "grading_errors": sum(bool(answer.error) for rollout in rollouts for answer in rollout.group.answers),
        "dropped": dict(Counter(rollout.fate for rollout in rollouts if rollout.fate != "trained")),
    }
