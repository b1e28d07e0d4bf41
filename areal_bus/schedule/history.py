"""What a restarted controller learns from the ledger."""

from dataclasses import dataclass

from areal_bus.schedule.buffer import Slot


@dataclass(frozen=True)
class History:
    released: int
    checksums: dict[int, str]
    checkpoint: int
    incarnation: int
    elapsed_s: float
    next_position: int
    ready: list[Slot]
    running: dict[Slot, str]  # with the generator that held each
    lost: list[Slot]  # expired, and not tried again
    open_evaluations: list[tuple[int, str]]
    finished_evaluations: set[tuple[int, str]]
