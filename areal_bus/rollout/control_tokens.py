"""Keeping text apart from the control tokens that it may spell, such as <|im_end|>.

Text is *escaped* before a template sees it: a random number is put inside each control token that it spells.
Whatever control tokens the template's output then holds are real. `encode` gives those their ids, and
tokenises the escaped ones as ordinary text, without the number.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

import structlog

from areal_bus.rollout.chat_images import ChatImages

log = structlog.get_logger()
# Digits pass unchanged through a template's filters, such as tojson, upper and trim.
_ESCAPE = str(10**23 + secrets.randbelow(10**23))
_BETWEEN_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_WITHIN_A_TURN = re.compile(
    r".*(?:think|thought).*|\W*(?:answer|tool_call|channel|message)\W*", re.IGNORECASE
)


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, "")


def after_text(escaped: str, text: str) -> str | None:
    """What follows `text` at the start of `escaped`, whatever their blank space. None if it is not there."""
    if escaped.startswith(text):
        return escaped[len(text) :]
    letters = "".join(text.split())
    found = re.match(rf"(?:(?:{_ESCAPE}|\s)*+\S){{{len(letters)}}}", escaped)
    return escaped[found.end() :] if found and "".join(unescaped(found[0]).split()) == letters else None


class ControlTokens:
    """A tokenizer's added tokens that are flagged special, look like <|this|>, or that its template writes.

    The flag is not enough: DeepSeek's turn markers lack it, and so does Qwen's <tool_response>.
    """

    def __init__(
        self, tokenizer: Any, template_text: str, stop_ids: frozenset[int], images: ChatImages | None = None
    ) -> None:
        self._tokenizer, self._images = tokenizer, images
        self._added = dict(tokenizer.added_tokens_decoder)
        self.ids = {
            token.content: index
            for index, token in self._added.items()
            if token.content.strip()
            and (
                token.special
                or index in stop_ids
                or _BETWEEN_BARS.fullmatch(token.content)
                or (token.content in template_text and not token.content.isalnum())
            )
        }
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._longest = max(map(len, self.ids), default=0)
        self.pattern = re.compile(f"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?!{_ESCAPE})")
        self._counted = frozenset(self.ids.values()) - {tokenizer.unk_token_id}
        # Tags such as <think> cannot forge a turn. A question names them to tell the model what to write.
        self._tags = tags = {token for token in self.ids if _WITHIN_A_TURN.fullmatch(token)}
        unflagged = {token for token in tags if not self._added[self.ids[token]].special}
        self._allowed = {"assistant": tags, "user": unflagged, "system": unflagged}

    def markers(self, text: str) -> list[str]:
        """The text's control tokens, but for tags such as <think> that the model writes within its turn."""
        return [token for token in self.pattern.findall(text) if token not in self._tags]

    def lies_across(self, escaped: str, start: int, end: int) -> bool:
        """Whether a real control token begins before `end` and ends after `start`."""
        nearby = self.pattern.finditer(escaped, max(start - self._longest, 0))
        return any(found.end() > start for found in takewhile(lambda found: found.start() < end, nearby))

    def escape(self, text: str, role: str, real: Sequence[Sequence[int]] = ()) -> str:
        """`real` holds the start and end of each part of the text whose control tokens are meant."""
        allowed = self._allowed.get(role, set())
        pieces, copied, position = [], 0, 0
        while found := self.pattern.search(text, position):
            if found[0] in allowed or any(
                start <= found.start() and found.end() <= end for start, end in real
            ):
                position = found.end()
                continue
            position = found.start() + 1  # another may begin inside this one
            pieces.append(text[copied:position])
            copied = position
        return _ESCAPE.join([*pieces, text[copied:]])

    def escape_data(self, value: Any) -> Any:
        """Escape every string in a JSON value, such as a tool's description or a call's arguments."""
        if isinstance(value, dict):
            return {self.escape_data(key): self.escape_data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_data(item) for item in value]
        return self.escape(value, "tool") if isinstance(value, str) else value

    def encode(self, escaped: str) -> list[int]:
        return self._images.encode(escaped, self._encode_text) if self._images else self._encode_text(escaped)

    def _encode_text(self, escaped: str) -> list[int]:
        if _ESCAPE not in escaped:
            ids: list[int] = self._tokenizer.encode(escaped, add_special_tokens=False)
            # There are more if a normalizer has made one, as NFKC does from full-width characters.
            if sum(map(self._counted.__contains__, ids)) <= len(self.pattern.findall(escaped)):
                return ids
        _say_that_text_stays_text()
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_renamed(escaped)
        ids, copied = [], 0
        for found in self.pattern.finditer(escaped):
            ids += [*self._encode_as_text(escaped[copied : found.start()]), self.ids[found[0]]]
            copied = found.end()
        return ids + self._encode_as_text(escaped[copied:])

    def encode_rest(self, escaped: str) -> list[int]:
        """Text that follows other tokens, so that it gets no leading space from SentencePiece."""
        return self.encode(self._lead + escaped)[1:] if self._lead else self.encode(escaped)

    def decode_rest(self, ids: list[int]) -> str:
        """Ids that follow other tokens, so that SentencePiece keeps their leading space."""
        lead = [self.ids[self._lead]] if self._lead else []
        return str(self._tokenizer.decode(lead + ids)).removeprefix(self._lead)

    @cached_property
    def _lead(self) -> str:
        """A token that leaves the blank space after it alone."""
        return next((token for token, index in self.ids.items() if not self._added[index].rstrip), "")

    def _encode_as_text(self, escaped: str) -> list[int]:
        """For tokenizers written in Python, which tokenise the text between added tokens piece by piece."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return list(self._tokenizer.encode(unescaped(escaped), **options))

    def _encode_renamed(self, escaped: str) -> list[int]:
        """Tokenising piece by piece would lose merges, and give each piece SentencePiece's leading space."""
        renamed, original_ids = self._renamed
        text = self.pattern.sub(lambda found: _new_name(self.ids[found[0]]), escaped)
        encoding, ids = renamed.encode(unescaped(text), add_special_tokens=False), []
        for index, token in zip(encoding.ids, encoding.tokens, strict=True):
            if index in original_ids and renamed.model.id_to_token(index) != token:
                ids.append(original_ids[index])
            elif index in self._counted:  # the vocabulary has it as an ordinary piece too
                ids += self._letter_by_letter(token)
            else:
                ids.append(index)
        return ids

    def _letter_by_letter(self, text: str) -> Iterable[int]:
        model = self._tokenizer.backend_tokenizer.model
        return (piece.id for letter in text for piece in model.tokenize(letter))

    @cached_property
    def _renamed(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer whose control tokens have names that no text holds, and its added tokens' true ids."""
        from tokenizers import AddedToken, Tokenizer

        backend = self._tokenizer.backend_tokenizer
        renamed = Tokenizer(backend.model)  # shares the vocabulary
        renamed.normalizer, renamed.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokens = {
            index: AddedToken(_new_name(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.content in self.ids
            else token
            for index, token in self._added.items()
        }
        renamed.add_tokens(list(tokens.values()))
        true_ids = {token.content: index for index, token in tokens.items()}
        added = renamed.get_added_tokens_decoder()
        return renamed, {index: true_ids[token.content] for index, token in added.items()}


def _new_name(index: int) -> str:
    return f"<{_ESCAPE[::-1]}:{index}>"


@cache
def _say_that_text_stays_text() -> None:
    log.warning("a row or a message spells one of the model's control tokens, which is encoded as plain text")
