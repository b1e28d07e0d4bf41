import random
from collections import Counter

import pytest

from areal_bus.events import FindWeights, PolicyVersion
from areal_bus.schedule.weight_routing import UPLOADS_PER_PEER, WeightRouter
from areal_bus.schedule.workers import Worker, Workers


@pytest.mark.parametrize("generators", [1, 8, 64])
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
