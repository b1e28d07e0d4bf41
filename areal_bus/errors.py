"""The errors that end a command with one message and no traceback."""


class UserError(Exception):
    """A mistake in what the user gave. The message names the place, the cause and the way out."""

    exit_status = 2


class RunFailed(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    exit_status = 1


class Fatal(RunFailed):
    """Starting this process again would not help."""


class StartOver(Exception):
    """This trainer rank's team has broken up. It can join the next one only as a new process."""


def first_cause(error: BaseException) -> BaseException:
    """The error that brought down a nest of task groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    cause = first_cause(error)
    return (
        str(cause)
        if isinstance(cause, UserError | RunFailed | StartOver)
        else f"{type(cause).__name__}: {cause}"
    )
