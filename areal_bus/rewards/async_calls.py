"""Sharing the calls of async rewards among graders, and finding out whose fault it is when one breaks.

A grader gets its next call only once it has started the last, so calls that block spread over the graders.
When a grader hangs or dies, the other calls in it are made again. A call fails only if it blocked beyond its
own limit, or if it was alone.
"""

import asyncio
import math
import os
import re
import tempfile
import time
from asyncio.subprocess import Process
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from areal_bus.rewards.call_loop import LOOK_EVERY_S, NOTE
from areal_bus.rewards.jobs import Fields, Job, read, write
from areal_bus.rewards.processes import GraderProcesses
from areal_bus.system.threads import race

_A_TIMEOUT = re.compile(r"^[\w.]*Timeout\w*", re.MULTILINE)  # an exception's name, in a traceback
_LOWER_THE_CONCURRENCY = ". If its calls wait for one another, lower reward.concurrency."


@dataclass(eq=False)
class _Call:
    job: Job
    company: int  # the most calls that its grader may hold, with itself
    was_alone: bool = False  # with nothing left behind by a late call either
    had_company: bool = False

    def time_out(self) -> None:
        self.job.time_out(_LOWER_THE_CONCURRENCY if self.had_company else "")


@dataclass(eq=False)
class Seat:
    """The place of a grader, and of those that replace it."""

    grader: Process | None = None
    has_started: bool = False
    is_listening: bool = False
    calls: dict[int, _Call] = field(default_factory=dict)
    again: deque[_Call] = field(default_factory=deque)
    has_been_late: bool = False
    left_behind: int = 0  # late calls that did not end, or left a thread or a process

    def has_room_for(self, company: int) -> bool:
        most = min([company, *(call.company for call in self.calls.values())])
        return self.is_listening and len(self.calls) < most


class AsyncCalls:
    def __init__(self, processes: GraderProcesses, graders: int, concurrency: int) -> None:
        self.seats = [Seat() for _ in range(graders)]
        self.waiting: deque[Job] = deque()
        self._processes, self._concurrency = processes, concurrency
        self._share = math.ceil(concurrency / graders)
        self._numbers = count()

    def submit(self, job: Job) -> None:
        self.waiting.append(job)
        self._hand_out()

    async def work_until_broken(self, seat: Seat, grader: Process) -> None:
        seat.grader, seat.has_been_late, seat.left_behind = grader, False, 0
        with tempfile.NamedTemporaryFile(prefix="areal-bus-", delete=False) as note:
            try:
                note.truncate(NOTE.size)
                write(grader, {"note_path": note.name})
                if await read(grader) is None:
                    return
            finally:
                Path(note.name).unlink()  # now that both have it open, so that a kill leaves nothing
            seat.has_started = seat.is_listening = True
            self._hand_out()
            await race(self._listen(seat, grader, note.fileno()), self._watch(seat, note.fileno()))
        self._hand_out()

    def _hand_out(self) -> None:
        for seat in self.seats:
            if seat.again and seat.has_room_for(seat.again[0].company):
                self._send(seat, seat.again.popleft())
        if not all(seat.has_started for seat in self.seats):  # or the first would take calls that then block
            return
        while (
            self.waiting and sum(len(seat.calls) + len(seat.again) for seat in self.seats) < self._concurrency
        ):
            # One with too much left behind gets no more, so that it empties and is replaced.
            sound = [seat for seat in self.seats if not seat.again and seat.left_behind < self._concurrency]
            if not (free := [seat for seat in sound if seat.has_room_for(self._share)]):
                return
            if not (job := self.waiting.popleft()).reply.cancelled():
                self._send(min(free, key=lambda seat: len(seat.calls)), _Call(job, self._share))

    def _send(self, seat: Seat, call: _Call) -> None:
        assert seat.grader
        for other in seat.calls.values():
            other.was_alone, other.had_company, call.had_company = False, True, True
        call.was_alone = not seat.calls and not seat.has_been_late
        number, job = next(self._numbers), call.job
        seat.calls[number], seat.is_listening = call, False
        write(
            seat.grader, job.fields | {"number": number, "limit_s": job.limit_s, "waiting_s": job.waiting_s}
        )

    async def _listen(self, seat: Seat, grader: Process, note: int) -> None:
        while (reply := await read(grader)) is not None:
            self._receive(seat, reply)
            if seat.left_behind and not seat.calls:  # only the grader's end removes that, and now it is free
                seat.is_listening = False
                return
            self._hand_out()
        seat.is_listening = False
        memory_problem = await self._processes.memory_problem(grader)
        # The running call is only a suspect: another's thread may have crashed, or hold the memory.
        if suspect := seat.calls.get(_read_note(note)[0]):
            suspect.company = 1
        if len(seat.calls) == 1 and next(iter(seat.calls.values())).was_alone:
            seat.calls.popitem()[1].job.die(memory_problem)
        _take_back(seat, len(seat.calls) - 1 if suspect and not memory_problem else len(seat.calls) // 2)

    def _receive(self, seat: Seat, reply: Fields) -> None:
        if "listening" in reply:
            seat.is_listening = True
        elif "left_behind" in reply:
            seat.left_behind += 1
        elif "is_late" in reply:
            seat.has_been_late = True
            seat.calls.pop(reply["number"]).time_out()
        else:
            call = seat.calls.pop(reply.pop("number"))
            # The reward's own time limits, such as its client's, ran on while a neighbour blocked the loop.
            if reply.pop("was_held_up") and call.company > 1 and _A_TIMEOUT.search(reply.get("error") or ""):
                call.company = 1
                seat.again.append(call)
            else:
                call.job.finish(reply)

    async def _watch(self, seat: Seat, note: int) -> None:
        """Returns once the grader's loop has been blocked for too long."""
        before, now = None, _read_note(note)
        while now != before or time.monotonic() < now[1]:  # twice the same, so not read while it was written
            await asyncio.sleep(LOOK_EVERY_S)
            before, now = now, _read_note(note)
        seat.is_listening = False
        if len(seat.calls) == 1 and next(iter(seat.calls.values())).was_alone:
            seat.calls.popitem()[1].job.time_out()
        elif culprit := seat.calls.pop(now[0], None):
            culprit.time_out()
            _take_back(seat, len(seat.calls))  # with no newcomers, which might hang too
        _take_back(seat, len(seat.calls) // 2)


def _take_back(seat: Seat, company: int) -> None:
    """Calls are made again in ever smaller company, so one that breaks its grader ends up alone."""
    for call in seat.calls.values():
        call.company = max(min(call.company, company), 1)
    seat.again.extendleft(sorted(seat.calls.values(), key=lambda call: -call.company))
    seat.calls.clear()


def _read_note(note: int) -> tuple[int, float]:
    number, stuck_at = NOTE.unpack(os.pread(note, NOTE.size, 0))
    return number, stuck_at
