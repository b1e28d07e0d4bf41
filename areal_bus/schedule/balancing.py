"""Moving half-written answers from slow generators to fast ones.

Every answer on an engine slows all the others, in proportion to its length. When no new group may start,
the next batch waits for the engine that happens to hold the longest answers.
"""

from typing import Any

from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.hosting import Hosting, RunningGroup
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.workers import Worker, Workers

_NEARLY_AS_FAST = 0.92
_FAR_SLOWER = 0.5  # as a CPU beside GPUs
_SHARE_OF_THE_GAP = 0.75  # that one answer may be, so that the move does not turn the gap around
_GROWTH = 2  # between an answer's moves, so all its caches computed again add up to twice its length at most


def balance(workers: Workers[Any], hosting: Hosting, lengths: Lengths) -> None:
    """The slowest generator gives one answer to the fastest, the next slowest to the next, and so on."""
    paces = {
        worker.name: worker.pace.token_s(is_idle=not worker.load)
        for worker in workers.of("generator")
        if worker.ready and worker.capacity and worker.pace.is_settled
    }
    fastest_first = [workers.by_name[name] for name in sorted(paces, key=paces.__getitem__)]
    with_room = [
        worker
        for worker in fastest_first
        if worker.load < worker.capacity and not worker.borrows and (paces[worker.name] or not worker.load)
    ]
    with_answers = [worker for worker in reversed(fastest_first) if worker.load]
    for fast, slow in zip(with_room, with_answers, strict=False):
        if paces[fast.name] >= _NEARLY_AS_FAST * paces[slow.name]:
            return
        ratio = paces[fast.name] / paces[slow.name]
        if (fast.version or 0) >= (slow.version or 0) and (best := _choose(slow, ratio, hosting, lengths)):
            group, answer, tokens = best
            group.moved_at[answer] = tokens
            hosting.move(group, answer, fast)
            fast.pace.disturb()
            slow.pace.disturb()


def _choose(
    slow: Worker[Any], ratio: float, hosting: Hosting, lengths: Lengths
) -> tuple[RunningGroup, int, int] | None:
    """The longest answer that fits the gap, of a group whose answers are expected to be long."""
    held = dict(slow.lengths)
    longest = sum(held.values()) * (1 if ratio < _FAR_SLOWER else _SHARE_OF_THE_GAP * (1 - ratio))
    for name in sorted(held, key=held.__getitem__, reverse=True):
        if (tokens := held[name]) > longest or not (found := hosting.find(name)):
            continue
        group, answer = found
        may_move = isinstance(group.work, Slot) and not group.runs_alone and hosting.owner(group)
        if not may_move or answer in group.ended or hosting.host(group, answer) is not slow:
            continue
        expected = lengths.expected(group.task_length, group.ended.values(), hosting.running_tokens(group))
        if tokens >= _GROWTH * group.moved_at.get(answer, 0) and lengths.is_long(expected):
            return group, answer, tokens
    return None
