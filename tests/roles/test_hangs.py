"""A trainer that hangs is restarted, and a stop always ends the run."""

import ctypes
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support.audit import audit
from tests.support.forking import fork_roles
from tests.support.processes import alive, until
from tests.support.runs import succeed

STALL = "bus.stall_s=4"
QUICK_STOP = "recovery.stop_timeout_s=1"


def hang_for_ever(mark):
    mark.touch()
    time.sleep(999)


def hang_in_step_2(mark, once=False):
    """On the last rank, so that the others wait for it in a collective."""
    from areal_bus.learning.learner import Learner

    take_step = Learner.step

    def step_or_hang(self, batch, step, *arguments):
        if step == 2 and self.ranks.rank == self.ranks.count - 1 and not (once and mark.exists()):
            hang_for_ever(mark)
        return take_step(self, batch, step, *arguments)

    Learner.step = step_or_hang
    fork_roles()


def hang_in_the_write_of_version_1(mark):
    from areal_bus.learning import learner

    publish = learner.publish
    learner.publish = lambda model, target, version: (
        hang_for_ever(mark) if version == 1 else publish(model, target, version)
    )


def write_version_1_slowly(seconds):
    from areal_bus.learning import learner

    publish = learner.publish

    def publish_slowly(model, target, version):
        for _ in range(10 * seconds if version == 1 and model.writes else 0):
            Path("scratch").write_bytes(b"x")
            time.sleep(0.1)
        return publish(model, target, version)

    learner.publish = publish_slowly


def start(run, *settings):
    return [run.controller(*settings), *map(run.worker, ("generator", "reward"))]


def test_a_team_with_one_hung_rank_is_restarted_and_logs_where_it_hung(run, tmp_path):
    settings = STALL, "train.ranks=2", "recovery.backoff_s=0"
    roles = start(run, *settings)
    hang = hang_in_step_2, tmp_path / "hung", True
    trainer = run.worker("trainer", "--workers", "2", "--restart", prepare=hang)
    succeed([*roles, trainer])
    assert "no progress for bus.stall_s" in trainer.err and "in hang_for_ever" in trainer.err
    audit(run)


def test_a_hung_write_is_noticed_while_the_trainer_waits_for_a_batch(run, tmp_path):
    start(run, STALL, "staleness.max=0")
    trainer = run.worker("trainer", prepare=(hang_in_the_write_of_version_1, tmp_path / "hung"))
    assert trainer.wait() == 1 and "in hang_for_ever" in trainer.err


def test_hangs_on_one_batch_end_the_run_as_crashes_do(run, tmp_path):
    controller, *_ = start(run, STALL, "recovery.max_attempts=1")
    run.worker("trainer", prepare=(hang_in_step_2, tmp_path / "hung"))
    assert controller.wait() == 1 and "train.skip_steps=[2]" in controller.err
    assert "made no progress" in run.status().error


def test_neither_a_wait_for_a_batch_nor_a_slow_write_is_a_hang_even_in_a_stop(run, tmp_path):
    roles = [run.controller(STALL, "train={ranks: 2, steps: 99}"), run.worker("reward")]
    roles += [run.worker("trainer", prepare=(write_version_1_slowly, 5)) for _ in range(2)]
    until(lambda: sum(worker.role == "trainer" and worker.ready for worker in run.status().workers) == 2)
    time.sleep(5)  # longer than bus.stall_s
    roles.append(run.worker("generator"))
    until((tmp_path / "scratch").exists)
    roles[0].signal(signal.SIGTERM)
    succeed(roles)
    assert max(run.folder.numbered("checkpoints")) == run.status().version


@pytest.mark.parametrize("how", ["stop", "SIGTERM"])
def test_a_stop_gives_up_on_a_hung_trainer_and_says_so(run, command, tmp_path, how):
    train = command("train", run.config, QUICK_STOP, prepare=(hang_in_step_2, tmp_path / "hung"))
    until((tmp_path / "hung").exists)
    family = train.descendants()
    command("stop", run.folder.path).succeed() if how == "stop" else train.signal(signal.SIGTERM)
    assert train.wait() == (0 if how == "stop" else 128 + signal.SIGTERM) and not alive(family)
    assert run.status().state == "stopped" and not run.folder.numbered("checkpoints")
    assert "without a checkpoint, because the trainer made no progress for 1 s" in train.err


def hang_in_step_2_and_say_so_soon(mark):
    from areal_bus.learning import watchdog

    watchdog._NAMED_AFTER_S = 0.3
    hang_in_step_2(mark)


def test_a_hung_trainer_is_named_by_status_and_obeys_sigterm(run, tmp_path):
    start(run, QUICK_STOP)
    trainer = run.worker("trainer", prepare=(hang_in_step_2_and_say_so_soon, tmp_path / "hung"))
    until((tmp_path / "hung").exists)
    status = until(lambda: "step 2; it has made no progress" in (now := run.status()).waiting_for and now)
    assert status.verdict is None and any("bus.stall_s" in warning for warning in status.warnings)
    trainer.signal(signal.SIGTERM)
    assert trainer.wait() == 1 and "recovery.stop_timeout_s" in trainer.err


def block_the_controller(mark, holding_the_gil):
    from areal_bus.controller.coordinator import Coordinator
    from areal_bus.launch import ending

    def block(_):
        mark.write_text(str(os.getpid()))
        while True:
            ctypes.PyDLL(None).system(b"sleep 999") if holding_the_gil else time.sleep(999)

    Coordinator.tick, ending._EXIT_S = block, 0
    fork_roles()


@pytest.mark.parametrize(("to_the_supervisor", "holding_the_gil"), [(False, False), (True, True)])
def test_sigterm_ends_a_blocked_controller_for_good(
    run, command, tmp_path, to_the_supervisor, holding_the_gil
):
    mark, arguments = tmp_path / "blocked", ("--role", "controller", "--restart", "--config", run.config)
    supervisor = command("run", *arguments, QUICK_STOP, prepare=(block_the_controller, mark, holding_the_gil))
    controller = int(until(lambda: mark.exists() and mark.read_text()))
    family = supervisor.descendants()
    os.kill(supervisor.pid if to_the_supervisor else controller, signal.SIGTERM)
    assert supervisor.wait() and not alive(family) and "Starting it again" not in supervisor.err
    assert ("did not stop when told to" if holding_the_gil else "in block") in supervisor.err


@pytest.mark.parametrize("to_the_supervisor", [False, True])
def test_sigterm_wakes_a_suspended_controller_so_that_it_stops_in_order(run, to_the_supervisor):
    supervisor = run.controller("--restart", prepare=(fork_roles,))
    os.kill(controller := run.folder.info().pid, signal.SIGSTOP)
    until(lambda: psutil.Process(controller).status() == psutil.STATUS_STOPPED)
    os.kill(supervisor.pid if to_the_supervisor else controller, signal.SIGTERM)
    assert supervisor.wait() == 0 and run.status().state == "stopped"
