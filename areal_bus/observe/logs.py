"""Log lines, on stderr."""

import logging
import os
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict

from areal_bus.system.escapes import printable, unescaped


class _Stderr:
    def info(self, line: str) -> None:
        # A full disk or a closed terminal must not keep a role from stopping in order.
        with suppress(OSError):
            print(line, file=unescaped(sys.stderr), flush=True)

    warning = error = info


def _made_printable(_logger: object, _level: str, entry: EventDict) -> EventDict:
    return {key: printable(value) if isinstance(value, str) else value for key, value in entry.items()}


def configure_logs() -> None:
    renderer = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
        sort_keys=False,
        exception_formatter=structlog.dev.plain_traceback,
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False),
            _made_printable,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Stderr(),
    )
