"""A few of a run's answers, cut where the version that wrote them changes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple

from areal_bus.errors import UserError
from areal_bus.models.source import find_local_model
from areal_bus.observe.report.runs import Run
from areal_bus.records import Answer, Rollout
from areal_bus.rollout.chat import load_tokenizer
from areal_bus.store.rollouts import read_rollouts

_GROUPS_READ = 32  # of a batch, which may be gigabytes
_ENDING = 110  # characters
Decode = Callable[[Sequence[int]], str]


class Stretch(NamedTuple):
    version: int
    text: str


class ShownAnswer(NamedTuple):
    step: int
    row: int
    reward: float | None
    truncated: bool
    prompt: str
    stretches: list[Stretch]

    @property
    def prompt_ending(self) -> str:
        """The prompt's last words, without the special tokens that most chat templates put around a turn."""
        words = " ".join(re.sub(r"<\|\w+\|>(?:system|user|assistant)?", " ", self.prompt).split())
        return words if len(words) <= _ENDING else f"…{words[-_ENDING:]}"

    @property
    def versions(self) -> list[int]:
        return sorted({stretch.version for stretch in self.stretches})


def samples(run: Run) -> Iterator[ShownAnswer]:
    """The best, the worst and the most interrupted answer of the first, middle and last stored step."""
    if not (steps := [step for step in run.folder.numbered("rollouts") if step <= len(run.metrics)]):
        return
    decode = _decoder(run)
    for step in sorted({steps[0], steps[len(steps) // 2], steps[-1]}):
        with suppress(FileNotFoundError):  # a live run prunes as we read
            rollouts = read_rollouts(run.folder.rollouts(step))
            trained = (rollout for rollout in rollouts if rollout.fate == "trained")
            for rollout, answer in _chosen(list(islice(trained, _GROUPS_READ))):
                prompt = decode(rollout.group.prompt_ids.tolist())
                yield ShownAnswer(
                    step, rollout.row, answer.reward, answer.truncated, prompt, stretches(answer, decode)
                )


def stretches(answer: Answer, decode: Decode) -> list[Stretch]:
    """Split the text where the version changes. A character made of two tokens goes with the second."""
    ids = answer.ids.tolist()
    text, found, tokens, start = decode(ids), [], 0, 0
    for version, run in groupby(answer.versions.tolist()):
        tokens += len(list(run))
        so_far = text if tokens == len(ids) else decode(ids[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}")
        found.append(Stretch(version, text[start : len(so_far)]))
        start = max(start, len(so_far))
    return found


def _chosen(rollouts: list[Rollout]) -> list[tuple[Rollout, Answer]]:
    answers = [
        (rollout, answer) for rollout in rollouts for answer in rollout.group.answers if answer.trainable
    ]
    answers.sort(key=lambda pair: -(pair[1].reward or 0))
    between = sorted(
        answers[1:-1], key=lambda pair: (-len(set(pair[1].versions.tolist())), pair[0] is answers[0][0])
    )
    return answers[:1] + between[:1] + answers[1:][-1:]


def _decoder(run: Run) -> Decode:
    final, commit = run.folder.final, run.folder.info().model_commit
    try:
        tokenizer = load_tokenizer(final if final.exists() else find_local_model(run.config.model, commit))
    except UserError:  # the folder was copied to a machine that lacks the model
        return lambda ids: "".join(f"[{token}]" for token in ids)
    return lambda ids: str(tokenizer.decode(ids))
