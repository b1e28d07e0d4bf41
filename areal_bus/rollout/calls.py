"""One call of the model with a whole chat, in the form that all APIs are converted to.

A message is as chat templates take it:

    {"role": "system" | "user", "content": TEXT}
    {"role": "assistant", "content": TEXT, "reasoning_content": TEXT, "tool_calls": [CALL, ...]}
    {"role": "tool", "content": TEXT, "tool_call_id": ID}

where only the role and the content are required, and any may have a `name`.
A CALL is `{"id": ID, "type": "function", "function": {"name": NAME, "arguments": MAPPING}}`.
A tool is `{"type": "function", "function": {"name": NAME, "description": TEXT, "parameters": JSON_SCHEMA}}`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from areal_bus.data.prompts import Messages, Tools, split_prefill

Message = dict[str, Any]


class CallRefused(ValueError):
    """The request cannot be served. The message says why, and the episode may go on."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # as in messages[2].content


class ContextOverflow(CallRefused):
    """The request leaves no room for a reply."""

    def __init__(self, message: str, tokens: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit  # the request's and the most that fit, if they were counted


class TooManyCharacters(Exception):
    """A rendered prompt is too long to be worth tokenising. The argument is its length."""


class UnknownReply(CallRefused):
    """The request goes on from a reply that this episode has not given."""


class EpisodeEnded(RuntimeError):
    """The episode ended before the call did."""


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    tools: Tools = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # with "required", the one tool that must be called
    parallel_tool_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    model: str = ""
    temperature: float | None = None  # the run owns these two, so they serve only for a warning
    top_p: float | None = None
    previous_id: str | None = None  # of a reply. `messages` then follow that reply.
    instructions: str | None = None  # a system message, which a request with `previous_id` does not inherit
    continues_last: bool = True  # whether a last message of the assistant's is the start of the reply
    choices: int = 1  # how many replies to sample
    output_schema: dict[str, Any] | None = None  # the JSON schema that the reply is asked to follow

    def split_prefill(self, messages: Messages) -> tuple[Messages, Messages]:
        """The finished messages, and a list of the one that the reply continues, if there is one."""
        return split_prefill(messages) if self.continues_last else (messages, [])


@dataclass(frozen=True)
class ChatReply:
    id: str
    message: Message  # without the text that the request began it with
    whole_message: Message
    finish: Literal["end", "tool_calls", "stop_string", "length"]
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reused_tokens: int  # of the prompt's, those that earlier calls of the episode had too
    reasoning_tokens: int = 0  # of those sampled
