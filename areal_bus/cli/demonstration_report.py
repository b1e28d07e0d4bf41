"""For `check`: what a supervised run will learn from its rows, and which of them it will leave out."""

from collections import defaultdict
from collections.abc import Iterator

from jinja2 import TemplateError

from areal_bus.cli.data_report import Sample, images_of, is_about_an_image, spread_evenly, why_refused
from areal_bus.data.dataset import TaskSource
from areal_bus.data.rows import refusal
from areal_bus.errors import UserError
from areal_bus.inputs import Inputs
from areal_bus.models.source import context_tokens
from areal_bus.records import Fate
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.supervised import Turn, encode_turns, excess, has_replies, lengths, too_long

MOST_ROWS = 10_000  # that are tokenised, of each set
MOST_ROWS_WITH_IMAGES = 200  # since each image is resized
_SHOWN_TURNS = 3


def to_be_generated(sample: Sample) -> Sample:
    return [(task, prompt) for task, prompt in sample if not has_replies(task)]


def demonstration_lines(name: str, tasks: TaskSource, chat: Chat, inputs: Inputs) -> Iterator[str]:
    config, held_out = inputs.config, tasks is not inputs.train_set
    context = context_tokens(config, inputs.model)
    most = MOST_ROWS_WITH_IMAGES if tasks.rows_with_images else MOST_ROWS
    sample = list(filter(has_replies, spread_evenly(tasks, most)))
    rows = "sampled rows" if len(tasks) > most else "rows"
    sizes: defaultdict[Fate | None, list[tuple[int, int]]] = defaultdict(list)
    refusals, tokens = [], 0
    for task in sample:
        try:
            turns = encode_turns(chat, task, images_of(task, tasks))
        except TemplateError as error:
            refusals.append(why_refused(name, task, error))
            if config.data.bad_rows == "refuse" and not is_about_an_image(error):
                raise refusal(refusals[-1]) from None
            continue
        fate = too_long(turns, config, context, held_out)
        if not (fate or held_out or tokens):
            yield from _turn_lines(turns, chat)
        sizes[fate].append(lengths(turns))
        tokens += 0 if fate else sum(len(turn.ids) for turn in turns)
    usable = len(sizes[None])
    of_all = f"of {len(sample)} {rows} of {name}"
    faults = [
        f"{len(found)} {of_all} will be skipped, as too long. "
        f"The longest {excess(fate, found, config, context)}."
        for fate, found in sizes.items()
        if fate
    ]
    faults += [f"{len(refusals)} {of_all} will be skipped. The first is {refusals[0]}"] if refusals else []
    if sample and not usable and not held_out:
        raise UserError(f"there is nothing to train on: {' '.join(faults)}")
    if sample and held_out:
        yield (
            f"{name}: {len(sample)} {rows} have replies but no reference, so they give a loss, not accuracy. "
            "To have them generated and graded, name a reference in data.answer_key."
        )
    elif sample:
        yield f"supervised: {tokens} tokens to learn in {usable} {rows} of {name}"
    yield from (f"warning: {fault}" for fault in faults)


def _turn_lines(turns: list[Turn], chat: Chat) -> Iterator[str]:
    yield "the first row, as the model will see it. It learns the lines that are marked with +:"
    seen: list[int] = []
    for turn in turns[:_SHOWN_TURNS]:
        if turn.context[: len(seen)] != seen:
            yield "  and again from the start, because the template has rewritten the earlier turns:"
            seen = []
        given = chat.readable(turn.context[len(seen) :], follows_others=bool(seen))
        yield from (f"  | {line}" for line in given.removesuffix("\n").split("\n"))
        yield from (f"  + {line}" for line in chat.format.decode(turn.ids).split("\n"))
        seen = turn.context + turn.ids
    if more := turns[_SHOWN_TURNS:]:
        yield f"  and {len(more)} more of the assistant's turns"
