import random
from collections import Counter

import pytest

from areal_bus.events import FindWeights, PolicyVersion
from areal_bus.schedule.weight_routing import UPLOADS_PER_PEER, WeightRouter
from areal_bus.schedule.workers import Worker, Workers


@pytest.mark.parametrize("generators", [1, 8, 64, 1000])
def test_the_trainer_uploads_once_and_each_machine_downloads_once(generators):
    workers, chance = Workers(lambda: 0, 1, 1), random.Random(0)
    router, policy = WeightRouter(workers), PolicyVersion(version=1, checksum="")
    workers.join(Worker("trainer", "trainer", host="trainer", serves_at="there"))
    for index in range(generators):
        workers.join(Worker(f"g{index}", "generator", host=f"n{index // 4}", serves_at="there"))
        router.ask(f"g{index}", FindWeights(key="", avoid=[]))
    pulling, sources, downloads = {}, Counter(), Counter()
    while pulling := pulling | {
        name: workers.by_name[found.holder] for name, found in router.matches(policy)
    }:
        remote = [
            source.name for name, source in pulling.items() if source.host != workers.by_name[name].host
        ]
        assert max(Counter(remote).values(), default=0) <= UPLOADS_PER_PEER
        done = workers.by_name[chance.choice(list(pulling))]
        source, done.holds = pulling.pop(done.name), 1
        sources[source.name] += 1
        downloads[done.host] += source.host != done.host
        router.hear(done)
    assert sources.total() == generators and sources["trainer"] == 1 and set(downloads.values()) == {1}


@pytest.mark.parametrize("seed", range(20))
def test_nobody_waits_while_a_source_is_free_as_pulls_fail_workers_die_and_versions_pass(seed):
    workers, chance = Workers(lambda: 0, 1, 1), random.Random(seed)
    router, version, waiting, pulls = WeightRouter(workers), 1, {}, {}
    workers.join(Worker("trainer", "trainer", host="trainer", serves_at="there"))
    for _ in range(500):
        version += chance.random() < 0.02
        index = chance.randrange(18)
        workers.join(Worker(name := f"g{index}", "generator", host=f"n{index // 3}", serves_at="there"))
        worker, pull = workers.by_name[name], pulls.pop(name, None)
        if chance.random() < 0.05:
            workers.leave(name)
            router.leave(name)
            waiting.pop(name, None)
        elif pull and chance.random() < 0.8:
            worker.holds = pull.policy.version
            router.hear(worker)
        elif worker.holds != version:
            waiting[name] = [pull.holder] if pull else []
            router.ask(name, FindWeights(key="", avoid=waiting[name]))
        for name, found in router.matches(PolicyVersion(version=version, checksum="")):
            avoid, pulls[name] = waiting.pop(name), found
            assert found.holder == "trainer" or (
                workers.by_name[found.holder].holds == version and found.holder not in avoid
            )
        uploads = Counter(pull.holder for pull in pulls.values())
        receiving = {workers.by_name[name].host for name in pulls if pulls[name].policy.version == version}
        for name, avoid in waiting.items():
            host = workers.by_name[name].host
            peers = [
                peer for peer in workers.of("generator") if peer.holds == version and peer.name not in avoid
            ]
            assert all(peer.host != host for peer in peers)
            assert host in receiving or all(uploads[peer.name] >= UPLOADS_PER_PEER for peer in peers)
            assert peers or receiving
