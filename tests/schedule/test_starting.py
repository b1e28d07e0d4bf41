"""A new version's groups are shared evenly, in whatever order generators load it."""

import math
import random

import pytest

from areal_bus.events import Heartbeat
from areal_bus.schedule.buffer import Buffer, Rules
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.lengths import Lengths
from areal_bus.schedule.workers import Worker, Workers

GENERATORS, BORROWERS, BATCH, GROUP = 20, 5, 25, 16


class Cluster:
    """One batch is still running under version 0, and version 1 admits another."""

    def __init__(self):
        self.workers, lengths = Workers(lambda: 0, math.inf, math.inf), Lengths(1, lambda _: None)
        lengths.note(1000)
        buffer = Buffer(Rules(99, BATCH, 1, "wait", 2 * BATCH), released=1)
        self.dispatcher = Dispatcher(buffer, self.workers, Evaluations({}, 1), GROUP, lengths=lengths)
        self.names = [str(number) for number in range(GENERATORS + BORROWERS)]
        for number, name in enumerate(self.names):
            self.workers.join(Worker(name, "generator", borrows=number >= GENERATORS))
            self.workers.hear(name, Heartbeat(ready=True, version=0, capacity=256))
        assert len(list(self.dispatcher.assignments())) == BATCH

    def load(self, name):
        self.workers.hear(name, Heartbeat(ready=True, version=1, capacity=256))
        return len(list(self.dispatcher.assignments()))

    @property
    def loads(self):
        return [self.workers.by_name[name].load for name in self.names[:GENERATORS]]


@pytest.mark.parametrize("seed", range(5))
def test_the_first_generators_to_load_a_version_leave_the_others_their_share(seed):
    cluster = Cluster()
    started = [
        cluster.load(name) for name in random.Random(seed).sample(cluster.names[:GENERATORS], GENERATORS)
    ]
    assert sum(started) == BATCH and sum(started[: GENERATORS // 2]) > BATCH // 3
    assert max(cluster.loads) <= 1.1 * 2 * BATCH * GROUP / GENERATORS


def test_a_generator_that_is_slow_to_load_holds_no_group_back():
    cluster = Cluster()
    assert sum(map(cluster.load, cluster.names[1:GENERATORS])) == BATCH


@pytest.mark.parametrize(("loaded", "lends"), [(1, False), (GENERATORS // 2 + 2, True)])
def test_answers_that_come_back_from_borrowers_do_not_swamp_the_first_to_load(loaded, lends):
    cluster = Cluster()
    cluster.dispatcher.hosting.lend(True)
    for name in cluster.names[GENERATORS:] + cluster.names[:loaded]:
        cluster.load(name)
    assert any(cluster.workers.by_name[name].load for name in cluster.names[GENERATORS:]) == lends
    cluster.dispatcher.hosting.lend(False)
    assert max(cluster.loads) <= 1.5 * 2 * BATCH * GROUP / GENERATORS
