"""Outboxes, permits and gradings together, driven through random orders of events."""

import itertools
import random
from collections import Counter, deque

import pytest
from structlog.testing import capture_logs

from areal_bus.bus.offers import Offer, size_of
from areal_bus.bus.outbox import Outbox
from areal_bus.bus.permits import PERMIT_S, Permits
from areal_bus.controller.gradings import Gradings
from areal_bus.events import Grade, GroupDone, Heartbeat, Score
from areal_bus.records import Group
from areal_bus.schedule.buffer import Buffer, Rules
from areal_bus.schedule.dispatch import Dispatcher, Grading
from areal_bus.schedule.evaluation import Evaluations
from areal_bus.schedule.workers import Worker, Workers

MB = 1 << 20


class Graders:
    def __init__(self, max_bytes):
        workers = Workers(lambda: 0, lease_s=10, stall_s=99)
        workers.join(Worker("grader", "reward"))
        workers.hear("grader", Heartbeat(ready=True, capacity=4))
        self.dispatcher = Dispatcher(Buffer(Rules(9, 2, 0, "wait", 99)), workers, Evaluations({}, 1), 1)
        self.gradings = Gradings(self.dispatcher, max_bytes)

    def grade(self):
        graded = [work for _, work in self.dispatcher.grading_assignments()]
        for work in graded:
            assert self.dispatcher.settle("grader", work.request.key, Grading)
            self.gradings.finish(work, Score(key=work.request.key, reward=1.0))
        return graded


@pytest.mark.parametrize("seed", range(10))
def test_every_result_arrives_once_and_the_bytes_stay_bounded_though_offers_and_permits_are_lost(seed):
    chance, graders, numbers = random.Random(seed), Graders(8 * MB), itertools.count()
    gradings = graders.gradings
    permits = Permits(gradings.travelling_bytes, gradings.can_hold)
    outboxes = {
        (f"g{n}", cargo): Outbox(cargo, numbers) for n in range(12) for cargo in ("gradings", "groups")
    }
    wanted, arrived, wire, peak = Counter(), Counter(), deque(), 0
    for (name, cargo), outbox in outboxes.items():
        for n in range(30 if cargo == "gradings" else 3):
            key, data = f"{name}/{cargo}/{n}", "x" * chance.randrange(200_000)
            group = Group(raw_prompt_ids=data.encode())
            result = Grade(key=key, response=data) if cargo == "gradings" else GroupDone(key=key, group=group)
            wanted[key] += 1
            for _ in range(2):
                outbox.add(result, size_of(result))
    for turn in itertools.count():
        assert turn < 20_000, "deadlock"
        (name, _), outbox = chance.choice(list(outboxes.items()))
        offer, granted = outbox.new_offer() or outbox.open_offer, []
        if offer and chance.random() < 0.8 and permits.hear(name, offer):
            granted.append((name, offer))
        for name, offer in [*granted, *permits.grants()]:
            if chance.random() < 0.8:
                wire.append((name, offer.number, outboxes[name, offer.cargo].take(offer.number)))
        travelling = sum(size_of(result) for *_, results in wire for result in results)
        assert travelling <= gradings.travelling_bytes
        peak = max(peak, travelling + gradings.held_bytes)
        if wire and chance.random() < 0.3:
            name, number, results = wire.popleft()
            for result in results:
                if isinstance(result, Grade):
                    gradings.receive(name, result)
                else:
                    arrived[result.key] += 1
            permits.release(name, number)
        if chance.random() < 0.05:
            arrived.update(work.request.key for work in graders.grade())
        if arrived.total() >= wanted.total():
            break
    assert arrived == wanted and 4 * MB < peak <= 8 * MB
    assert gradings.held_bytes == permits.travelling.total() == 0


def granted(permits):
    return [worker for worker, _ in permits.grants()]


def test_a_group_passes_gradings_that_have_no_room():
    permits = Permits(MB, can_hold_gradings=lambda _: False)
    permits.hear("first", Offer(number=0, cargo="gradings", size=10))
    permits.hear("second", Offer(number=0, cargo="groups", size=10))
    assert granted(permits) == ["second"]


def test_an_oversized_result_travels_alone_and_an_unused_permit_is_taken_back():
    permits = Permits(MB, lambda _: True)
    for name in ("frozen", "dead", "last"):
        permits.hear(name, Offer(number=0, cargo="groups", size=5 * MB))
    assert granted(permits) == ["frozen"]
    permits.age(PERMIT_S - 1)
    assert granted(permits) == []
    permits.age(2)
    assert granted(permits) == ["dead"]
    permits.leave("dead")
    assert granted(permits) == ["last"]


def test_a_result_that_is_no_longer_wanted_is_not_sent():
    outbox = Outbox("gradings", itertools.count())
    for key in "ab":
        outbox.add(Grade(key=key, response=""), 1)
    offer = outbox.new_offer()
    outbox.withdraw("a")
    assert [result.key for result in outbox.take(offer.number)] == ["b"]


def test_the_answers_to_a_task_share_one_copy_of_its_row():
    graders = Graders(8 * MB)
    for n in range(4):
        graders.gradings.receive("g", Grade(key=str(n), response="42", columns_json=f'"{"t" * MB}"'))
    assert MB < graders.gradings.held_bytes < 1.1 * MB
    rows = [work.request.columns_json for work in graders.grade()]
    assert len(rows) == 4 and all(row is rows[0] for row in rows) and len(rows[0]) == MB + 2
    assert graders.gradings.held_bytes == 0


def test_one_warning_names_the_setting_when_memory_keeps_work_from_graders():
    graders = Graders(8 * MB)
    graders.gradings.receive("g", Grade(key="large", response="x" * 4 * MB))
    with capture_logs() as logs:
        assert not graders.gradings.can_hold(4 * MB) and not logs  # it waits for a grader anyway
        assert list(graders.dispatcher.grading_assignments())
        assert not graders.gradings.can_hold(4 * MB) and not graders.gradings.can_hold(4 * MB)
    assert len(logs) == 1 and "buffer.memory_mb" in logs[0]["event"]


def test_a_repeated_request_is_graded_once_whenever_it_comes():
    graders, request = Graders(8 * MB), Grade(key="g0.0/0", response="42")
    for _ in range(2):
        assert graders.gradings.receive("g", request) is None
    ((_, work),) = graders.dispatcher.grading_assignments()
    assert graders.gradings.receive("g", request) is None
    graders.dispatcher.settle("grader", request.key, Grading)
    graders.gradings.finish(work, score := Score(key=request.key, reward=0.5))
    assert graders.gradings.receive("g", request) == score
    assert not graders.grade() and graders.gradings.held_bytes == 0


def test_old_scores_are_forgotten():
    graders, requests = Graders(MB), [Grade(key=str(n), response="") for n in range(200)]
    for request in requests:
        graders.gradings.receive("g", request)
        graders.grade()
    assert graders.gradings.receive("g", requests[-1]) and not graders.gradings.receive("g", requests[0])
