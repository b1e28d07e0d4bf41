"""What the server needs from each API."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from areal_bus.data.prompts import Tools
from areal_bus.rollout.calls import ChatReply, ChatRequest
from areal_bus.rollout.requests.fields import Fields

Json = dict[str, Any]


@dataclass
class Stored:
    """What an episode's later requests may name instead of sending it again."""

    tools: dict[str, Tools] = field(default_factory=dict)  # of the request, by the id of its response
    items: dict[str, Json] = field(default_factory=dict)  # the output items of Responses, by id


class Exchange(Protocol):
    """One request and its response."""

    KEEP_ALIVE: ClassVar[str]
    request: ChatRequest
    streams: bool

    def __init__(self, body: Fields, stored: Stored) -> None:
        """Raises CallRefused."""

    def response(self, replies: list[ChatReply]) -> Json: ...

    def events(self, response: Json) -> Iterator[str]:
        """The whole stream that adds up to this response."""

    def error_event(self, error: Json) -> str:
        """For an error after the stream has begun. `error` is the body that its response would have had."""


def event(data: Json) -> str:
    """A server-sent event, which is named for the type of its data if that has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
