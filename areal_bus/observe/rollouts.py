"""A run's stored answers, as plain rows."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from areal_bus.records import NOT_SAMPLED, Answer
from areal_bus.store.folder import RunFolder
from areal_bus.store.rollouts import read_rollouts

_NO_ANSWER = Answer.of([], [], [], None)  # stands for a group that was dropped before it had any


def answer_rows(folder: RunFolder) -> Iterator[dict[str, Any]]:
    for step, path in folder.numbered("rollouts").items():
        with suppress(FileNotFoundError):  # a live run prunes as we read
            for rollout in read_rollouts(path):
                for answer in rollout.group.answers or [_NO_ANSWER]:
                    fate = rollout.fate
                    if rollout.group.answers and not answer.trainable:
                        fate = "grading_failed" if answer.error else "masked"
                    yield {
                        "row": rollout.row,
                        "epoch": rollout.epoch,
                        "step": step if fate == "trained" else None,
                        "fate": fate,
                        "lease": rollout.lease,
                        "reward": answer.reward,
                        "rewards": answer.parts,
                        "error": answer.error,
                        "truncated": answer.truncated,
                        **token_fields(answer, rollout.group.prompt_of(answer)),
                    } | ({"logged": answer.logged} if answer.logged else {})


def token_fields(answer: Answer, prompt_ids: NDArray[np.int32]) -> dict[str, Any]:
    """`sequences` has every path whole. The other fields describe the first, with the prompt apart."""
    paths = answer.paths(prompt_ids)
    first = paths[0].own
    return {
        "prompt_ids": prompt_ids.tolist(),
        "response_ids": answer.ids[first].tolist(),
        "logprobs": answer.logprobs[first].tolist(),
        "versions": answer.versions[first].tolist(),
        "sequences": [
            {
                "ids": path.ids.tolist(),
                "logprobs": [0.0] * path.shared + answer.logprobs[path.own].tolist(),
                "versions": [NOT_SAMPLED] * path.shared + answer.versions[path.own].tolist(),
            }
            for path in paths
            if path.ids.size
        ],
    }
