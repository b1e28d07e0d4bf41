"""Leases."""

import random

from areal_bus.events import Heartbeat
from areal_bus.schedule.buffer import Buffer, Rules, Slot
from areal_bus.schedule.dispatch import Dispatcher
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.workers import Worker, Workers


def test_progress_renews_a_lease_and_heartbeats_alone_do_not():
    now = 0
    workers = Workers(lambda: now, lease_s=3, stall_s=10)
    workers.join(Worker("slow", "generator"))
    workers.grant(workers.by_name["slow"], "g0.0", "a long answer", 1)
    expired = {}
    for now in range(200):
        workers.hear("slow", Heartbeat(leases=["g0.0"], progress=min(now, 100)))
        expired |= dict.fromkeys(workers.expire(), now)
    assert expired == {"a long answer": 114}


def test_a_restored_lease_lasts_only_if_its_generator_comes_back_with_it():
    now = 0
    workers = Workers(lambda: now, lease_s=30, stall_s=99)
    for name, lease in (("back", "held"), ("back", "never sent"), ("gone", "orphan")):
        workers.expect(name, lease, lease, 1, within_s=10)
    workers.join(Worker("back", "generator"))
    workers.hear("back", Heartbeat(leases=["held"]))
    assert workers.expire() == ["never sent"]
    now = 11
    assert (workers.silent(), workers.leave("gone")) == (["gone"], ["orphan"])


def test_a_worker_that_dies_before_it_confirms_a_lease_is_still_found_holding_it():
    now = 0
    workers = Workers(lambda: now, lease_s=10, stall_s=99)
    workers.join(Worker("doomed", "generator"))
    workers.grant(workers.by_name["doomed"], "g0.0", "poison", 1)
    now = 2
    workers.hear("doomed", Heartbeat())  # it crossed the lease on the way
    now = 11
    assert (workers.silent(), workers.expire()) == ([], [])
    now = 13
    assert (workers.silent(), workers.leave("doomed")) == (["doomed"], ["poison"])


def test_a_heartbeat_that_crosses_a_result_revokes_only_what_was_taken_away():
    workers = Workers(lambda: 0, lease_s=10, stall_s=99)
    dispatcher = Dispatcher(Buffer(Rules(9, 2, 0, "wait", 99)), workers, Evaluations({}, 1), group_size=1)
    workers.join(Worker("one", "generator"))
    workers.hear("one", Heartbeat(ready=True, version=0, capacity=2))
    delivered, taken = (slot.lease for _, slot in dispatcher.assignments())
    assert dispatcher.settle("one", delivered, Slot) and workers.settle("one", taken)
    for _ in range(2):
        assert workers.hear("one", Heartbeat(leases=[delivered, taken])) == [taken]
    workers.hear("one", Heartbeat())
    assert not workers.by_name["one"].delivered


def test_the_least_loaded_worker_is_the_one_that_a_search_of_all_would_find():
    chance, workers, found = random.Random(0), Workers(lambda: 0, lease_s=10, stall_s=99), 0
    for turn in range(5000):
        name, weight, oldest = f"g{chance.randrange(12)}", chance.randint(1, 3), chance.randrange(3)
        workers.join(Worker(name, "generator"))
        if chance.random() < 0.05:
            workers.leave(name)
        elif chance.random() < 0.5 and (leases := list(workers.by_name[name].leases)):
            workers.settle(name, chance.choice(leases))
        else:
            ready, version, capacity = chance.random() < 0.8, chance.randrange(3), chance.choice([4, 9])
            workers.hear(name, Heartbeat(ready=ready, version=version, capacity=capacity))
        ready = [worker for worker in workers.of("generator") if worker.ready]
        able = [
            worker for worker in ready if worker.load + weight <= worker.capacity and worker.version >= oldest
        ]
        best = workers.least_loaded(
            "generator", weight, lambda worker, oldest=oldest: worker.version >= oldest
        )
        assert best is min(able, key=lambda worker: worker.load, default=None)
        assert workers.capacity("generator") == sum(worker.capacity for worker in ready)
        if best:
            workers.grant(best, str(turn), "work", weight)
            found += 1
    assert 1000 < found < 4900


def test_finding_room_among_a_thousand_workers_looks_at_one_for_each_version():
    workers, seen = Workers(lambda: 0, lease_s=10, stall_s=99), []
    for index in range(1000):
        workers.join(Worker(str(index), "generator"))
        workers.hear(str(index), Heartbeat(ready=True, version=index % 2, capacity=16))
    assert workers.least_loaded("generator", 1, seen.append) is None and len(seen) == 2
