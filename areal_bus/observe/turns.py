"""An answer's tree of tokens as a conversation, for `try`, the tap and the report."""

import re
from collections.abc import Iterator, Sequence
from itertools import count, groupby, pairwise
from typing import NamedTuple

from areal_bus.observe.images import ImageLabels
from areal_bus.observe.speakers import Decode, Header, Vocabulary
from areal_bus.records import NOT_SAMPLED, Answer, Group

MODEL = "model"  # the speaker of sampled tokens. An "assistant" turn was given to the model.
_TOOL_CALL = re.compile(r"<\W?tool[_▁]call|\[TOOL_CALLS]|<\|(python_tag|START_ACTION)\|>|to=functions\.")
_TOOL_RESULT = re.compile(r"(<\|im_start\|>user)?\s*<tool_response>")  # in a user's message
_LAST_WORDS = 8  # tokens


class Stretch(NamedTuple):
    version: int
    text: str


class Turn(NamedTuple):
    number: int  # from 1, over the whole answer
    speaker: str | None  # None if the template's tokens do not say
    stretches: list[Stretch]
    start: int  # in its path's ids
    end: int
    calls_a_tool: bool = False
    images: Sequence[str] = ()  # the digests of those whose labels are in its text

    @property
    def text(self) -> str:
        return "".join(stretch.text for stretch in self.stretches)

    @property
    def label(self) -> str:
        if self.speaker == MODEL:
            return "model, calling a tool" if self.calls_a_tool else MODEL
        labels = {"tool": "tool result", "assistant": "assistant, not sampled here"}
        return labels.get(self.speaker, self.speaker) if self.speaker else "given"


class ShownPath(NamedTuple):
    origin: str | None  # where a branch leaves its parent
    turns: list[Turn]  # only those that no earlier path has


def conversation(group: Group, answer: Answer, vocabulary: Vocabulary, raw: bool = False) -> list[ShownPath]:
    """Sampled tokens are always shown whole. With `raw`, so are the template's tokens around the others."""
    shown, whole_paths, numbers = [], list[list[Turn]](), count(1)
    labels = ImageLabels(vocabulary, group)
    vocabulary, paths = (
        labels.vocabulary,
        answer.paths(group.prompt_of(answer), group.prompt_images_of(answer)),
    )
    for branch, path in zip([None, *answer.branches], paths, strict=True):
        ids, start = labels.labelled(path.ids.tolist(), path.images), path.shared if branch else 0
        versions = [NOT_SAMPLED] * path.shared + answer.versions[path.own].tolist()
        inherited = [turn for turn in whole_paths[branch.parent] if turn.start < start] if branch else []
        turns = _with_tool_calls(list(_turns(ids, versions, start, vocabulary, raw, numbers)))
        turns = [turn._replace(images=tuple(labels.digests_in(ids[turn.start : turn.end]))) for turn in turns]
        shown.append(ShownPath(_origin(inherited, ids[:start], vocabulary) if branch else None, turns))
        whole_paths.append(inherited + turns)
    return shown


def stretches(ids: list[int], versions: list[int], decode: Decode) -> list[Stretch]:
    """Split the text where the version changes. A character made of two tokens goes with the second."""
    text, found, tokens, start = decode(ids), [], 0, 0
    for version, run in groupby(versions):
        tokens += len(list(run))
        so_far = text if tokens == len(ids) else decode(ids[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}")
        found.append(Stretch(version, text[start : len(so_far)]))
        start = max(start, len(so_far))
    return found


def _turns(
    ids: list[int], versions: list[int], first: int, vocabulary: Vocabulary, raw: bool, numbers: Iterator[int]
) -> Iterator[Turn]:
    """Those from position `first` on. A turn ends where sampling begins or ends, and at a given header."""
    headers = list(vocabulary.headers(ids))
    is_given = [version == NOT_SAMPLED for version in versions]
    cuts = {at for at in range(first + 1, len(ids)) if is_given[at] != is_given[at - 1]}
    cuts |= {header.start for header in headers if header.start > first and is_given[header.start]}
    for start, end in pairwise(sorted({first, *cuts, len(ids)})):
        if not is_given[start]:
            sampled = stretches(ids[start:end], versions[start:end], vocabulary.decode)
            yield Turn(next(numbers), MODEL, sampled, start, end)
            continue
        header = _header_at(start, headers)
        if raw:
            text = vocabulary.decode(ids[start:end])
        else:
            text = vocabulary.without_markers(ids[max(start, header.end if header else 0) : end])
        speaker = header.speaker if header else None
        if speaker in ("user", None) and _TOOL_RESULT.match(text):
            speaker = "tool"
        if text:
            yield Turn(next(numbers), speaker, [Stretch(NOT_SAMPLED, text)], start, end)


def _header_at(position: int, headers: Sequence[Header]) -> Header | None:
    return next((header for header in reversed(headers) if header.start <= position), None)


def _with_tool_calls(turns: list[Turn]) -> list[Turn]:
    """Some models' calls are bare JSON, and are known only by the result that follows."""
    return [
        turn._replace(calls_a_tool=bool(_TOOL_CALL.search(turn.text) or (after and after.speaker == "tool")))
        for turn, after in pairwise([*turns, None])
        if turn
    ]


def _origin(inherited: list[Turn], shared: list[int], vocabulary: Vocabulary) -> str:
    if not inherited:
        return "from the start"
    last = inherited[-1]
    if len(shared) >= last.end:
        return f"after turn {last.number}"
    start = last.start
    if last.speaker != MODEL:
        start = max([start, *(header.end for header in vocabulary.headers(shared))])
    if not vocabulary.without_markers(shared[start:]):  # it shares no more than the turn's header
        return f"in place of turn {last.number}"
    words = " ".join(vocabulary.decode(shared[max(start, len(shared) - _LAST_WORDS) :]).split())
    return f'within turn {last.number}, after "{words}"'
