"""The errors that end a command with one message and no traceback."""


class UserError(Exception):
    """A mistake in what the user gave. The message names the place, the cause and the way out."""

    exit_status = 2


class RunFailed(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    exit_status = 1


class Fatal(RunFailed):
    """A failure that restarting this process would not fix."""


class EndsTheRun(Fatal):
    """A worker's failure that no other worker would escape, so the controller ends the run for it."""


class StartOver(Exception):
    """The trainer ranks' process group has broken up. This rank must restart to join the next one."""


def first_cause(error: BaseException) -> BaseException:
    """Unwrap the exception groups that nested task groups put around an error."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    cause = first_cause(error)
    is_ours = isinstance(cause, UserError | RunFailed | StartOver)
    return str(cause) if is_ours else f"{type(cause).__name__}: {cause}"
