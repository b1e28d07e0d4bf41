"""Roles that die, freeze or run out of disk."""

import asyncio
import json
import os
import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.audit import attempts, audit
from tests.support.chaos import FAULTS, Chaos
from tests.support.models import make_model
from tests.support.processes import until
from tests.support.runs import WORKERS, questions, succeed, write_rows


def die_on_poison():
    from areal_bus.rollout.chat import Chat

    encode = Chat._encode
    Chat._encode = lambda self, messages: os._exit(9) if "poison" in str(messages) else encode(self, messages)


def hang_the_engine():
    from areal_bus.engines.torch_engine import TorchEngine

    TorchEngine._step = lambda *_: time.sleep(999)


def hang_the_event_loop():
    from areal_bus_roles.reward import RewardWorker

    RewardWorker.grade = lambda *_: time.sleep(999)


def crash_at_step_2():
    from areal_bus_roles import trainer

    read = trainer.read_batch
    trainer.read_batch = lambda path: 1 / 0 if path.stem == "2" else read(path)


def fail_the_save_of(step):
    from torch.distributed.checkpoint import FileSystemWriter

    finish = FileSystemWriter.finish
    FileSystemWriter.finish = lambda self, *a, **k: (
        1 / 0 if str(self.path).endswith(f"-{step}") else finish(self, *a, **k)
    )


def pid_of(run, role):
    return next(worker.pid for worker in run.status().workers if worker.role == role)


def wait_at_the_gate():
    from areal_bus.rollout.workflows import Episode

    generate = Episode.generate

    async def generate_when_open(self):
        while not Path(json.loads(self._task.columns_json).get("held_until", "/")).exists():
            await asyncio.sleep(0.01)
        return await generate(self)

    Episode.generate = generate_when_open


def gated(run, gate, first):
    """Under `start`, rows from `first` on stay running until the gate opens."""
    write_rows(run.data, [*questions(first), *questions(400, held_until=str(gate))])
    return ("data.shuffle=false",)


def start(run, *settings):
    roles = {"controller": run.controller(*settings)}
    return roles | {role: run.worker(role, prepare=(wait_at_the_gate,)) for role in WORKERS}


@pytest.mark.root("ip")
@pytest.mark.parametrize(("seed", "transport"), [(0, "disk"), (1, "network")])
def test_every_kind_of_fault_leaves_each_group_trained_once_and_the_weights_as_if_undisturbed(
    run, network, seed, transport
):
    Chaos(run, network, seed, FAULTS[seed::2], transport=transport).play()


@pytest.mark.parametrize("role", WORKERS)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_dead_or_frozen_worker_is_not_waited_for(run, tmp_path, role, number):
    roles = start(
        run, *gated(run, tmp_path / "gate", 6), "bus.lease_s=2", "train.steps=8", "train.checkpoint_every=2"
    )
    run.wait_for_step(2)
    roles.pop(role).signal(number)
    (tmp_path / "gate").touch()
    succeed([*roles.values(), run.worker(role)])
    assert set(audit(run)) == {"trained"}


def test_train_starts_each_killed_or_frozen_role_again(run, command):
    train = command("train", run.config, "train.steps=9999", "bus.lease_s=3", "recovery.backoff_s=0.1")
    run.wait_for_step(2)
    for role, number in (
        ("controller", signal.SIGKILL),
        ("reward", signal.SIGSTOP),
        ("controller", signal.SIGSTOP),
    ):
        others = {each: pid_of(run, each) for each in ("generator", "trainer")}
        os.kill(pid_of(run, role), number)
        run.wait_for_step(len(run.metrics()) + 6)
        assert others == {each: pid_of(run, each) for each in others}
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
    reward = run.worker("reward", "--restart")
    assert reward.wait() == controller.wait() == 1
    assert re.findall(r"again in (\S+) s", reward.err) == ["0.1", "0.2"]
    assert "reward-0: a grader died while it loaded" in run.status().error


def test_a_restarted_controller_gets_the_groups_that_were_running(run, tmp_path):
    settings = *gated(run, tmp_path / "gate", 4), "train.steps=6", "bus.heartbeat_s=0.3"
    roles = start(run, *settings)
    until(lambda: (status := run.status()).version == 2 and status.running_groups == 6)
    roles.pop("controller").kill()
    (tmp_path / "gate").touch()
    controller = run.controller(*settings)
    succeed([controller, *roles.values()])
    assert "resuming after step 2" in controller.err and "replayed" not in roles["trainer"].err
    assert list(attempts(run).values()) == [["trained"]] * 12


def die_while_storing_a_group():
    from areal_bus.controller.ledger import Ledger

    def stall_and_die(*_):
        time.sleep(1)  # a slow disk: several heartbeats arrive meanwhile
        os._exit(9)

    Ledger.deliver = stall_and_die


def test_a_generator_keeps_a_delivered_group_until_the_ledger_has_it(run):
    doomed = run.controller("bus.heartbeat_s=0.3", prepare=(die_while_storing_a_group,))
    workers = [run.worker(role) for role in WORKERS]
    assert doomed.wait() == 9
    succeed([run.controller("bus.heartbeat_s=0.3"), *workers])
    assert list(attempts(run).values()) == [["trained"]] * 6


