"""A few of a run's answers, cut where the version that wrote them changes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Self

from areal_bus.bus.summaries import has_several_turns
from areal_bus.observe.images import LABEL, prompt_text
from areal_bus.observe.report.runs import Run
from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.turns import ShownPath, Turn, conversation
from areal_bus.records import Answer, Group, Rollout
from areal_bus.store.rollouts import read_rollouts

_GROUPS_READ = 32  # of a batch, which may be gigabytes
_ENDING = 110  # characters
_FRAMED_IMAGE = re.compile(rf"(?:<[^<>\s]+>){{0,3}}{LABEL.pattern}(?:<[^<>\s]+>)?")


class ShownAnswer(NamedTuple):
    step: int
    row: int
    source: str
    answer: Answer
    prompt: str
    paths: list[ShownPath]
    only_reply: Turn | None  # if nothing else follows the prompt
    prompt_images: Sequence[str] = ()
    prompt_tokens: int = 0

    @classmethod
    def of(cls, step: int, row: int, group: Group, answer: Answer, vocabulary: Vocabulary) -> Self:
        prompt = prompt_text(group, answer, vocabulary)
        paths = conversation(group, answer, vocabulary)
        reply = paths[0].turns[-1] if answer.ids.size and not has_several_turns(answer) else None
        images = [span.digest for span in group.prompt_images_of(answer)]
        return cls(
            step, row, group.source, answer, prompt, paths, reply, images, group.prompt_of(answer).size
        )

    @property
    def prompt_ending(self) -> str:
        """The prompt's last words, without the special tokens that most chat templates put around a turn."""
        text = _FRAMED_IMAGE.sub("[image]", self.prompt)
        words = " ".join(re.sub(r"<\|\w+\|>(?:system|user|assistant)?", " ", text).split())
        return words if len(words) <= _ENDING else f"…{words[-_ENDING:]}"

    @property
    def versions(self) -> list[int]:
        turns = [self.only_reply] if self.only_reply else [turn for path in self.paths for turn in path.turns]
        return sorted({stretch.version for turn in turns for stretch in turn.stretches})


def samples(run: Run) -> Iterator[ShownAnswer]:
    """The best, the worst and the most interrupted answer of the first, middle and last stored step."""
    if not (steps := [step for step in run.folder.numbered("rollouts") if step <= len(run.metrics)]):
        return
    for step in sorted({steps[0], steps[len(steps) // 2], steps[-1]}):
        with suppress(FileNotFoundError):  # a live run prunes as we read
            rollouts = read_rollouts(run.folder.rollouts(step))
            trained = (rollout for rollout in rollouts if rollout.fate == "trained")
            for rollout, answer in _chosen(list(islice(trained, _GROUPS_READ))):
                yield ShownAnswer.of(step, rollout.row, rollout.group, answer, run.vocabulary)


def _chosen(rollouts: list[Rollout]) -> list[tuple[Rollout, Answer]]:
    answers = [
        (rollout, answer) for rollout in rollouts for answer in rollout.group.answers if answer.trainable
    ]
    answers.sort(key=lambda pair: -(pair[1].reward or 0))
    between = sorted(
        answers[1:-1], key=lambda pair: (-len(set(pair[1].versions.tolist())), pair[0] is answers[0][0])
    )
    return answers[:1] + between[:1] + answers[1:][-1:]
