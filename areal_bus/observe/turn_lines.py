"""A conversation as lines for a terminal. Text is behind a margin, so it cannot pass for a heading."""

from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile

from areal_bus.observe.speakers import Vocabulary
from areal_bus.observe.text import one_line, printable
from areal_bus.observe.turns import MODEL, ShownPath, Turn, conversation
from areal_bus.records import REASON, Answer, Group

MARGIN = "    | "


def group_lines(
    group: Group,
    vocabulary: Vocabulary,
    raw: bool = False,
    abridge: Callable[[str], str] = str,
    graded: Mapping[int, str] | None = None,
) -> Iterator[str]:
    """A prompt or an error that several answers have is shown once. `graded` is by the answer's index."""
    prompts, errors = dict[tuple[str, ...], int](), dict[str, int]()
    for number, answer in enumerate(group.answers, 1):
        yield one_line(f"answer {number}: {_outcome(answer)}")
        paths = conversation(group, answer, vocabulary, raw)
        for index, path in enumerate(paths):
            prompt = [] if index else list(takewhile(lambda turn: turn.speaker != MODEL, path.turns))
            turns = path.turns
            if path.origin:
                yield one_line(f"  branch {index}, {path.origin}")
            if prompt and (first := prompts.setdefault(tuple(turn.text for turn in prompt), number)) < number:
                yield f"  the prompt is that of answer {first}"
                turns = turns[len(prompt) :]
            for turn in turns:
                yield f"  {_heading(turn)}"
                yield from _quoted(abridge(turn.text))
        if graded and number - 1 in graded and not _is_a_reply(graded[number - 1], paths, vocabulary):
            yield "  graded"
            yield from _quoted(graded[number - 1].rstrip())
        if answer.reason:
            yield "  reason"
            yield from _quoted(abridge(answer.reason.rstrip()))
        if answer.error and (first := errors.setdefault(answer.error, number)) < number:
            yield f"  the error is that of answer {first}"
        elif answer.error:
            yield "  error"
            yield from _quoted(abridge(answer.error.rstrip()))


def _is_a_reply(text: str, paths: list[ShownPath], vocabulary: Vocabulary) -> bool:
    """Whether it is the last turn's text, but for the token that ends the turn."""
    last = "".join(turn.text for turn in paths[-1].turns[-1:])
    return last == text or any(
        last.removesuffix(end).strip() == text.strip() for end in vocabulary.markers.values()
    )


def _outcome(answer: Answer) -> str:
    if answer.reward is None:
        words = ["failed" if answer.error else "masked"]
    else:
        words = ["not graded" if answer.ungraded else f"reward {answer.reward:.4g}"]
    for name, value in (answer.parts | answer.logged).items():
        if not (name.endswith(f"/{REASON}") and isinstance(value, str)):
            words.append(f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}")
    return ", ".join(words + ["cut off"] * answer.truncated)


def _heading(turn: Turn) -> str:
    if turn.speaker != MODEL:
        return f"{turn.number}. {turn.label}"
    versions = " and ".join(str(stretch.version) for stretch in turn.stretches)
    return f"{turn.number}. {turn.label} (version {versions}, {turn.end - turn.start} tokens)"


def _quoted(text: str) -> Iterator[str]:
    return (f"{MARGIN}{line}" for line in printable(text).split("\n"))