def test_after_all_roles_are_killed_the_first_answers_have_the_current_version(run, tmp_path):
    settings = (
        *gated(run, tmp_path / "gate", 10),
        "train.steps=9",
        "staleness.max=1",
        "train.checkpoint_every=3",
    )
    roles = start(run, *settings)
    until(lambda: (status := run.status()).version == 5 and status.running_groups == 4)
    for each in roles.values():
        each.kill()
    (tmp_path / "gate").touch()
    assert re.findall(r"replayed +step=(\d)", run.finish(*settings)["trainer"].err) == ["4", "5"]
    assert min(min(row["versions"]) for row in run.rollouts() if row["step"] > 5) == 5
    assert set(audit(run)) == {"trained"}


def test_a_task_that_keeps_killing_generators_is_dropped_and_its_neighbours_are_not(run):
    write_rows(run.data, [*questions(1), {"question": "poison"}, *questions(20)])
    controller = run.controller("data.shuffle=false", "bus.lease_s=1")
    others, deaths = [run.worker("reward"), run.worker("trainer")], 0
    while run.worker("generator", prepare=(die_on_poison,)).wait():
        deaths += 1
    succeed([controller, *others])
    assert deaths == 3 and audit(run) == {"trained": 6, "killed_workers": 1}
    assert [row["row"] for row in run.rollouts() if row["fate"] == "killed_workers"] == [1]


def test_answers_that_kill_reward_workers_do_not_use_up_the_restarts(run):
    write_rows(run.data, [*questions(1, grading="kill_the_worker"), *questions(20)])
    settings = (
        "data.shuffle=false",
        "recovery={max_restarts: 2, backoff_s: 0}",
        "rollout.group_size=3",
        "train.steps=1",
    )
    succeed(
        [
            run.controller(*settings),
            run.worker("reward", "--restart"),
            *map(run.worker, ("generator", "trainer")),
        ]
    )
    assert audit(run) == {"trained": 2, "grading_failed": 1}


def test_a_supervisor_that_gives_up_while_the_controller_is_away_still_stops_the_run(run):
    controller = run.controller("recovery.max_restarts=0")
    reward = run.worker("reward", "--restart")
    until(lambda: len(run.status().workers) == 2)
    pid = pid_of(run, "reward")
    controller.kill()
    os.kill(pid, signal.SIGKILL)
    time.sleep(11)  # longer than one try of each message
    assert run.controller("recovery.max_restarts=0").wait() == 1 and reward.wait() == 128 + signal.SIGKILL


def test_a_controller_that_dies_while_stopping_does_not_come_back_running(run, command):
    controller, trainer = run.controller("--restart"), run.worker("trainer")
    until(lambda: any(each.role == "trainer" and each.ready for each in run.status().workers))
    trainer.signal(signal.SIGSTOP)
    stop = command("stop", run.folder.path)
    until(lambda: '"stopping"' in run.folder.status.read_text())
    os.kill(pid_of(run, "controller"), signal.SIGKILL)
    assert stop.wait() == 1 and controller.wait() == 128 + signal.SIGKILL


def test_three_crashes_at_one_step_name_the_batch_and_the_setting_that_skips_it(run):
    controller, *_ = run.controller(), run.worker("reward"), run.worker("generator")
    for _ in range(3):
        assert run.worker("trainer", prepare=(crash_at_step_2,)).wait() == 1
    assert controller.wait() == 1
    assert all(
        each in controller.err
        for each in (str(run.folder.rollouts(2)), "train.skip_steps=[2]", "ZeroDivision")
    )
    succeed(
        [
            run.controller("train.skip_steps=[2]"),
            *(run.worker(role, prepare=(crash_at_step_2,)) for role in WORKERS),
        ]
    )
    assert [row["skipped_updates"] for row in run.metrics()] == [0, 1, 0]
    audit(run)


def test_restarts_and_a_failed_save_leave_exactly_one_checkpoint(run):
    roles = [
        run.controller("train.steps=12", "train.checkpoint_every=2"),
        run.worker("reward"),
        run.worker("generator"),
    ]
    for step in (4, 6, 10):
        assert run.worker("trainer", prepare=(fail_the_save_of, step)).wait() == 1
        assert list(run.folder.path.glob("checkpoints/*")) == [run.folder.checkpoint(step - 2)]
    succeed([*roles, run.worker("trainer")])
    assert list(run.folder.path.glob("checkpoints/*")) == [run.folder.checkpoint(12)] and not list(
        run.folder.path.glob("staging/*/*")
    )
    audit(run)


def test_when_one_rank_dies_the_other_starts_over_with_its_replacement(run, tmp_path):
    roles = start(run, *gated(run, tmp_path / "gate", 6), "train={ranks: 2, steps: 6, checkpoint_every: 2}")
    doomed = run.worker("trainer")
    run.wait_for_step(3)
    doomed.kill()
    (tmp_path / "gate").touch()
    succeed([*roles.values(), run.worker("trainer")])
    assert "starting over" in roles["trainer"].err
    audit(run)


