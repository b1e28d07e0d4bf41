"""Showing an image in an answer's text as one label, and not as its run of placeholder tokens."""

import re
from collections.abc import Sequence
from itertools import groupby

from areal_bus.images import label_of
from areal_bus.observe.speakers import Vocabulary
from areal_bus.records import Answer, Group, ImageSpan

LABEL = re.compile(r"\[image [0-9a-f]{32}\]")
_NOTHING = -1  # the id of each of an image's tokens but the first


class ImageLabels:
    """Gives images ids below 0, which `vocabulary` decodes. Every token keeps its place."""

    def __init__(self, vocabulary: Vocabulary, group: Group) -> None:
        self._plain, self._digests = vocabulary.decode, sorted(group.image_digests)
        self.vocabulary = vocabulary._replace(decode=self._decode) if self._digests else vocabulary

    def labelled(self, ids: list[int], spans: Sequence[ImageSpan]) -> list[int]:
        ids = list(ids)
        for span in spans:
            label = _NOTHING - 1 - self._digests.index(span.digest)
            ids[span.start : span.end] = [label] + [_NOTHING] * (span.end - span.start - 1)
        return ids

    def digests_in(self, ids: Sequence[int]) -> list[str]:
        return [self._digests[_NOTHING - 1 - token] for token in ids if token < _NOTHING]

    def _decode(self, ids: Sequence[int]) -> str:
        runs = ((is_text, list(run)) for is_text, run in groupby(ids, lambda token: token >= 0))
        return "".join(
            self._plain(run) if is_text else "".join(map(label_of, self.digests_in(run)))
            for is_text, run in runs
        )


def prompt_text(group: Group, answer: Answer, vocabulary: Vocabulary) -> str:
    labels = ImageLabels(vocabulary, group)
    ids = labels.labelled(group.prompt_of(answer).tolist(), group.prompt_images_of(answer))
    return labels.vocabulary.decode(ids)


def images_seen(group: Group, answer: Answer) -> list[str]:
    """Their digests, in the order of the answer's tokens, and as often as each is shown."""
    return [span.digest for span in (*group.prompt_images_of(answer), *answer.images)]
