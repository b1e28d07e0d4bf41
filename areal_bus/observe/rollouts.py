"""A run's stored answers, as plain rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from areal_bus.bus.summaries import has_several_turns
from areal_bus.observe.images import ImageLabels, images_seen, prompt_text
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.stored_groups import Selection, StoredGroup, stored_groups
from areal_bus.observe.turns import conversation
from areal_bus.records import NOT_SAMPLED, Answer, Group
from areal_bus.store.folder import RunFolder

_NO_ANSWER = Answer.of([], [], [], None)  # stands for a group that was dropped before it had any


def answer_rows(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """All that training has stored."""
    for stored in stored_groups(folder, Selection(), warn=lambda _: None):
        yield from group_rows(stored, folder=folder)


def group_rows(
    stored: StoredGroup, vocabulary: Vocabulary | None = None, folder: RunFolder | None = None
) -> Iterator[dict[str, Any]]:
    """A row for each answer. With a vocabulary, it has the text. Without a folder, images are digests."""
    group, is_evaluation = stored.group, stored.set is not None
    for answer in group.answers or [_NO_ANSWER]:
        fate = stored.fate
        if group.answers and not answer.trainable:
            fate = "grading_failed" if answer.error else "masked"
        images = [
            str(folder.image(digest).absolute()) if folder else digest
            for digest in images_seen(group, answer)
        ]
        yield {
            **({"set": stored.set} if is_evaluation else {}),
            "row": stored.row,
            "epoch": stored.epoch,
            "step": stored.step if is_evaluation or fate == "trained" else None,
            "at_step": stored.step,
            "fate": fate,
            "lease": stored.lease,
            "source": group.source or None,
            "reward": None if answer.ungraded else answer.reward,
            **({"score": answer.score} if is_evaluation else {}),
            "rewards": answer.parts,
            "figures": answer.figures,
            "reason": answer.reason,
            "error": answer.error,
            "truncated": answer.truncated,
            **({"images": images} if images else {}),
            **(text_fields(group, answer, vocabulary) if vocabulary else {}),
            **token_fields(answer, group.prompt_of(answer)),
            **({"logged": answer.logged} if answer.logged else {}),
        }


def text_fields(group: Group, answer: Answer, vocabulary: Vocabulary) -> dict[str, Any]:
    """`prompt` and `response` are the first path, but for the token that ends it.

    An answer that is more than one reply also has `turns`, which cover every path and repeat nothing.
    """
    labels, first = ImageLabels(vocabulary, group), answer.paths(group.prompt_of(answer))[0]
    ids = labels.labelled(first.ids.tolist(), first.images)[first.shared :]
    if ids and ids[-1] in vocabulary.markers and not answer.truncated:
        ids.pop()
    text = {"prompt": prompt_text(group, answer, vocabulary), "response": labels.vocabulary.decode(ids)}
    if not has_several_turns(answer):
        return text
    turns = [
        {
            "number": turn.number,
            "path": index,
            "origin": path.origin,
            "speaker": turn.speaker,
            "text": turn.text,
        }
        for index, path in enumerate(conversation(group, answer, vocabulary))
        for turn in path.turns
    ]
    return text | {"turns": turns}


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