def test_a_trainer_checkpoints_before_it_obeys_sigterm(run):
    roles = run.start("train.steps=9999", "train.checkpoint_every=9999")
    run.wait_for_step(2)
    roles["trainer"].signal(signal.SIGTERM)
    assert roles["trainer"].wait() == 128 + signal.SIGTERM
    assert (
        list(run.folder.numbered("checkpoints")) == [len(run.metrics())] and run.status().state == "running"
    )


@pytest.mark.parametrize(
    ("role", "prepare", "words"),
    [("generator", hang_the_engine, "has not advanced"), ("reward", hang_the_event_loop, "in <lambda>")],
)
def test_a_wedged_worker_exits(run, role, prepare, words):
    run.controller("bus.stall_s=2")
    workers = {each: run.worker(each, prepare=(prepare,)) for each in ("generator", "reward")}
    assert workers[role].wait() == 1 and words in workers[role].err


@pytest.mark.parametrize(
    ("role", "words"),
    [
        ("generator", r"more groups? for step \d+; \d+ running on generator \S+/{pid}, silent for \d+ s"),
        ("reward", r"\d+ answers to grade on reward worker \S+/{pid}, silent for \d+ s"),
        ("trainer", r"the trainer to .*; trainer \S+/{pid}, silent for \d+ s"),
    ],
    ids=WORKERS,
)
def test_a_stall_says_who_waits_for_whom(run, tmp_path, role, words):
    roles = start(run, *gated(run, tmp_path / "gate", 2), "train.steps=99", "recovery.report_stall_s=1")
    until(lambda: (status := run.status()).version == 1 and status.running_groups == 6)
    roles[role].signal(signal.SIGSTOP)
    if role != "generator":
        (tmp_path / "gate").touch()
    explained = re.compile(words.format(pid=roles[role].pid))
    until(lambda: explained.search(run.status().waiting_for), 25)
    until(lambda: explained.search(roles["controller"].err), 25)


@pytest.fixture
def small_disk(run):
    run.folder.path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", run.folder.path], check=True)

    def leave_room(kilobytes):
        """False if more was written meanwhile."""
        usage = os.statvfs(run.folder.path)
        size = (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (kilobytes << 10)
        return subprocess.run(["mount", "-o", f"remount,size={size}", run.folder.path]).returncode == 0

    yield leave_room
    subprocess.run(["umount", "--lazy", run.folder.path], check=True)


@pytest.mark.root("mount")
@pytest.mark.parametrize(
    ("room_kb", "checkpoint_every"), [(0, 99), (250, 99), (900, 1)], ids=["ledger", "weights", "checkpoint"]
)
def test_a_full_disk_stops_the_run_and_leaves_it_resumable(
    run, tmp_path, small_disk, room_kb, checkpoint_every
):
    settings = (
        *gated(run, tmp_path / "gate", 2),
        "train.steps=5",
        f"train.checkpoint_every={checkpoint_every}",
    )
    roles = start(run, *settings)
    until(lambda: run.status().version == 1 and (checkpoint_every > 1 or run.folder.checkpoint(1).exists()))
    until(lambda: small_disk(room_kb), 10)
    (tmp_path / "gate").touch()
    for role in roles.values():
        assert role.wait() == 1 and "is full. Free some space" in role.err and "Traceback" not in role.err, (
            role.err
        )
    assert small_disk(64 << 10)
    run.finish(*settings)
    audit(run)


def test_a_resume_names_what_changed_and_refuses_what_would_corrupt_it(run, command, tmp_path):
    run.finish("train.steps=1")
    assert "train.lr changes from 0.001 to 0.5" in command("check", run.config, "train.lr=0.5").succeed()
    other_model = make_model(tmp_path / "other", seed=1)
    other_data = write_rows(tmp_path / "other.jsonl", questions(3))
    assert "a different model" in command("train", run.config, f"model={other_model}").refuse()
    assert "a different data.train" in command("train", run.config, f"data.train={other_data}").refuse()


def test_every_stored_format_from_a_later_release_is_refused(run, command):
    run.finish("train.steps=1")

    def bump(path):
        path.write_bytes(
            re.sub(
                rb'format(": |\x01)1?',
                lambda m: b"format" + (b"\x02" if m[1] == b"\x01" else b'": 2'),
                path.read_bytes(),
                count=1,
            )
        )

    bump(run.folder.rollouts(1))
    assert "has format 2" in command("rollouts", run.folder.path).refuse()
    bump(run.folder.checkpoint(1) / "checkpoint.json")
    controller = run.controller()
    assert "has format 2" in run.worker("trainer").refuse()
    controller.kill()
    with closing(sqlite3.connect(run.folder.ledger)) as ledger:
        ledger.execute("PRAGMA user_version = 2")
    assert (
        "ledger.sqlite has format 2"
        in command("run", "--role", "controller", "--config", run.config).refuse()
    )
    bump(run.folder.path / "run.json")
    assert "run.json has format 2" in command("status", run.folder.path).refuse()
