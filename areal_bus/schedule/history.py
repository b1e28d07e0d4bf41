"""What a restarted controller learns from the ledger."""

from dataclasses import dataclass

from areal_bus.records import JsonObject
from areal_bus.schedule.buffer import Slot


@dataclass(frozen=True)
class History:
    released: int
    checksums: dict[int, str]  # of each committed version; empty if its files are gone
    checkpoints: list[int]  # in order
    unverified: dict[int, str | None]  # those of them that were not read back yet, with their checksums
    incarnation: int
    elapsed_s: float
    next_position: int
    ready: list[Slot]
    running: dict[Slot, str]  # with the generator that held each
    lost: list[Slot]  # expired, and not tried again
    open_evaluations: list[tuple[int, str]]
    evaluations: list[JsonObject]  # the finished ones

    @property
    def checkpoint(self) -> int:
        return max(self.checkpoints, default=0)
