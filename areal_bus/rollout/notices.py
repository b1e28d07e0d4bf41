"""What the user should hear from a generator. Each is logged once, and `train` prints it."""

import time
from collections import defaultdict

import structlog

log = structlog.get_logger()
SHOWN_S = 120.0
MOST_SHOWN = 3  # of one kind, since those that quote a request or stderr have no end of different forms
_MOST_LOGGED = 50
_said: dict[str, dict[str, float]] = defaultdict(dict)  # by kind, each with its time


def warn_once(kind: str, detail: str = "", most: int = _MOST_LOGGED, about: str = "an agent's") -> None:
    """The message is "ABOUT KIND: DETAIL"."""
    message = f"{about} {kind}" + (f": {detail:.1000}" if detail else "")
    if message not in (said := _said[kind]) and len(said) < most:
        said[message] = time.monotonic()
        log.warning(message)


def recent_warnings() -> list[str]:
    """For a heartbeat, on any thread. The newest come first, because `status` shows only a few."""
    first = [pair for said in list(_said.values()) for pair in list(said.items())[:MOST_SHOWN]]
    first.sort(key=lambda pair: -pair[1])
    return [message for message, at in first if time.monotonic() - at < SHOWN_S]
