"""Starting roles again when they die or freeze, and giving up on them."""

import asyncio
import itertools
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from areal_bus.launch import logs
from areal_bus.system.processes import REPLACES_A_DEAD_PROCESS
from tests.support.audit import audit
from tests.support.forking import fork_roles
from tests.support.processes import alive, until
from tests.support.runs import questions, succeed, write_rows


def pid_of(run, role):
    return next(worker.pid for worker in run.status().workers if worker.role == role)


def test_train_starts_each_killed_or_frozen_role_again(run, command):
    train = command(
        "train",
        run.config,
        "train.steps=9999",
        "train.checkpoint_every=9999",
        "bus.lease_s=3",
        "recovery.backoff_s=0.1",
        prepare=(fork_roles,),
    )
    run.wait_for_step(2)
    for role, number in (
        ("controller", signal.SIGKILL),
        ("reward", signal.SIGSTOP),
        ("controller", signal.SIGSTOP),
    ):
        others = {name: pid_of(run, name) for name in ("generator", "trainer")}
        os.kill(pid_of(run, role), number)
        run.wait_for_step(len(run.metrics()) + 6)
        assert others == {name: pid_of(run, name) for name in others}
    for pid in others.values():
        os.kill(pid, signal.SIGKILL)
    run.wait_for_step(len(run.metrics()) + 6)
    train.signal(signal.SIGTERM)
    assert train.wait() == 128 + signal.SIGTERM
    assert train.err.count("Starting it again") == 5 and "reward-0 was frozen" in train.err
    assert list(run.folder.numbered("checkpoints")) == [len(run.metrics())]


def test_past_the_limit_the_run_stops_with_the_roles_last_error(run, tmp_path):
    (tmp_path / "mine.py").write_text("import os\nos._exit(1)\n")
    controller = run.controller(
        f"reward.function={tmp_path}/mine.py:f", "recovery={max_restarts: 2, backoff_s: 0.1}"
    )
    reward = run.worker("reward", "--restart", prepare=(fork_roles,))
    assert reward.wait() == controller.wait() == 1
    assert re.findall(r"again in (\S+) s", reward.err) == ["0.1", "0.2"]
    assert "reward-0: a grader died while it loaded" in run.status().error


def test_a_worker_is_told_that_it_replaces_a_dead_one(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import os\nwith open('{tmp_path}/told', 'a') as file:\n"
        f"    print('{REPLACES_A_DEAD_PROCESS}' in os.environ, file=file)\nos._exit(1)\n"
    )
    run.controller(f"reward.function={tmp_path}/mine.py:f", "recovery={max_restarts: 1, backoff_s: 0}")
    assert run.worker("reward", "--restart", prepare=(fork_roles,)).wait() == 1
    assert (tmp_path / "told").read_text().split() == ["False", "True"]


def test_answers_that_kill_reward_workers_do_not_use_up_the_restarts(run):
    write_rows(run.data, [*questions(1, grading="kill_the_worker"), *questions(20)])
    settings = (
        "data.shuffle=false",
        "recovery={max_restarts: 3, backoff_s: 0}",  # one answer costs up to 3, and all 5 or more
        "rollout.group_size=3",
        "train.steps=1",
    )
    succeed(
        [
            run.controller(*settings),
            run.worker("reward", "--restart", prepare=(fork_roles,)),
            *map(run.worker, ("generator", "trainer")),
        ]
    )
    assert audit(run) == {"trained": 2, "grading_failed": 1}


def give_up_early_on_the_first_queries():
    from areal_bus.launch import supervisor

    ask_status, tries = supervisor.ask_status, itertools.count(1)

    async def ask_briefly(*arguments):
        if (number := next(tries)) > 3:
            return await ask_status(*arguments)
        print(f"try {number}", file=sys.stderr, flush=True)
        return await asyncio.wait_for(ask_status(*arguments), 0.1)

    supervisor.ask_status = ask_briefly
    fork_roles()


def test_a_supervisor_that_gives_up_while_the_controller_is_away_still_stops_the_run(run):
    controller = run.controller("recovery.max_restarts=0")
    reward = run.worker("reward", "--restart", prepare=(give_up_early_on_the_first_queries,))
    until(lambda: len(run.status().workers) == 2)
    pid = pid_of(run, "reward")
    controller.kill()
    os.kill(pid, signal.SIGKILL)
    reward.wait_for_log("try 3")  # more than one for each of its two messages
    assert run.controller("recovery.max_restarts=0").wait() == 1 and reward.wait() == 128 + signal.SIGKILL


