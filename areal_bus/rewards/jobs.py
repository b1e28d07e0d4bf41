"""What a pool asks of a grader, and the lines of JSON between them."""

import asyncio
import json
from asyncio.subprocess import Process
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from areal_bus.events import Grade
from areal_bus.records import INT32

Fields = dict[str, Any]


@dataclass(eq=False)
class Job:
    fields: Fields
    limit_s: float
    limit_name: str
    reply: asyncio.Future[Fields] = field(default_factory=asyncio.Future)
    waiting_s: float = 0.0  # that an async call may take beyond `limit_s`, though not by blocking

    def finish(self, reply: Fields) -> None:
        if not self.reply.cancelled():
            self.reply.set_result(reply)

    def time_out(self, advice: str = "") -> None:
        self.finish({"error": f"grading took over {self.limit_name}{advice}"})

    def die(self, memory_problem: str | None) -> None:
        self.finish({"error": f"grading {memory_problem}" if memory_problem else "the grader's process died"})


def fields_of(request: Grade) -> Fields:
    fields = request.model_dump(exclude={"key", "raw_prompt_ids", "raw_response_ids", "group"})
    fields["prompt_ids"] = np.frombuffer(request.raw_prompt_ids, INT32).tolist()
    fields["response_ids"] = np.frombuffer(request.raw_response_ids, INT32).tolist()
    fields["group"] = [fields_of(member) for member in request.group or ()]
    return fields


async def read(grader: Process) -> Fields | None:
    """None once the grader has ended."""
    assert grader.stdout
    line = b""  # read in pieces, because a group's reply may exceed the stream's limit on a line
    while True:
        try:
            return dict(json.loads(line + await grader.stdout.readuntil()))
        except asyncio.LimitOverrunError as overrun:
            line += await grader.stdout.readexactly(overrun.consumed)
        except asyncio.IncompleteReadError:
            return None


def write(grader: Process, value: object) -> None:
    assert grader.stdin
    grader.stdin.write(json.dumps(value).encode() + b"\n")
