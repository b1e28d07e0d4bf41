"""Where in the user's code something stands. A stack is a list of frames and lines, the outermost first."""

import asyncio
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

Stack = list[tuple[FrameType, int]]
_OURS = f"{Path(__file__).parents[2]}/"
_LIBRARIES = ("<", *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")))
_ACQUIRING = asyncio.Lock.acquire.__code__, asyncio.Semaphore.acquire.__code__


def of_a_coroutine(coroutine: object) -> Stack:
    stack = []
    while frame := getattr(coroutine, "cr_frame", None):
        stack.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None)
    return stack


def waits_for_a_lock(coroutine: object) -> bool:
    while hasattr(inner := getattr(coroutine, "cr_await", None), "cr_code"):
        coroutine = inner
    return inner is not None and getattr(coroutine, "cr_code", None) in _ACQUIRING


def of_a_thread(frame: FrameType | None, called_from: FrameType) -> Stack:
    stack = []
    while frame and frame is not called_from:
        stack.append((frame, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def of_an_error(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))


def users_part(stack: Stack) -> Stack:
    """If every frame is a library's, the workflow is itself installed, and is the outermost."""
    theirs = _without(stack, _OURS)
    return _without(theirs, *_LIBRARIES) or theirs[:1]


def place(stack: Stack) -> str:
    """The user's innermost line as ` at FILE:LINE in FUNCTION`, or nothing."""
    for frame, line in users_part(stack)[-1:]:
        return f" at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return ""


def formatted(stack: Stack) -> str:
    return "".join(traceback.StackSummary.extract(iter(_without(stack, _OURS))).format())


def _without(stack: Stack, *folders: str) -> Stack:
    return [(frame, line) for frame, line in stack if not frame.f_code.co_filename.startswith(folders)]
