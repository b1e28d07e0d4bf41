"""Ways in which a workflow goes wrong. The line that an error must name ends in `# here`."""

import asyncio
import ctypes
import inspect
import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress

WAYS = {}  # what the error says of each
NO_PROGRESS, BLOCKED = "made no progress for", "blocked the event loop for"


def way(words):
    def register(function):
        WAYS[function.__name__] = words
        return function

    return register


def line_of(name):
    lines, first = inspect.getsourcelines(globals()[name])
    marked = next(number for number, line in enumerate(lines, first) if line.rstrip().endswith("# here"))
    return f"{__file__}:{marked} "


async def as_its_row_says(episode):
    """The first answer to a row with a `way` takes it."""
    response = await episode.generate()
    if episode.row.get("way") and episode._name.endswith("/0"):
        await globals()[episode.row["way"]](episode)
    return await episode.grade(response)


@way("got CancelledError")
async def awaits_a_cancelled_task(_):
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task  # here


@way("got CancelledError")
async def cancels_itself(_):
    asyncio.current_task().cancel()
    await asyncio.sleep(9)  # here


@way("raised KeyboardInterrupt()")
async def raises_keyboard_interrupt(_):
    raise KeyboardInterrupt  # here


@way("raised GeneratorExit()")
async def raises_generator_exit(_):
    raise GeneratorExit  # here


@way("called sys.exit(0)")
async def exits(_):
    sys.exit(0)  # here


@way("called sys.exit(3)")
async def exits_in_a_task(_):
    async def tool():
        sys.exit(3)  # here

    await asyncio.gather(tool(), asyncio.Future(), return_exceptions=True)


@way("called sys.exit(4)")
async def exits_in_a_thread(_):
    await asyncio.to_thread(sys.exit, 4)  # here


@way(NO_PROGRESS)
async def awaits_for_ever(_):
    await asyncio.Event().wait()  # here


@way(NO_PROGRESS)
async def deadlocks(_):
    async with (lock := asyncio.Lock()):
        await lock.acquire()  # here


@way(NO_PROGRESS)
async def returns_when_cancelled(_):
    with suppress(asyncio.CancelledError):
        await asyncio.Future()  # here


@way(NO_PROGRESS)
async def swallows_everything(_):
    while True:
        with suppress(BaseException):
            await asyncio.Future()  # here


@way(NO_PROGRESS)
async def awaits_a_task_that_swallows_everything(episode):
    await asyncio.create_task(swallows_everything(episode))  # here


@way(NO_PROGRESS)
async def asks_for_turns_that_have_no_room(episode):
    while not await episode.generate(0):  # here
        pass


@way(NO_PROGRESS)
async def blocks_a_little_at_a_time(_):
    while True:
        await asyncio.sleep(0, time.sleep(0.05))  # here


@way(BLOCKED)
async def sleeps(_):
    time.sleep(9999)  # here


@way(BLOCKED)
async def spins(_):
    while True: pass  # fmt: skip # noqa: E701 # here


@way(BLOCKED)
async def reads_a_silent_socket(_):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.recv(1)  # here


@way(BLOCKED)
async def matches_a_runaway_pattern(_):
    re.match(r"(a+)+$", "a" * 99 + "!")  # here


@way(BLOCKED)
async def blocks_in_a_task(_):
    async def tool():
        time.sleep(9999)  # here

    await asyncio.wait([asyncio.create_task(tool())])


@way(BLOCKED)
async def retries_whatever_is_raised(_):
    while True:
        try:
            time.sleep(9999)  # here
        except BaseException:
            continue


async def blocks_until_the_gate_opens(episode):
    """In a C call that runs no signal's handler."""
    os.system(f"while [ ! -e '{episode.row['gate']}' ]; do sleep 0.05; done")  # here


async def cannot_be_interrupted(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.CDLL(None).sleep(9999)  # here
