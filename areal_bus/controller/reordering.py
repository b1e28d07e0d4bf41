"""Keeping a run's place in its data when the same files now give other tasks.

That happens when a release reads them differently, or a new setting makes `data.bad_rows` skip other rows.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from areal_bus.config.schema import DataConfig
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.mix_record import require_the_same_sources, source_records
from areal_bus.data.dataset import TaskSource, fingerprint, usable_rows
from areal_bus.data.mix import Mix, by_source
from areal_bus.data.readings import READING
from areal_bus.data.remarks import Remarks
from areal_bus.data.rows import all_rows
from areal_bus.errors import UserError
from areal_bus.inputs import Inputs
from areal_bus.models.source import has_an_image_processor
from areal_bus.schedule.adaptive_order import AdaptiveOrder, ShiftedOrder
from areal_bus.schedule.changed_order import ChangedOrder, plan_change
from areal_bus.schedule.data_order import DataOrder, Order
from areal_bus.schedule.history import History
from areal_bus.schedule.mixed_order import GivenTask, MixedOrder, source_orders
from areal_bus.schedule.task_memory import TaskMemory
from areal_bus.store.data_record import DataRecord, OrderChange, read_data_record, write_data_record
from areal_bus.store.folder import RunFolder


class SameData(NamedTuple):
    today: Sequence[int | None]  # for each row as the run last read them, its number now
    notes: list[str]


def match_rows(record: DataRecord, tasks: TaskSource, config: DataConfig) -> SameData | None:
    """None if these are not the files that the run read. A mix's sources are compared in mix_record.py."""
    if isinstance(tasks, Mix) or record.sources:
        was_a_mix = record.sources or record.fingerprint in (tasks.fingerprint, "")
        return SameData([], []) if was_a_mix and isinstance(tasks, Mix) else None
    if record.fingerprint == tasks.fingerprint:
        return SameData(range(len(tasks) + len(tasks.left_out)), [])
    if record.reading >= READING:
        return None
    try:
        then = _rows_by_place(config, record.reading)
    except UserError:
        return None
    if record.fingerprint not in (fingerprint(list(then.values())), ""):  # empty if run.json was lost
        return None
    now, remarks = _rows_by_place(config, READING), Remarks()
    for place in now | then:
        if place not in then:
            remarks.add("this row used to be dropped, and now joins the run.", place[0])
        elif now.get(place) != then[place]:
            remarks.add("the text of this row now reads differently.", place[0])
    numbers = {place: number for number, place in enumerate(now)}
    return SameData([numbers.get(place) for place in then], remarks.lines())


def sources_read_as_text(record: DataRecord, inputs: Inputs) -> list[str]:
    """Those that an earlier release read without their images, so that it skipped or ignored them."""
    config, names = inputs.config, []
    for name, tasks in by_source(inputs.train_set).items():
        then = record.sources.get(name) if name else record
        if then and then.fingerprint != tasks.fingerprint and has_an_image_processor(inputs.model):
            own = config.for_source(name)
            paths, workflow = config.data.train_sets[name], own.rollout.workflow
            rows = all_rows(paths, own.data, False, Remarks(), READING, workflow)
            if not own.data.image_key and then.fingerprint == fingerprint(row.as_json for row in rows):
                names.append(name)
    return names


def given_tasks(ledger: Ledger) -> Iterator[GivenTask]:
    """They are read only when asked for, which must be on the ledger's thread."""
    rows = ledger.db.execute(
        """SELECT position, epoch, row, step, state = 'expired' FROM groups AS this WHERE state != 'expired'
        OR NOT EXISTS (SELECT 1 FROM groups WHERE position = this.position AND attempt > this.attempt)
        ORDER BY 1"""
    )
    yield from map(GivenTask._make, rows)


def continue_order(
    inputs: Inputs, history: History, given: Iterable[GivenTask] = (), memory: TaskMemory | None = None
) -> Order:
    """The run's order from here on. It is stored before any task is given out by it."""
    config, tasks, folder = inputs.config, inputs.train_set, RunFolder(inputs.config.output)
    record = read_data_record(folder)
    same = match_rows(record, tasks, config.data)
    if same is None:
        raise UserError("data.train changed while the run was starting. Start it again.")
    memory, today = memory or TaskMemory(), record_of(tasks)
    today.was_adaptive = record.was_adaptive or bool(config.data.adaptive_sources)
    if isinstance(tasks, Mix):
        require_the_same_sources(record, tasks, config.output)
        today.sources = record.sources | today.sources
        if today != record:
            write_data_record(folder, today)
        row_numbers = {name: own.row_numbers for name, own in tasks.sources.items()}
        if today.was_adaptive:
            return AdaptiveOrder(config, source_orders(config, row_numbers), memory, given, history)
        return MixedOrder(config, row_numbers, given)

    def order_of(row_numbers: Sequence[int], change: OrderChange | None) -> DataOrder:
        if change:
            return ChangedOrder(row_numbers, config.seed, config.data.shuffle, change)
        return DataOrder(len(row_numbers), config.seed, config.data.shuffle)

    change = record.change
    if (record.fingerprint, record.left_out) != (tasks.fingerprint, tasks.left_out) and history.next_position:
        usable_then = usable_rows(len(same.today), record.left_out)
        rows = [None if row is None else same.today[row] for row in (change.rows if change else usable_then)]
        former = order_of(usable_then, change)
        if record.was_adaptive:
            former, given = ShiftedOrder(former, given, history), ()  # the change takes over all they say
        change = plan_change(former, rows, tasks.row_numbers, history)
    today.first_reading, today.change = record.first_reading, change
    if today != record:
        write_data_record(folder, today)
    order = order_of(tasks.row_numbers, change)
    return AdaptiveOrder(config, {"": order}, memory, given, history) if today.was_adaptive else order


def record_of(tasks: TaskSource) -> DataRecord:
    """For a run that starts today."""
    return DataRecord(
        fingerprint=tasks.fingerprint,
        first_reading=READING,
        reading=READING,
        left_out=tasks.left_out,
        sources=source_records(tasks),
    )


def _rows_by_place(config: DataConfig, reading: int) -> dict[tuple[str, int], str]:
    """A place is counted too, because a line may hold several rows, and a file may be named twice."""
    seen: Counter[str] = Counter()
    rows = {}
    assert not isinstance(config.train, dict)
    for row in all_rows(config.train, config, False, Remarks(), reading):
        seen[row.place] += 1
        rows[row.place, seen[row.place]] = row.as_json
    return rows
