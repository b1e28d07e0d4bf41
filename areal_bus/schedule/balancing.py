"""Moving half-written answers from slow generators to fast ones.

Every answer on an engine slows all the others, in proportion to its length. When no new group may start,
the next batch waits for the engine that happens to hold the longest answers.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from areal_bus.records import group_name
from areal_bus.schedule.buffer import Slot
from areal_bus.schedule.hosting import Hosting, RunningGroup
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.workers import Worker, Workers

_NEARLY_AS_FAST = 0.95
_FAR_SLOWER = 0.5  # as a CPU beside GPUs
_SHARE_OF_THE_GAP = 0.75  # that one answer may be, so that the move does not turn the gap around
_BORROWERS_SHARE = 0.9  # of the tokens that the answer's present host holds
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
        if best := _choose(slow, fast, ratio, hosting, lengths):
            group, answer, tokens = best
            group.moved_at[answer] = max(tokens, 1)
            hosting.move(group, answer, fast)
            fast.pace.disturb()
            slow.pace.disturb()


def lend_to_stragglers(
    workers: Workers[Any], hosting: Hosting, lengths: Lengths, oldest: Iterable[Slot]
) -> None:
    """Each borrower takes one more answer of the groups that the trainer waits for, until it has its fill.

    These end before the next step starts, so their caches seldom have to be computed again on the way back.
    """
    borrowers = [w for w in workers.of("generator") if w.borrows and w.ready and w.load < w.capacity]
    if not (hosting.lends and borrowers and lengths.are_long):
        return
    held = cache(lambda name: sum(workers.by_name[name].lengths.values()))
    borrowers.sort(key=lambda worker: held(worker.name), reverse=True)
    for tokens, group, answer, host in sorted(_unfinished(hosting, oldest), key=lambda found: found[0]):
        emptiest = borrowers[-1]
        has_gain = held(emptiest.name) + tokens <= _BORROWERS_SHARE * held(host.name)
        if has_gain and _is_new_enough(emptiest, host, group):
            hosting.move(group, answer, borrowers.pop())
            host.pace.disturb()
        if not borrowers:
            return


def _unfinished(
    hosting: Hosting, slots: Iterable[Slot]
) -> Iterator[tuple[int, RunningGroup, int, Worker[Any]]]:
    for group in filter(None, (hosting.groups.get(group_name(slot.lease)) for slot in slots)):
        for answer in range(group.size):
            host = hosting.host(group, answer)
            if host and not host.borrows and hosting.may_move(group, answer):
                yield host.lengths.get(group.guest(answer).lease, 0), group, answer, host


def _choose(
    slow: Worker[Any], fast: Worker[Any], ratio: float, hosting: Hosting, lengths: Lengths
) -> tuple[RunningGroup, int, int] | None:
    """The longest answer that fits the gap. It must be long itself, unless the run's answers are."""
    held = dict(slow.lengths)
    longest = sum(held.values()) * (1 if ratio < _FAR_SLOWER else _SHARE_OF_THE_GAP * (1 - ratio))
    for name in sorted(held, key=held.__getitem__, reverse=True):
        if not (lengths.are_long or lengths.is_long(held[name])):
            return None
        if (tokens := held[name]) > longest or not (found := hosting.find(name)):
            continue
        group, answer = found
        is_movable = hosting.may_move(group, answer) and hosting.host(group, answer) is slow
        has_grown = tokens >= _GROWTH * group.moved_at.get(answer, 0)
        if is_movable and has_grown and _is_new_enough(fast, slow, group):
            return group, answer, tokens
    return None


def _is_new_enough(host: Worker[Any], former: Worker[Any], group: RunningGroup) -> bool:
    """The former host's version is unknown while it has yet to return to a restarted controller."""
    return (host.version or 0) >= max(former.version or 0, group.work.version)
