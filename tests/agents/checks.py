"""What must hold of an answer's `sequences`."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from areal_bus.records import NOT_SAMPLED
from tests.support.models import plain_logprobs

TOLERANCE = 1e-3


def sampled(sequences, field):
    """One field of each sampled token, over all paths."""
    return np.concatenate([np.array(path[field])[_is_sampled(path)] for path in sequences])


@torch.no_grad()
def fresh_logprobs(sequences, folder):
    """Of each sampled token, from a plain forward pass over its path."""
    model, parts = _model(folder), []
    for path in sequences:
        first, ids = (is_sampled := _is_sampled(path)).argmax(), path["ids"]
        parts.append(plain_logprobs(model, ids[:first], ids[first:]).numpy()[is_sampled[first:]])
    return np.concatenate(parts)


def assert_logprobs_are_those_of_their_versions(sequences, weights):
    """Also that the check can fail: of two versions at least, no other weights would pass for theirs."""
    versions, recorded = sampled(sequences, "versions"), sampled(sequences, "logprobs")
    folders = {version: weights(version) for version in set(versions.tolist())}
    gaps = {folder: np.abs(fresh_logprobs(sequences, folder) - recorded) for folder in set(folders.values())}
    told_apart = 0
    for version, folder in folders.items():
        worst = {other: gap[versions == version].max() for other, gap in gaps.items()}
        assert worst.pop(folder) < TOLERANCE, f"version {version}"
        told_apart += min(worst.values(), default=0) > 10 * TOLERANCE
    assert told_apart >= 2


@cache
def _model(folder):
    """With transformers' default attention. Eager attention takes seconds over smolagents' prompts."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _is_sampled(path):
    return np.array(path["versions"]) != NOT_SAMPLED
