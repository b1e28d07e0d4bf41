"""Removing a reasoning block from a response. Only what follows it is graded."""

import re

_OPENINGS = (
    "<think>",
    "<thinking>",
    "[THINK]",
    "<|channel|>analysis<|message|>",  # gpt-oss
    "<|channel>thought",  # Gemma 4
)
_CLOSINGS = ("</think>", "</thinking>", "[/THINK]", "<|channel|>final<|message|>", "<channel|>")
_TAG = re.compile("|".join(map(re.escape, _OPENINGS + _CLOSINGS)))


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt ends by opening a block. One that it merely talks about does not count."""
    return prompt.rstrip().endswith(_OPENINGS)


def after_reasoning(response: str, opened: bool) -> str | None:
    """The text after the last reasoning block, or None if that block is unfinished."""
    tags = list(_TAG.finditer(response))
    if not tags:
        return None if opened else response
    return response[tags[-1].end() :] if tags[-1][0] in _CLOSINGS else None


def split_off_reasoning(reply: str) -> tuple[str, str]:
    """The block that a reply starts with, and the rest. Tags that it merely talks about do not count."""
    if not reply.lstrip().startswith(_OPENINGS):
        return "", reply
    opening, *others = _TAG.finditer(reply)
    if closing := next((tag for tag in others if tag[0] in _CLOSINGS), None):
        return reply[opening.end() : closing.start()], reply[closing.end() :]
    return reply[opening.end() :], ""