def test_a_controller_that_dies_while_stopping_does_not_come_back_running(run, command):
    controller, trainer = run.controller("--restart", prepare=(fork_roles,)), run.worker("trainer")
    until(lambda: any(worker.role == "trainer" and worker.ready for worker in run.status().workers))
    trainer.signal(signal.SIGSTOP)
    stop = command("stop", run.folder.path)
    until(lambda: '"stopping"' in run.folder.status.read_text())
    os.kill(pid_of(run, "controller"), signal.SIGKILL)
    assert stop.wait() == 1 and controller.wait() == 128 + signal.SIGKILL


def misbehave_at_the_end(ending):
    from areal_bus_roles import reward

    from areal_bus.launch import ending as launch_ending

    main = reward.main

    async def main_and_misbehave(link):
        await main(link)
        os._exit(9) if ending == "dies" else time.sleep(999)

    reward.main, launch_ending._EXIT_S = main_and_misbehave, 0
    fork_roles()


@pytest.mark.parametrize("ending", ["dies", "hangs"])
def test_a_worker_is_neither_restarted_nor_left_running_after_the_run_has_finished(run, ending):
    controller = run.controller("train.steps=1", "recovery.stop_timeout_s=1")
    reward = run.worker("reward", "--restart", prepare=(misbehave_at_the_end, ending))
    succeed([controller, reward, *map(run.worker, ("generator", "trainer"))])
    assert "Starting it again" not in reward.err
    assert ("did not end with the run" in reward.err) == (ending == "hangs")


def start_daemons_in_the_controller(pids):
    """One is no longer a descendant, and the other has none of our environment."""
    from areal_bus_roles import controller

    main = controller.main

    def start_daemons_first(*arguments):
        options = {"start_new_session": True, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        orphan = subprocess.run("sleep 999 >/dev/null & echo $!", shell=True, **options).stdout
        child = subprocess.Popen(["/bin/sleep", "999"], env={}, **options)
        time.sleep(1)  # for the second to be seen
        pids.write_text(f"{int(orphan)} {child.pid}")
        return main(*arguments)

    controller.main = start_daemons_first
    fork_roles()


@pytest.mark.parametrize(
    ("flags", "number"),
    [((), signal.SIGKILL), (("--restart",), signal.SIGKILL), (("--restart",), signal.SIGTERM)],
    ids=["role killed", "supervisor killed", "orderly stop"],
)
def test_what_a_role_starts_does_not_outlive_it_and_nothing_else_is_touched(run, tmp_path, flags, number):
    controller = run.controller(*flags, prepare=(start_daemons_in_the_controller, tmp_path / "pids"))
    daemons = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    bystander = psutil.Popen(["sleep", "999"])
    try:
        controller.signal(number)
        until(lambda: not alive(daemons), 30)
        assert alive([bystander])
    finally:
        for process in alive([*daemons, bystander]):
            process.kill()


def test_a_log_keeps_its_latest_lines_in_two_capped_files(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 10)
    for number in range(100, 200):
        logs.append(tmp_path / "role.log", f"{number}\n".encode())
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"role.log.1": "196\n197\n", "role.log": "198\n199\n"}


def test_a_controller_is_not_started_again_once_its_folder_has_gone(run, command):
    train = command("train", run.config, "train.steps=9999", prepare=(fork_roles,))
    run.wait_for_step(1)
    os.kill(controller := run.folder.info().pid, signal.SIGSTOP)  # so that it cannot notice by itself
    run.folder.path.rename(run.home / "moved")
    os.kill(controller, signal.SIGKILL)
    assert train.wait() == 1 and "has been moved or deleted" in train.err and "Traceback" not in train.err
    assert not run.folder.path.exists()


def test_train_says_why_it_starts_a_role_again(run, command, tmp_path):
    (file := tmp_path / "loss.py").write_text("raise SystemExit(0)\n")
    train = command("train", run.config, f"algorithm.loss={file}:loss", prepare=(fork_roles,))
    train.wait_for_log("Starting it again")
    assert f"trainer-0: {file}:1 called sys.exit(0)." in train.err


def test_a_worker_that_exits_with_status_0_in_mid_run_has_died_like_any_other(run, command, tmp_path):
    (file := tmp_path / "flow.py").write_text("import os\nasync def flow(episode): os._exit(0)\n")
    settings = f"rollout.workflow={file}:flow", "recovery={max_restarts: 1, backoff_s: 0}"
    train = command("train", run.config, *settings, prepare=(fork_roles,))
    assert train.wait() == 1 and train.err.count("Starting it again") == 1
    assert "error: generator-0 exited with status 0 while the run went on" in train.err
