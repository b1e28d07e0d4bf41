"""The trainer's processes, and their communication outside FSDP."""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from areal_bus.errors import StartOver
from areal_bus.events import Formation
from areal_bus.system.network import interface_towards

_Sent = TypeVar("_Sent")
_PEER_GONE = re.compile("Connection (closed|reset)|Broken pipe|Failed to recv|ncclRemoteError")
_NO_TIMEOUT = timedelta(days=30)  # waiting for a batch may take any time, and a dead rank closes its sockets


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    _control: dist.ProcessGroup | None = None
    writing: dist.ProcessGroup | None = None
    """For versions and checkpoints, which another thread writes. Two threads that shared a group would mix
    up its messages, and two NCCL groups at work at once can deadlock."""
    _counts: Any = None  # a connection of its own to the store that the ranks met at

    @classmethod
    def connect(cls, formation: Formation, listener: socket.socket, on_gpu: bool) -> Self:
        """Join the other ranks. `listener` is the socket whose port this rank gave the controller."""
        if formation.ranks == 1:
            return cls()
        # Otherwise gloo goes by the host name, which often stands for loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_towards(formation.leader_host))
        is_leader = formation.rank == 0
        store = dist.TCPStore(  # type: ignore[attr-defined]
            formation.leader_host,
            formation.leader_port,
            formation.ranks,
            is_master=is_leader,
            timeout=timedelta(minutes=30),
            master_listen_fd=listener.detach() if is_leader else None,
        )
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=store,
            rank=formation.rank,
            world_size=formation.ranks,
            timeout=timedelta(hours=1),
        )
        control, writing = (dist.new_group(backend="gloo", timeout=_NO_TIMEOUT) for _ in range(2))
        counts = store.clone()  # type: ignore[attr-defined]
        return cls(formation.rank, formation.ranks, control, writing, counts)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self._control:
            dist.all_reduce(totals, group=self._control)
        return totals.tolist()

    def broadcast(self, values: Sequence[int]) -> list[int]:
        """Rank 0's values, on every rank."""
        return [int(value) for value in self.sum(values if self.is_leader else [0] * len(values))]

    def exchange(self, own: _Sent) -> list[_Sent]:
        """What each rank gave, on every rank."""
        everyones = [own] * self.count
        if self._control:
            dist.all_gather_object(everyones, own, group=self._control)
        return everyones

    def add_to_counts(self, amounts: Sequence[int]) -> list[int]:
        """The team's totals. This is no collective, so it works while the others are stuck in one."""
        with suppress(RuntimeError):  # rank 0 has gone, which the next collective or the controller will say
            if self._counts:
                return [self._counts.add(f"count/{index}", amount) for index, amount in enumerate(amounts)]
        return [0] * len(amounts)

    @torch.no_grad()
    def gather(self, sharded: Tensor, dtype: torch.dtype) -> Tensor:
        """One of FSDP's weights, whole in rank 0's host memory. Other ranks get a tensor with no data."""
        assert isinstance(sharded, DTensor) and sharded.placements == (Shard(0),)
        own = sharded.to_local().to(dtype).cpu()
        whole = torch.empty(sharded.shape, dtype=dtype, device="cpu" if self.is_leader else "meta")
        if self.is_leader:
            first, *others = whole.chunk(self.count)  # as FSDP cuts it, so the last ranks may have nothing
            transfers = [dist.irecv(rows, rank, self.writing) for rank, rows in enumerate(others, 1)]
            first.copy_(own)
            for transfer in filter(None, transfers):
                transfer.wait()
        elif len(own):
            dist.send(own, 0, self.writing)
        return whole


ALONE = Ranks()


@contextmanager
def starting_over_if_a_rank_is_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _PEER_GONE.search(str(error)):  # any other error would only come again
            raise StartOver(f"lost touch with another rank: {error}") from error
        raise
