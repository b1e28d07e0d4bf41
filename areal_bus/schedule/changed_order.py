"""The order of a run that rows have joined or left, so that each epoch still takes each task once."""

from collections.abc import Sequence

from areal_bus.schedule.data_order import DataOrder
from areal_bus.schedule.history import History
from areal_bus.store.data_record import OrderChange


class ChangedOrder(DataOrder):
    """The epoch in progress ends as `change` lists it. Later ones are ordinary epochs over today's tasks."""

    def __init__(self, row_numbers: Sequence[int], seed: int, shuffle: bool, change: OrderChange) -> None:
        super().__init__(len(row_numbers), seed, shuffle)
        self._change = change
        task_of_row = {row: task for task, row in enumerate(change.rows)}
        self._tasks = [task_of_row[row] for row in row_numbers]
        self._indices = {task: index for index, task in enumerate(self._tasks)}

    def locate(self, position: int) -> tuple[int, int]:
        change = self._change
        since = position - change.position
        if since < 0:
            return change.unfinished[position]
        if since < len(change.rest):
            return change.epoch, change.rest[since]
        epoch, index = super().locate((change.epoch + 1) * len(self._tasks) + since - len(change.rest))
        return epoch, self._tasks[index]

    def start_of(self, epoch: int) -> int:
        change = self._change
        if epoch <= change.epoch:
            return change.position
        return change.position + len(change.rest) + super().start_of(epoch - change.epoch - 1)

    def task_index(self, row: int) -> int:
        return self._indices[row]


def plan_change(
    order: DataOrder, rows: Sequence[int | None], usable: Sequence[int], history: History
) -> OrderChange:
    """`rows` says where each of `order`'s tasks is in today's data, of which the `usable` rows go on.

    New rows join at the end of this epoch. An unfinished position whose row has left takes the next task.
    """
    position, known, staying = history.next_position, set(rows), set(usable)
    all_rows = [*rows, *(row for row in usable if row not in known)]
    epoch, _ = order.locate(position)
    rest, ahead = [], position
    while (found := order.locate(ahead))[0] == epoch:
        rest.append(found[1])
        ahead += 1
    rest = [task for task in (*rest, *range(len(rows), len(all_rows))) if all_rows[task] in staying]
    places = {}
    for slot in (*history.lost, *history.running, *history.ready):
        places[slot.position] = order.locate(slot.position)
        if all_rows[places[slot.position][1]] not in staying:
            if not rest:
                epoch, rest = epoch + 1, [task for task, row in enumerate(all_rows) if row in staying]
            # A ready group trains as it is. It needs a task only if the buffer now has no room for it.
            places[slot.position] = epoch, rest[0] if slot in history.ready else rest.pop(0)
    return OrderChange(rows=all_rows, position=position, epoch=epoch, rest=rest, unfinished=places)
