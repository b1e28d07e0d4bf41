"""Who pulls weights from whom. The trainer sends each version once, however many generators there are."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from areal_bus.events import FindWeights, PolicyVersion, WeightsAt
from areal_bus.schedule.workers import Worker, Workers

UPLOADS_PER_PEER = 2


class _Pull(NamedTuple):
    source: str
    version: int
    host: str


class WeightRouter:
    def __init__(self, workers: Workers[Any]) -> None:
        self._workers = workers
        self._waiting: dict[str, FindWeights] = {}
        self._pulls: dict[str, _Pull] = {}

    def ask(self, name: str, request: FindWeights) -> None:
        self._pulls.pop(name, None)
        self._waiting[name] = request

    def hear(self, worker: Worker[Any]) -> None:
        if (pull := self._pulls.get(worker.name)) and (worker.holds or 0) >= pull.version:
            del self._pulls[worker.name]

    def leave(self, name: str) -> None:
        self._waiting.pop(name, None)
        self._pulls.pop(name, None)

    def matches(self, policy: PolicyVersion) -> Iterator[tuple[str, WeightsAt]]:
        if not self._waiting:
            return
        holders = [peer for peer in self._workers.of("generator") if peer.holds == policy.version]
        uploads = Counter(pull.source for pull in self._pulls.values())
        receiving = {pull.host for pull in self._pulls.values() if pull.version == policy.version}
        for name, request in list(self._waiting.items()):
            host = self._workers.by_name[name].host
            peers = [peer for peer in holders if peer.name not in request.avoid]
            sources = [peer for peer in peers if peer.host == host]
            if not sources and host not in receiving:  # one copy for each machine will do
                sources = [peer for peer in peers if uploads[peer.name] < UPLOADS_PER_PEER]
                if not peers and not receiving:
                    sources = [rank for rank in self._workers.of("trainer") if rank.serves_at]
            if sources:
                source = min(sources, key=lambda peer: (peer.name in request.avoid, uploads[peer.name]))
                assert source.serves_at
                del self._waiting[name]
                self._pulls[name] = _Pull(source.name, policy.version, host)
                uploads[source.name] += 1
                receiving.add(host)
                yield (
                    name,
                    WeightsAt(key=request.key, policy=policy, holder=source.name, address=source.serves_at),
                )
