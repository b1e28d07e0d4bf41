"""Who speaks where in a chat's token ids, as far as its template's tokens tell. It is only for showing.

Template   A user's message begins with
ChatML     <|im_start|> user
Llama 3    <|start_header_id|> user <|end_header_id|>
GLM        <|user|>
Mistral    [INST]
gpt-oss    <|start|> user, and a tool's with <|start|> functions.NAME
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

Decode = Callable[[Sequence[int]], str]
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "inst"),
    "assistant": ("assistant", "model", "chatbot", "/inst"),
    "tool": ("tool", "ipython", "observation", "tool_response", "tool_result", "tool_results", "tool_output"),
}
_BY_NAME = {name: speaker for speaker, names in _SPEAKERS.items() for name in names}
_NAME = re.compile(rf"(?:{'|'.join(_BY_NAME)})(?=[\n<]| to=|\Z)|(?=functions\.)")
_NAME_TOKENS = 12
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].+[|\uff5c]>|</?tool_response>")
_WITHIN_A_MESSAGE = re.compile("think|call|channel|action", re.IGNORECASE)


class Header(NamedTuple):
    start: int
    end: int
    speaker: str


class Vocabulary(NamedTuple):
    decode: Decode
    markers: dict[int, str]  # the tokens that stand around messages

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        markers = {
            index: token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if (token.special or _LOOKS_SPECIAL.fullmatch(token.content))
            and index != tokenizer.unk_token_id
            and not _WITHIN_A_MESSAGE.search(token.content)
        }
        return cls(lambda ids: str(tokenizer.decode(ids)), markers)

    @classmethod
    def of_numbers(cls) -> Self:
        """For a machine that lacks the model."""
        return cls(lambda ids: "".join(f"[{token}]" for token in ids), {})

    def headers(self, ids: list[int]) -> Iterator[Header]:
        """They are found by id, so a message that only spells a marker has none."""
        for start, token in enumerate(ids):
            if marker := self.markers.get(token):
                if speaker := _speaker_in(marker):
                    yield Header(start, start + 1, speaker)
                elif header := self._header_with_a_name(ids, start):
                    yield header

    def without_markers(self, ids: list[int]) -> str:
        """A message's text, without the markers and blank space at its ends."""

        def is_frame(token: int) -> bool:
            return token in self.markers or not self.decode([token]).strip()

        start, end = 0, len(ids)
        while start < end and is_frame(ids[start]):
            start += 1
        while start < end and is_frame(ids[end - 1]):
            end -= 1
        return self.decode(ids[start:end])

    def _header_with_a_name(self, ids: list[int], start: int) -> Header | None:
        following = ids[start + 1 : start + 1 + _NAME_TOKENS]
        if not (name := _NAME.match(self.decode(following))):
            return None
        sizes = (
            size for size in range(len(following) + 1) if len(self.decode(following[:size])) >= name.end()
        )
        return Header(start, start + 1 + next(sizes), _BY_NAME.get(name[0], "tool"))


def _speaker_in(marker: str) -> str | None:
    name = re.sub("[^a-z/]+", "_", marker.lower()).strip("_")
    return _BY_NAME.get(re.sub("^start_|_(token|begin|prompt)$", "", name))
