"""Log lines, on stderr."""

import os
import sys
from contextlib import suppress

import structlog


class _Stderr:
    def info(self, line: str) -> None:
        with suppress(
            OSError
        ):  # a full disk or a closed terminal must not keep a role from stopping in order
            print(line, file=sys.stderr, flush=True)

    debug = warning = error = info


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
            renderer,
        ],
        logger_factory=lambda *_: _Stderr(),
    )
