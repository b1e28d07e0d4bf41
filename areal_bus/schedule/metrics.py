"""What a batch shows before it is trained on."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from areal_bus.records import NOT_SAMPLED, Fate, Group, all_equal


class GroupFigures(NamedTuple):
    """All that the metrics need of a group, so that its tokens are read only once."""

    answers: int
    truncated: int
    errors: int
    # Of the answers that can be trained on:
    rewards: list[float]
    parts: dict[str, list[float]]
    tokens_by_version: list[tuple[int, int]]
    longest: int  # in sampled tokens
    interrupted: int
    logprob_sum: float
    branches: int = 0
    longest_path: int = 0  # by `Answer.length`, unless that is `longest`
    source: str = ""
    ungraded: bool = False  # then `rewards` only counts the answers
    untrained_tokens: int = 0  # sampled in the other answers

    @classmethod
    def of(cls, group: Group) -> Self:
        rewards, parts, tokens = [], defaultdict(list), Counter[int]()
        longest = interrupted = branches = longest_path = untrained_tokens = 0
        logprob_sum = 0.0
        for answer in group.answers:
            if answer.reward is None or not (by_version := _tokens_by_version(answer.versions)):
                untrained_tokens += answer.sampled_versions.size
                continue
            rewards.append(answer.reward)
            for name, value in answer.figures.items():
                parts[name].append(value)
            tokens.update(by_version)
            longest, interrupted = max(longest, sum(by_version.values())), interrupted + (len(by_version) > 1)
            logprob_sum += float(answer.logprobs.sum())  # a token that was not sampled has logprob 0
            branches += len(answer.branches)
            longest_path = max(longest_path, answer.length(group.prompt_of(answer).size))
        truncated = sum(answer.truncated for answer in group.answers)
        errors = sum(bool(answer.error) for answer in group.answers)
        counts = len(group.answers), truncated, errors
        tree = branches, 0 if longest_path == longest else longest_path
        lengths = sorted(tokens.items()), longest
        kind = group.source, any(answer.ungraded for answer in group.answers)
        return cls(
            *counts, rewards, parts, *lengths, interrupted, logprob_sum, *tree, *kind, untrained_tokens
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def as_json(self) -> str:
        fields = self._asdict().items()
        return json.dumps(
            {name: value for name, value in fields if value or name not in self._field_defaults}
        )

    @property
    def oldest_version(self) -> int:
        return self.tokens_by_version[0][0]


def batch_metrics(step: int, groups: Sequence[tuple[Fate, GroupFigures]]) -> dict[str, Any]:
    batch = [group for fate, group in groups if fate == "trained"]
    everything = [group for _, group in groups]
    graded = [group.rewards for group in everything if group.rewards and not group.ungraded]
    by_lag = Counter[int]()
    for group in batch:
        by_lag.update({step - 1 - version: count for version, count in group.tokens_by_version})
    tokens, samples = by_lag.total(), sum(len(group.rewards) for group in batch)
    logprob_sum = sum(group.logprob_sum for group in batch)
    metrics = _reward_means(batch) | {
        "samples": samples,
        "response_tokens": tokens,
        "length_max": max(group.longest for group in batch),
        "path_length_max": max(group.longest_path or group.longest for group in batch),
        "paths_mean": 1 + sum(group.branches for group in batch) / samples,
        "reward_unfiltered": _mean(reward for rewards in graded for reward in rewards),
        "no_signal_share": _mean(map(all_equal, graded)),
        "entropy": -logprob_sum / tokens if logprob_sum or graded else None,  # supervised answers have none
        "staleness_max": max(by_lag),
        "staleness_mean": sum(lag * count for lag, count in by_lag.items()) / tokens,
        "tokens_by_lag": {str(lag): count for lag, count in sorted(by_lag.items())},
        "interrupted": sum(group.interrupted for group in batch),
        "truncated": sum(group.truncated for group in batch),
        "truncated_share": sum(group.truncated for group in everything)
        / sum(group.answers for group in everything),
        "grading_errors": sum(group.errors for group in everything),
        "dropped": dict(Counter(fate for fate, _ in groups if fate != "trained")),
    }
    for source in sorted({group.source for group in everything} - {""}):
        own = _source_metrics([(fate, group) for fate, group in groups if group.source == source], len(batch))
        metrics |= {f"source/{source}/{name}": value for name, value in own.items()}
    return metrics


def _source_metrics(groups: Sequence[tuple[Fate, GroupFigures]], batch_size: int) -> dict[str, float | None]:
    batch = [group for fate, group in groups if fate == "trained"]
    samples, answers = sum(len(group.rewards) for group in batch), sum(group.answers for _, group in groups)
    tokens = sum(count for group in batch for _, count in group.tokens_by_version)
    return _reward_means(batch) | {
        "share": len(batch) / batch_size,
        "length_mean": tokens / samples if samples else None,
        "truncated_share": sum(group.truncated for _, group in groups) / answers if answers else None,
        "grading_errors": sum(group.errors for _, group in groups),
        "dropped": len(groups) - len(batch),
    }


def _reward_means(batch: Sequence[GroupFigures]) -> dict[str, float | None]:
    parts = defaultdict[str, list[float]](list)
    for group in batch:
        for name, values in group.parts.items():
            parts[f"reward/{name}"] += values
    parts["reward_mean"] = [reward for group in batch if not group.ungraded for reward in group.rewards]
    return {name: _mean(values) for name, values in parts.items()}


def _mean(values: Iterable[float]) -> float | None:
    """Scaled by a power of two, which loses nothing, so that no sum overflows."""
    scaled = [math.ldexp(value, -32) for value in values]
    return math.ldexp(statistics.fmean(scaled), 32) if scaled else None


def _tokens_by_version(versions: np.ndarray[Any, Any]) -> dict[int, int]:
    if not versions.size:
        return {}
    oldest, newest = int(versions.min()), int(versions.max())
    counts = [versions.size] if oldest == newest else np.bincount(versions - oldest).tolist()
    return {
        version: count for version, count in enumerate(counts, oldest) if count and version != NOT_SAMPLED
    }
