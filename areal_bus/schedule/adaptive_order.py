"""`data.sampling: adaptive`: passing over tasks whose latest groups gave no signal.

Each source goes through its usual epochs, in which every task has one *turn*. A task that is a quarter as
likely to give a signal as one that has just given one takes every fourth of its turns. A turn that is passed
over uses no position, so which task a position had is known only to the ledger.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import xxhash

from areal_bus.config.mix import shares_at
from areal_bus.config.schema import Config
from areal_bus.schedule.data_order import DataOrder, Pick
from areal_bus.schedule.history import History
from areal_bus.schedule.mixed_order import GivenTask, SourcePicker
from areal_bus.schedule.task_memory import TaskMemory
from areal_bus.store.data_record import TaskKey, source_and_row

LONGEST_GAP = 16  # in epochs. A power of two, so that the turns of the longest gap are turns of every gap.


class Bookmark(NamedTuple):
    """How far a run has come in its data."""

    turns: dict[str, int]  # the next of each source
    unfinished: dict[int, Pick]  # the positions that may be tried again, if their tasks are known


def find_bookmark(orders: Mapping[str, DataOrder], given: Iterable[GivenTask], history: History) -> Bookmark:
    """`orders` has each source's own. Without a mix there is one, with no name."""
    positions = {slot.position for slot in (*history.lost, *history.running, *history.ready)}
    begins = orders[""].start_of(0) if "" in orders else 0  # above 0 if the data changed there
    unfinished = {position: orders[""].pick(position, 0) for position in positions if position < begins}
    last_epochs, taken = Counter[str](), defaultdict[str, set[TaskKey]](set)
    for position, epoch, key, *_ in given:
        if position < begins or epoch is None or key is None:
            continue
        if (name := source_and_row(key)[0]) not in orders:
            continue
        if position in positions:
            unfinished[position] = orders[name].pick_of(epoch, key)
        if epoch > last_epochs[name]:
            last_epochs[name], taken[name] = epoch, set()
        if epoch == last_epochs[name]:
            taken[name].add(key)
    turns = {name: _turn_after(order, last_epochs[name], taken[name]) for name, order in orders.items()}
    return Bookmark(turns, unfinished)


def _turn_after(order: DataOrder, epoch: int, keys: set[TaskKey]) -> int:
    turn = order.start_of(epoch)
    while keys and (pick := order.pick(turn, 0)).epoch == epoch:
        keys.discard(pick.key)
        turn += 1
    return turn


class AdaptiveOrder:
    """It also continues a run that has gone back to `uniform`, and then passes over nothing."""

    def __init__(
        self,
        config: Config,
        orders: Mapping[str, DataOrder],
        memory: TaskMemory,
        given: Iterable[GivenTask],
        history: History,
    ) -> None:
        self._orders, self._memory, self._seed = orders, memory, config.seed
        self._schedules, self._adaptive = config.data.mix, set(config.data.adaptive_sources)
        self._picker = SourcePicker(config.seed, config.train.batch_size)
        self._turns, self._picks = find_bookmark(orders, given, history)
        self._seen, self._skipped = Counter[str](), Counter[str]()
        for slot in history.lost:
            if self._schedules and (pick := self._picks.get(slot.position)):
                schedule = self._schedules[source_and_row(pick.key)[0]]
                if not any(weight for _, weight in schedule):  # the source has been switched off
                    del self._picks[slot.position]

    def pick(self, position: int, step: int) -> Pick:
        if position not in self._picks:
            name = self._picker.source(position, shares_at(self._schedules, step)) if self._schedules else ""
            while self._skips(name, pick := self._take_a_turn(name)):
                self._skipped[name] += 1
            self._picks[position] = pick
        return self._picks[position]

    def forget(self, position: int) -> None:
        self._picks.pop(position, None)

    def take_metrics(self) -> dict[str, float | None]:
        if not self._adaptive:
            return {}
        seen, skipped = self._seen, self._skipped
        self._seen, self._skipped = Counter(), Counter()
        by_source = {f"source/{name}/skipped_share": skipped[name] / seen[name] for name in seen if name}
        return {"skipped_share": skipped.total() / seen.total() if seen else None, **by_source}

    def _take_a_turn(self, name: str) -> Pick:
        self._turns[name] += 1
        self._seen[name] += 1
        return self._orders[name].pick(self._turns[name] - 1, 0)

    def _skips(self, name: str, pick: Pick) -> bool:
        if name not in self._adaptive or (chance := self._memory.relative_chance(pick.key)) >= 1:
            return False
        gap = min(1 << round(-math.log2(chance)), LONGEST_GAP)
        # Each task has its own phase, or all that gave no signal would come back in the same epoch.
        phase = xxhash.xxh32_intdigest(f"{self._seed}/{pick.key}/phase".encode())
        return (pick.epoch + phase) % gap != 0


class ShiftedOrder(DataOrder):
    """What is still to come in a run that has passed over turns, by position, for `plan_change`."""

    def __init__(self, order: DataOrder, given: Iterable[GivenTask], history: History) -> None:
        turns, unfinished = find_bookmark({"": order}, given, history)
        self._places = {position: (pick.epoch, int(pick.key)) for position, pick in unfinished.items()}
        unknown = [slot.position for slot in history.lost if slot.position not in unfinished]
        self._places |= {position: order.locate(turn) for turn, position in enumerate(unknown, turns[""])}
        self._order, self._shift = order, turns[""] + len(unknown) - history.next_position

    def locate(self, position: int) -> tuple[int, int]:
        return self._places.get(position) or self._order.locate(position + self._shift)
