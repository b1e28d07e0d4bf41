"""Who pulls weights from whom. The trainer sends each version once, however many generators there are."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from areal_bus.events import FindWeights, PolicyVersion, WeightsAt
from areal_bus.schedule.workers import Worker, Workers

UPLOADS_PER_PEER = 2


class _Pull(NamedTuple):
    source: str
    version: int
    host: str


class WeightRouter:
    """It is asked after every event, so it keeps indexes, and goes through all workers once a version."""

    def __init__(self, workers: Workers[Any]) -> None:
        self._workers = workers
        self._waiting: dict[str, dict[str, FindWeights]] = {}  # by host
        self._hosts: dict[str, str] = {}  # of those that wait
        self._pulls: dict[str, _Pull] = {}
        self._uploads: Counter[str] = Counter()
        self._index(None)

    def ask(self, name: str, request: FindWeights) -> None:
        self._end_pull(name)
        host = self._hosts[name] = self._workers.by_name[name].host
        self._waiting.setdefault(host, {})[name] = request
        self._changed[host] = None

    def hear(self, worker: Worker[Any]) -> None:
        if (pull := self._pulls.get(worker.name)) and (worker.holds or 0) >= pull.version:
            self._end_pull(worker.name)
        if worker.role != "generator" or worker.holds is None or worker.holds != self._version:
            self._drop_holder(worker.name)
        elif worker.name not in self._holders:
            self._holders[worker.name] = worker
            self._holders_on.setdefault(worker.host, {})[worker.name] = worker
            self._count_upload(worker.name, 0)
            self._changed[worker.host] = None

    def leave(self, name: str) -> None:
        self._stop_waiting(name)
        self._end_pull(name)
        self._drop_holder(name)

    def matches(self, policy: PolicyVersion) -> Iterator[tuple[str, WeightsAt]]:
        if not self._waiting:
            return
        if policy.version != self._version:
            self._index(policy.version)
        while self._changed:
            host, _ = self._changed.popitem(last=False)
            yield from self._within(host, policy)
            if host in self._waiting and not self._receiving[host]:  # one copy for each machine will do
                self._in_line[host] = None
        served = []
        for host in self._in_line:
            if self._receiving and not any(self._spare):
                break
            if self._receiving[host] or host not in self._waiting:
                served.append(host)
            elif found := self._from_afar(host):
                served.append(host)
                yield self._match(*found, policy)
            elif not self._holders:
                break
        for host in served:
            del self._in_line[host]

    def _index(self, version: int | None) -> None:
        self._version = version
        self._holders: dict[str, Worker[Any]] = {}
        self._holders_on: dict[str, dict[str, Worker[Any]]] = {}
        # Holders with an upload to spare, by how many they have going.
        self._spare: list[dict[str, Worker[Any]]] = [OrderedDict() for _ in range(UPLOADS_PER_PEER)]
        self._receiving = Counter(pull.host for pull in self._pulls.values() if pull.version == version)
        self._changed = OrderedDict.fromkeys(self._waiting)  # hosts to look at again
        self._in_line: OrderedDict[str, None] = OrderedDict()  # hosts that need a copy from another
        for worker in self._workers.of("generator"):
            self.hear(worker)

    def _within(self, host: str, policy: PolicyVersion) -> Iterator[tuple[str, WeightsAt]]:
        if holders := self._holders_on.get(host):
            for name, request in list(self._waiting.get(host, {}).items()):
                if peers := [peer for peer in holders.values() if peer.name not in request.avoid]:
                    yield self._match(name, self._least_busy(peers, request), policy)

    def _from_afar(self, host: str) -> tuple[str, Worker[Any]] | None:
        for name, request in self._waiting[host].items():
            for peer in (peer for peers in self._spare for peer in peers.values()):
                if peer.name not in request.avoid:
                    return name, peer
            has_peers = any(peer not in request.avoid for peer in self._holders)
            ranks = (rank for rank in self._workers.of("trainer") if rank.serves_at)
            if not has_peers and not self._receiving and (sources := list(ranks)):
                return name, self._least_busy(sources, request)
        return None

    def _least_busy(self, sources: Iterable[Worker[Any]], request: FindWeights) -> Worker[Any]:
        return min(sources, key=lambda source: (source.name in request.avoid, self._uploads[source.name]))

    def _match(self, name: str, source: Worker[Any], policy: PolicyVersion) -> tuple[str, WeightsAt]:
        assert source.serves_at
        host = self._hosts[name]
        key = self._waiting[host][name].key
        self._stop_waiting(name)
        self._pulls[name] = _Pull(source.name, policy.version, host)
        self._receiving[host] += 1
        self._count_upload(source.name, 1)
        return name, WeightsAt(key=key, policy=policy, holder=source.name, address=source.serves_at)

    def _stop_waiting(self, name: str) -> None:
        if (host := self._hosts.pop(name, None)) is not None:
            del self._waiting[host][name]
            if not self._waiting[host]:
                del self._waiting[host]

    def _end_pull(self, name: str) -> None:
        if pull := self._pulls.pop(name, None):
            self._count_upload(pull.source, -1)
            if pull.version == self._version:
                _add(self._receiving, pull.host, -1)
                self._changed[pull.host] = None

    def _count_upload(self, source: str, more: int) -> None:
        _add(self._uploads, source, more)
        for peers in self._spare:
            peers.pop(source, None)
        if source in self._holders and self._uploads[source] < UPLOADS_PER_PEER:
            self._spare[self._uploads[source]][source] = self._holders[source]

    def _drop_holder(self, name: str) -> None:
        if holder := self._holders.pop(name, None):
            self._holders_on[holder.host].pop(name)
            self._count_upload(name, 0)


def _add(counts: Counter[str], key: str, more: int) -> None:
    counts[key] += more
    if not counts[key]:
        del counts[key]
