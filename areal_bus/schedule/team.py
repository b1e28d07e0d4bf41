"""The trainer's ranks: who is in the team, who waits for a place, and when a new team takes over.

Ranks that have lost one of their number cannot go on, so a team is never repaired. The next one has a
higher incarnation number, and starts from the last checkpoint.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from areal_bus.events import Formation, Muster, NoPlace, Refused
from areal_bus.system.network import is_loopback


class _Candidate(NamedTuple):
    request: Muster
    since: float


class Team:
    def __init__(self, ranks: int, incarnation: int, clock: Callable[[], float], patience_s: float) -> None:
        self.ranks = ranks
        self.incarnation = incarnation
        self.members: dict[str, Formation | None] = {}  # None for one that an earlier controller placed
        self._clock = clock
        self._patience_s = patience_s
        self._candidates: dict[str, _Candidate] = {}
        self._dissolved = False
        self._outgoing: int | None = None

    def resize(self, ranks: int, outgoing: int) -> None:
        """Teams after the `outgoing` incarnation have this many ranks. That one is left to end in order."""
        self.ranks, self._outgoing = ranks, outgoing

    @property
    def is_outgoing(self) -> bool:
        return self.incarnation == self._outgoing

    @property
    def joined(self) -> int:
        return min(len(self.members) + len(self._candidates), self.ranks)

    def readmit(self, name: str, incarnation: int) -> Refused | None:
        if incarnation == self.incarnation and not self._dissolved:
            self.members.setdefault(name, None)
            return None
        if self.joined == self.ranks and incarnation != self._outgoing:
            return Refused(reason="another trainer has taken this one's place")
        return Refused(reason="this trainer's team has lost a rank", start_over=True)

    def register(self, name: str, request: Muster) -> Formation | None:
        """The rank's place, if it was given one already and did not hear."""
        if name not in self.members:
            self._candidates.setdefault(name, _Candidate(request, self._clock()))
        return self.members.get(name)

    def leave(self, name: str) -> list[str]:
        """The ranks that cannot go on without it."""
        self._candidates.pop(name, None)
        return [rank for rank in self.dissolve() if rank != name] if name in self.members else []

    def must_make_way(self, heard_at: Callable[[str], float]) -> bool:
        """Whether to end this team: it lacks a rank and another is waiting, or a whole new team is."""
        if not self.members or not self._candidates:
            return False
        silent = self._clock() - min(map(heard_at, self.members)) > self._patience_s
        is_replaceable = len(self.members) < self.ranks or len(self._candidates) >= self.ranks
        return silent or (is_replaceable and not self.is_outgoing)

    def dissolve(self) -> list[str]:
        former, self.members, self._dissolved = list(self.members), {}, True
        return former

    def form(self, checkpoint: int) -> dict[str, Formation]:
        """Each rank's place in the next team, or nothing if there is to be none yet."""
        if self.members or len(self._candidates) < self.ranks:
            return {}
        # Rank 0 must be reachable from other machines, and one machine's ranks belong side by side.
        chosen = sorted(
            list(self._candidates.items())[: self.ranks],
            key=lambda item: (is_loopback(item[1].request.host), item[1].request.host),
        )
        self.incarnation, self._dissolved = self.incarnation + 1, False
        leader = chosen[0][1].request
        places = {
            name: Formation(
                key=self._candidates.pop(name).request.key,
                incarnation=self.incarnation,
                rank=rank,
                ranks=self.ranks,
                leader_host=leader.host,
                leader_port=leader.port,
                checkpoint=checkpoint,
            )
            for rank, (name, _) in enumerate(chosen)
        }
        self.members = dict(places)
        return places

    def turn_away(self, heard_at: Callable[[str], float]) -> Iterator[tuple[str, NoPlace]]:
        """Refuse the ranks that wait beside a full team, once every member has shown that it is alive."""
        for name, (request, since) in list(self._candidates.items()):
            if (
                len(self.members) == self.ranks
                and not self.is_outgoing
                and min(map(heard_at, self.members)) > since + self._patience_s
            ):
                del self._candidates[name]
                reason = f"all {self.ranks} of train.ranks have joined already"
                yield name, NoPlace(key=request.key, reason=reason)
