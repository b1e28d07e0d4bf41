"""Removing a reasoning block from a response. Only what follows it is graded."""

import re

_TAG = re.compile(r"<(/?)think(?:ing)?>|\[(/?)THINK\]")


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt ends by opening a block. One that it merely talks about does not count."""
    return prompt.rstrip().endswith(("<think>", "<thinking>", "[THINK]"))


def after_reasoning(response: str, opened: bool) -> str | None:
    """The text after the last reasoning block, or None if that block is unfinished."""
    tags = list(_TAG.finditer(response))
    if not tags:
        return None if opened else response
    return response[tags[-1].end() :] if any(tags[-1].groups()) else None
