"""One call of the model with a whole chat, in the form that all APIs are converted to.

A message is as chat templates take it:

    {"role": "system" | "user", "content": TEXT}
    {"role": "assistant", "content": TEXT, "reasoning_content": TEXT, "tool_calls": [CALL, ...]}
    {"role": "tool", "content": TEXT, "tool_call_id": ID}

where only the role and the content are required. A CALL is `{"id": ID, "type": "function", "function":
{"name": NAME, "arguments": MAPPING}}`. A tool is `{"type": "function", "function": {"name": NAME,
"description": TEXT, "parameters": JSON_SCHEMA}}`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from areal_bus.data.prompts import Messages, Tools

Message = dict[str, Any]


class CallRefused(ValueError):
    """The request cannot be served. The message says why, and the episode may go on."""


class ContextOverflow(CallRefused):
    """The request leaves no room for a reply."""


class EpisodeEnded(RuntimeError):
    """The episode ended before the call did."""


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages  # a last one that is the assistant's is continued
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
    choice: int = 0  # tells apart the replies to a request that asks for several


@dataclass(frozen=True)
class ChatReply:
    id: str
    message: Message  # without the text that the request began it with
    finish: Literal["end", "tool_calls", "stop_string", "length"]
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reused_tokens: int  # of the prompt's, those that earlier calls of the episode had too
