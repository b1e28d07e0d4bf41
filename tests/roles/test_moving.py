"""Answers that outlive real generators, and that run on several."""

import os
import signal
import socket
import threading
from collections import Counter

import pytest
import uvloop

from areal_bus.events import Died
from areal_bus.observe.status import Target
from tests.support.audit import attempts, audit
from tests.support.processes import until
from tests.support.runs import succeed
from tests.support.token_log import kept_and_lost, log_tokens, never_stop, sampled_tokens, share_lost

ONE_GROUP = "train.batch_size=1", "buffer.size=1", "reward.truncated=grade"


def decode_by_the_controllers_heartbeat(home, tokens_per_heartbeat, last_step=None, last_signal=None):
    """So that a busy machine cannot change how many tokens a heartbeat holds.

    A group with a file of its name runs at full speed. No other gets its last token.
    """
    from areal_bus.bus.link import Link
    from areal_bus.engines.torch_engine import TorchEngine
    from areal_bus.events import PolicyVersion

    receive, step, count = Link._receive, TorchEngine._step, Counter()

    def receive_and_allow(self, event):
        receive(self, event)
        if isinstance(event, PolicyVersion):
            count["allowed"] = count["tokens"] + tokens_per_heartbeat

    def may_go_on(generation):
        if generation.abandoned or (home / generation.completion.label[0]).exists():
            return True
        return count["tokens"] < count["allowed"] and generation.length < generation.max_length - 1

    def step_when_allowed(self, arrived):
        generations = [each for each in (*arrived, *self._decoder.generations) if each.sampling.on_start]
        until(lambda: all(map(may_go_on, generations)))
        finished = step(self, arrived)
        count.update(steps=bool(generations), tokens=len(generations))
        if count["steps"] == last_step:
            os.kill(os.getpid(), last_signal)
            threading.Event().wait()
        return finished

    Link._receive, TorchEngine._step = receive_and_allow, step_when_allowed
    log_tokens(home)
    never_stop()


def generator(run, *pace):
    return run.worker("generator", prepare=(decode_by_the_controllers_heartbeat, run.home, *pace))


def report_the_death(run, pid):
    """As a supervisor would."""
    uvloop.run(Target(run.folder, None).ask(Died(host=socket.gethostname(), pid=pid, how="was killed")))


@pytest.mark.parametrize(
    ("ending", "last_step", "saves", "least", "most"),
    [("SIGKILL", 59, True, 0, 0.1), ("SIGTERM", 7, True, 0, 0), ("SIGTERM", 7, False, 1, 1)],
    ids=["a kill loses a tenth at most", "SIGTERM loses none", "without saving all are lost"],
)
def test_a_generators_replacement_continues_its_answers(run, ending, last_step, saves, least, most):
    settings = "train.steps=1", "rollout.max_new_tokens=70", f"generator.save_tokens={saves}"
    roles = [run.controller(*ONE_GROUP, *settings), run.worker("reward"), run.worker("trainer")]
    doomed = generator(run, 8, last_step, signal.Signals[ending])
    assert doomed.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)
    report_the_death(run, doomed.pid)
    (run.home / "g0").touch()
    succeed([*roles, generator(run, 8)])
    kept, lost = kept_and_lost(run)
    assert len(kept) == 4 * 70 and {token.pid for token in lost} <= {doomed.pid}
    assert least <= share_lost(kept, lost, doomed.pid) <= most
    assert any(token.is_continued for token in kept) == saves
    assert audit(run) == {"trained": 1} and attempts(run)[0] == ["expired", "trained"]


def test_answers_on_several_generators_outlive_the_controller_a_host_and_their_owner(run):
    settings = *ONE_GROUP, "train.steps=4", "rollout.max_new_tokens=24", "generator.long_answer_tokens=1"
    settings += "bus.heartbeat_s=0.2", "generator.max_concurrent=4"
    controller, others = run.controller(*settings), [run.worker("reward"), run.worker("trainer")]
    generators = {process.pid: process for process in (generator(run, 6) for _ in range(3))}
    until(lambda: sum(worker.ready for worker in run.status().workers) == 5)

    def owner_and_host(group):
        """Once it has 20 tokens for each answer."""

        def found():
            tokens = [token for token in sampled_tokens(run) if token.group == group]
            pids = {token.is_away: token.pid for token in tokens}
            return len(tokens) >= 4 * 20 and len(pids) == 2 and (pids[False], pids[True])

        return until(found)

    def kill(pid):
        generators.pop(pid).kill()
        report_the_death(run, pid)

    owner_and_host("g0")  # it starts on one generator, since no length is known, and the idle ones relieve it
    (run.home / "g0").touch()
    owner_and_host("g1")
    controller.kill()
    (run.home / "g1").touch()
    controller = run.controller(*settings)
    kill(host := owner_and_host("g2")[1])
    (run.home / "g2").touch()
    kill(owner := owner_and_host("g3")[0])
    (run.home / "g3").touch()
    succeed([controller, *others, *generators.values()])

    kept, lost = kept_and_lost(run)
    assert len(kept) == 4 * 4 * 24 and audit(run) == {"trained": 4}
    assert list(attempts(run).values()) == [["trained"]] * 3 + [["expired", "trained"]]
    assert any(token.group == "g0" and token.is_away and token.is_continued for token in kept)
    assert any(token.group == "g1" and token.is_away and not token.is_continued for token in kept)
    assert share_lost(kept, lost, host) < 0.5 and share_lost(kept, lost, owner) < 0.5
    by_moves = [token for token in lost if (token.group, token.pid) not in (("g2", host), ("g3", owner))]
    assert len(by_moves) <= 8  # each may end a step that is under way
