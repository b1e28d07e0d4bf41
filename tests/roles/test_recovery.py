"""Roles that die, freeze or run out of disk."""

import asyncio
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.audit import attempts, audit
from tests.support.chaos import FAULTS, Chaos
from tests.support.processes import until
from tests.support.runs import WORKERS, announce_the_end_briefly, questions, succeed, write_rows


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


def wait_at_the_gate():
    from areal_bus.rollout.episode import Episode

    generate = Episode.generate

    async def generate_when_open(self):
        while not Path(self.row.get("held_until", "/")).exists():
            await asyncio.sleep(0.01)
        return await generate(self)

    Episode.generate = generate_when_open


def gated(run, gate, first):
    """Under `start`, rows from `first` on stay running until the gate opens."""
    write_rows(run.data, [*questions(first), *questions(400, held_until=str(gate))])
    return ("data.shuffle=false",)


def start(run, *settings, **options):
    roles = {"controller": run.controller(*settings, **options)}
    return roles | {role: run.worker(role, prepare=(wait_at_the_gate,)) for role in WORKERS}


@pytest.mark.root("ip")
@pytest.mark.parametrize(("seed", "transport"), [(0, "disk"), (1, "network")])
def test_every_kind_of_fault_leaves_each_group_trained_once_and_the_weights_as_if_undisturbed(
    run, network, seed, transport
):
    Chaos(run, network, seed, FAULTS[seed::2], transport=transport).play()


@pytest.mark.parametrize(
    ("role", "fault"), [("generator", "SIGSTOP"), ("reward", "SIGSTOP"), ("trainer", "SIGKILL")]
)
def test_a_dead_or_frozen_worker_is_not_waited_for(run, tmp_path, role, fault):
    roles = start(
        run, *gated(run, tmp_path / "gate", 6), "bus.lease_s=2", "train.steps=8", "train.checkpoint_every=2"
    )
    run.wait_for_step(2)
    roles.pop(role).signal(signal.Signals[fault])
    (tmp_path / "gate").touch()
    succeed([*roles.values(), run.worker(role)])
    assert set(audit(run)) == {"trained"}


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
    for role in roles.values():
        role.kill()
    (tmp_path / "gate").touch()
    assert re.findall(r"replayed +step=(\d)", run.finish(*settings)["trainer"].err) == ["4", "5"]
    assert min(min(row["versions"]) for row in run.rollouts() if row["step"] > 5) == 5
    assert set(audit(run)) == {"trained"}


def test_three_crashes_at_one_step_name_the_batch_and_the_setting_that_skips_it(run):
    controller, *_ = run.controller(), run.worker("reward"), run.worker("generator")
    for _ in range(3):
        assert run.worker("trainer", prepare=(crash_at_step_2,)).wait() == 1
    assert controller.wait() == 1
    assert all(
        words in controller.err
        for words in (str(run.folder.rollouts(2)), "train.skip_steps=[2]", "ZeroDivision")
    )
    succeed(
        [
            run.controller("train.skip_steps=[2]"),
            *(run.worker(role, prepare=(crash_at_step_2,)) for role in WORKERS),
        ]
    )
    assert [row["skipped_updates"] for row in run.metrics()] == [0, 1, 0]
    audit(run)


def test_restarts_and_a_failed_save_leave_exactly_the_last_two_checkpoints(run):
    roles = [
        run.controller("train.steps=12", "train.checkpoint_every=2"),
        run.worker("reward"),
        run.worker("generator"),
    ]

    def stored():
        return {path.name for path in run.folder.path.glob("checkpoints/*")}

    for step in (4, 6, 10):
        assert run.worker("trainer", prepare=(fail_the_save_of, step)).wait() == 1
        until(lambda step=step: stored() == {str(kept) for kept in (step - 4, step - 2) if kept})
    succeed([*roles, run.worker("trainer")])
    assert stored() == {"10", "12"} and not list(run.folder.path.glob("staging/*/*"))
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


def test_a_wedged_worker_exits(run):
    run.controller("bus.stall_s=2", "generator.max_concurrent=4")
    generator = run.worker("generator", prepare=(hang_the_engine,))
    reward = run.worker("reward", prepare=(hang_the_event_loop,))
    run.worker("generator")  # to give the reward worker an answer
    assert generator.wait() == 1 and "has not advanced" in generator.err
    assert reward.wait() == 1 and "in <lambda>" in reward.err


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
    roles = start(run, *gated(run, tmp_path / "gate", 2), "train.steps=99", "recovery.report_stall_s=0.1")
    until(lambda: (status := run.status()).version == 1 and status.running_groups == 6)
    roles[role].signal(signal.SIGSTOP)
    if role != "generator":
        (tmp_path / "gate").touch()
    explained = re.compile(words.format(pid=roles[role].pid))
    until(lambda: explained.search(run.status().waiting_for))
    until(lambda: explained.search(roles["controller"].err))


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
    roles = start(run, *settings, prepare=(announce_the_end_briefly,))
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
