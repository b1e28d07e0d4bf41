"""The command's entry point, and how errors become exit statuses."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

import typer

from areal_bus.cli import check, eval, grade, recover, rollouts, run, train, try_group, watch
from areal_bus.errors import Fatal, RunFailed, UserError, first_cause
from areal_bus.launch.children import DO_NOT_RESTART, SUPERVISED
from areal_bus.observe.logs import configure_logs
from areal_bus.observe.text import printable
from areal_bus.system.encoding import use_utf8
from areal_bus.system.escapes import escaping_output
from areal_bus.system.processes import die_with_parent

app = typer.Typer(
    help="Fully asynchronous reinforcement learning for reasoning models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(train.train, run.run, train.launch, check.init, check.check, grade.data, grade.grade, eval.eval),
    *(watch.status, watch.tap, watch.report, watch.stop, rollouts.rollouts),
    *(recover.branch, recover.repair),
):
    app.command()(command)
app.command("try")(try_group.try_group)


def main(arguments: list[str] | None = None) -> NoReturn:
    use_utf8(sys.argv[1:] if arguments is None else arguments)
    die_with_parent()
    configure_logs()
    status = exit_status(arguments)
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        # A thread may be deep in a training step, and tearing down torch under it would abort.
        os._exit(status)


def exit_status(arguments: list[str] | None) -> int:
    try:
        with escaping_output():
            app(arguments, prog_name="areal-bus")
    except SystemExit as request:
        return request.code if isinstance(request.code, int) else int(request.code is not None)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        cause = first_cause(error)
        if isinstance(cause, BrokenPipeError):  # the reader, such as `head`, has closed the pipe
            return 128 + signal.SIGPIPE
        if not isinstance(cause, UserError | RunFailed):
            print(printable("".join(traceback.format_exception(cause))), end="", file=sys.stderr)
            return 1
        with suppress(OSError):
            print(printable(f"error: {cause}"), file=sys.stderr)
        return DO_NOT_RESTART if isinstance(cause, Fatal) and SUPERVISED in os.environ else cause.exit_status
    return 0
