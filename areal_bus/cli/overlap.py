"""For `check`: counting the held-out prompts that are also trained on.

Data sets often put the same question inside different instructions, such as "Think step by step." So
prompts are compared without the sentences that many prompts of a set share.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from areal_bus.cli.data_report import spread_evenly
from areal_bus.data.dataset import TaskSource
from areal_bus.data.image_places import PLACEHOLDERS
from areal_bus.data.messages import as_messages
from areal_bus.data.mix import by_source
from areal_bus.data.prompts import Prompt
from areal_bus.data.templated import MARKER
from areal_bus.images import MARKER as IMAGE_MARKER
from areal_bus.records import Task

_SAMPLED_PROMPTS = 200
_INSTRUCTION_SHARE = 0.2  # a sentence in this share of a set's prompts is an instruction
_IMAGE = re.compile(f"{IMAGE_MARKER.pattern}|{PLACEHOLDERS.pattern}")
_END_OF_A_SENTENCE = re.compile(r"(?<=[.?!:]) |\n")


def overlap_lines(train_set: TaskSource, eval_sets: Mapping[str, TaskSource]) -> Iterator[str]:
    if not eval_sets:
        return
    instructions = _instructions([*by_source(train_set).values(), *eval_sets.values()])

    def statements(tasks: TaskSource) -> Iterator[str]:
        texts = (_text(tasks.statement(index)) for index in range(len(tasks)))
        return (_without(instructions, _plain(text)) for text in texts)

    # Making a task is slow, so only the training rows with a held-out statement are made into tasks.
    held_out = {statement for tasks in eval_sets.values() for statement in statements(tasks)}
    suspects = (index for index, statement in enumerate(statements(train_set)) if statement in held_out)
    trained_prompts = {_shown(train_set[index]) for index in suspects}
    trained_questions = {(_without(instructions, text), images) for text, images in trained_prompts}

    for name, tasks in eval_sets.items():
        prompts = {_shown(tasks[index]) for index in range(len(tasks))}
        shared = {
            (text, images)
            for text, images in prompts
            if (_without(instructions, text), images) in trained_questions
        }
        finding = f"{len(shared)} of the {len(prompts)} prompts of {name} are also in the training data"
        if not_verbatim := shared - trained_prompts:
            finding += f" ({len(not_verbatim)} of them with other instructions)"
        yield f"warning: {finding}, so its accuracy may be too high." if shared else f"overlap: {finding}"


def _instructions(sets: Iterable[TaskSource]) -> list[str]:
    """The longest come first, because they may contain the others."""
    found: set[str] = set()
    for tasks in sets:
        prompts = {_prompt(task) for task in spread_evenly(tasks, _SAMPLED_PROMPTS)}
        counts: Counter[str] = Counter()
        for prompt in prompts:
            counts.update({_plain(sentence) for sentence in _END_OF_A_SENTENCE.split(prompt)})
        enough = max(2, _INSTRUCTION_SHARE * len(prompts))
        found |= {sentence for sentence, count in counts.items() if sentence and count >= enough}
    return sorted(found, key=lambda sentence: (-len(sentence), sentence))


def _without(instructions: list[str], prompt: str) -> str:
    rest = f" {prompt} "
    for instruction in instructions:
        rest = rest.replace(f" {instruction} ", " ")
    return rest.strip() or prompt


def _shown(task: Task) -> tuple[str, tuple[str, ...]]:
    """The same words about other images are another prompt."""
    return _plain(_prompt(task)), tuple(task.images)


def _prompt(task: Task) -> str:
    return _text(Prompt.from_json(task.prompt_json).content)


def _text(content: Any) -> str:
    """Text or messages, without a system message or control tokens."""
    if messages := as_messages(content):
        content = "\n".join(message["content"] for message in messages if message["role"] != "system")
    return MARKER.sub("\n", _IMAGE.sub("", str(content)))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
