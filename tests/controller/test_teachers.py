"""Groups on their way to a teacher and back, with the real coordinator and no processes."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from areal_bus import events
from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.records import FLOAT32, Answer, Group, pack_ids
from areal_bus.rollout.teaching import with_teacher_logprobs
from areal_bus.system.meter import Meter
from tests.controller.simulation import Faults, Simulation

GROUP = Group(raw_prompt_ids=pack_ids([3]), answers=[Answer.of([4] * 1000, [0.0] * 1000, [0] * 1000, 1.0)])
REQUEST = events.ScoreTokens(key="g0.0/teacher", group=GROUP)


@pytest.fixture
def run(tmp_path):
    settings = "teacher.model=org/large", "algorithm.preset=distill", "recovery.max_attempts=2"
    with closing(Simulation(tmp_path / "run", 0, Faults(), settings)) as run:
        join(run, "generator", 1)
        yield run


def join(run, role, pid):
    name = f"{role}-{pid}"
    assert not run.coordinator.join(name, events.Join(role=role, host="node", pid=pid, device="cpu"))
    run.coordinator.handle(name, events.Heartbeat(ready=True, capacity=4))
    return name


def sent(run):
    """Since it was last asked."""
    messages, run.in_flight = run.in_flight, []
    return [(to, event) for *_, to, event in messages if getattr(event, "key", None) == REQUEST.key]


def test_a_group_waits_within_the_memory_bound_and_is_scored_once_however_often_it_is_sent(run):
    coordinator, scores = run.coordinator, events.TokenScores(key=REQUEST.key, raw_logprobs=[bytes(4000)])
    join(run, "reward", 2)
    for _ in range(2):
        coordinator.handle("generator-1", REQUEST)
    assert not sent(run) and 12_000 < coordinator.gradings.held_bytes < 24_000
    teacher = join(run, "teacher", 3)
    coordinator.handle("generator-1", REQUEST)
    assert sent(run) == [(teacher, REQUEST)]
    coordinator.handle(teacher, scores)
    coordinator.handle("generator-1", REQUEST)
    assert sent(run) == [("generator-1", scores)] * 2 and coordinator.gradings.held_bytes == 0


def test_a_group_that_keeps_killing_teachers_is_given_up(run):
    run.coordinator.handle("generator-1", REQUEST)
    for pid in (2, 3):
        teacher = join(run, "teacher", pid)
        assert sent(run) == [(teacher, REQUEST)]
        run.coordinator.remove_dead_worker(events.Died(host="node", pid=pid, how="died"))
    ((receiver, reply),) = sent(run)
    assert receiver == "generator-1" and "2 teachers died" in reply.error
    assert run.coordinator.given_up == 1 and run.coordinator.gradings.held_bytes == 0


async def test_a_lease_that_is_given_out_again_never_gets_the_scores_of_its_former_answers(run):
    teacher, given = join(run, "teacher", 2), []

    async def request(asked):
        run.coordinator.handle("generator-1", asked)
        given.append(np.full(1000, -len(given), FLOAT32).tobytes())
        run.coordinator.handle(teacher, events.TokenScores(key=asked.key, raw_logprobs=given[-1:]))
        return [event for *_, to, event in run.in_flight if to == "generator-1"][-1]

    link = SimpleNamespace(config=run.coordinator.config, meter=Meter(), request=request)
    work, done = SimpleNamespace(lease="g0.0", evaluation=False), events.GroupDone(key="g0.0", group=GROUP)
    for expected in (0, -1):
        (answer,) = (await with_teacher_logprobs(link, work, done)).group.answers
        assert set(answer.arrays[TEACHER_LOGPROBS]) == {expected}
