"""Versions and checkpoints are written beside the next step, and still hold their own step's values."""

import itertools
import os
import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from areal_bus import load_config
from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.learning.writes import Writes
from areal_bus.store.rollouts import read_batch
from areal_bus.weights import streaming
from areal_bus.weights.manifest import MANIFEST
from tests.support.audit import audit
from tests.support.batches import learner_config, make_batch
from tests.support.processes import sabotage, until
from tests.support.runs import WORKERS, read_rows, succeed
from tests.support.teams import on_ranks

STEPS = 4


def stored_state(checkpoint):
    dcp_to_torch_save(checkpoint, whole := checkpoint.with_suffix(".pt"))
    return torch.load(whole)


def assert_same_writes(version, checkpoint, expected_version, expected_checkpoint):
    assert (version / MANIFEST).read_text() == (expected_version / MANIFEST).read_text()
    torch.testing.assert_close(stored_state(checkpoint), stored_state(expected_checkpoint), atol=0, rtol=0)


def hold_writes_until_the_next_backward_pass_is_done(copies):
    from areal_bus.learning import checkpoints, learner

    passes_done, written, steps = defaultdict(threading.Event), [0], itertools.count(1)
    passes_done[1].set()  # version 0 has no step beside it, and nor has the last
    passes_done[STEPS + 1].set()
    update, publish, write = Learner._update, learner.publish, checkpoints.write

    def release_and_update(self, loss):
        passes_done[step := next(steps)].set()
        with self.optimizer.register_step_pre_hook(lambda *_: print(step, written[-1], flush=True)):
            return update(self, loss)

    def publish_late(model, target, version):
        assert passes_done[version + 1].wait(60), "training waits for the version"
        return publish(model, target, version)

    def write_and_copy(state, target, step, ranks):
        write(state, target, step, ranks)
        if ranks.leads:
            shutil.copytree(target, copies / str(step))
        written.append(step)

    Learner._update, learner.publish, checkpoints.write = release_and_update, publish_late, write_and_copy


def write_each_step_in_turn(ranks, folder, expected):
    config = load_config(folder.config)
    learner = Learner(config, Path(config.model), False, ranks)
    for step in range(1, STEPS + 1):
        learner.step(read_batch(folder.rollouts(step)), step)
        learner.publish(expected / f"version-{step}", step)
        learner.save(expected / f"checkpoint-{step}", step)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_runs_while_the_last_is_written_and_only_its_update_waits(run, tmp_path, ranks):
    controller = run.controller(f"train={{steps: {STEPS}, ranks: {ranks}, checkpoint_every: 1}}")
    hold = hold_writes_until_the_next_backward_pass_is_done, tmp_path / "copies"
    trainers = [run.worker("trainer", prepare=hold) for _ in range(ranks)]
    succeed([controller, *trainers, run.worker("generator"), run.worker("reward")])
    for trainer in trainers:
        assert trainer.out.splitlines() == [f"{step} {step - 1}" for step in range(1, STEPS + 1)]
    on_ranks(ranks, tmp_path, write_each_step_in_turn, run.folder, tmp_path)
    for step in range(1, STEPS + 1):
        found = run.folder.weights(step), tmp_path / "copies" / str(step)
        assert_same_writes(*found, tmp_path / f"version-{step}", tmp_path / f"checkpoint-{step}")
    assert all(row["write_wait_s"] > 0 and row["publish_s"] > 0 for row in run.metrics()[1:])
    assert "kernels=" in trainers[0].err


def write_in_the_middle_of_a_pass(ranks, model, batch, lora, folder):
    config = learner_config(model, lr=1e-2, lora=lora).model_copy(update={"dtype": "bfloat16"})
    learner = Learner(config, model, False, ranks)
    learner.step(batch)
    learner.publish(folder / "version", 1)
    learner.save(folder / "checkpoint", 1)
    learner.write_final(folder / "final")
    writes = [
        learner.writes.defer(learner.publish, folder / "late version", 1),
        learner.writes.defer(learner.save, folder / "late checkpoint", 1),
    ]
    assert not list(folder.glob("late*"))

    def write_all(*_):
        with ThreadPoolExecutor(1) as thread:
            while writes:
                thread.submit(writes.pop(0)).result()

    learner.policy.layers()[0].mlp.register_forward_hook(write_all)
    learner.step(batch)


@pytest.mark.parametrize(("count", "lora"), [(1, {"rank": 2}), (2, {}), (3, {"rank": 2})], ids=str)
def test_a_write_is_not_misled_by_the_weights_that_a_pass_has_gathered(tiny_model, tmp_path, count, lora):
    batch = make_batch(tiny_model, [[0.0, 1.0, 0.5]] * 2)
    on_ranks(count, tmp_path, write_in_the_middle_of_a_pass, tiny_model, batch, lora, tmp_path)
    names = "late version", "late checkpoint", "version", "checkpoint"
    assert_same_writes(*(tmp_path / name for name in names))


def crash_in_step_2_once_version_1_is_committed(metrics):
    from areal_bus_roles import trainer

    from areal_bus.learning import learner

    has_begun, read, publish = threading.Event(), trainer.read_batch, learner.publish

    def read_or_crash(path):
        if path.stem == "2":
            has_begun.set()
            until(metrics.read_text)
            os._exit(9)
        return read(path)

    trainer.read_batch = read_or_crash
    learner.publish = lambda model, target, version: (
        (not version or has_begun.wait(60)) and publish(model, target, version)
    )


def test_a_crash_is_blamed_on_the_step_in_hand_though_the_last_was_reported_later(run):
    controller = run.controller("recovery.max_attempts=1", "bus.lease_s=1")
    run.worker("reward"), run.worker("generator")
    crash = crash_in_step_2_once_version_1_is_committed, run.folder.metrics
    assert run.worker("trainer", prepare=crash).wait() == 9
    run.worker("trainer")
    assert controller.wait() == 1 and "train.skip_steps=[2]" in controller.err


def test_a_checkpoint_that_keeps_failing_is_not_blamed_on_the_next_batch(run):
    controller = run.controller("recovery.max_attempts=2", "train.checkpoint_every=1")
    others = [run.worker("reward"), run.worker("generator")]
    until(lambda: run.status().ready_groups == 6)
    for _ in range(3):
        trainer = run.worker("trainer", prepare=(sabotage, "areal_bus.learning.checkpoints", "write"))
        assert trainer.wait() == 1 and "sabotaged" in trainer.err
    succeed([controller, *others, run.worker("trainer")])
    audit(run)


def test_generators_are_not_told_that_the_trainer_waits_while_it_writes_their_version(run, command):
    controller = run.controller("staleness.max=0")
    tap = command("tap", run.folder.path, "--json", "--quiet")  # without resent reports
    until(lambda: tap.out)
    succeed([controller, tap, *map(run.worker, WORKERS)])
    waits, at_each_version = None, []
    for event in read_rows(tap.out):
        waits = event["waits"] if event["event"] == "TrainerWaits" else waits
        at_each_version += [waits] * (event["event"] == "StepDone")
    assert set(at_each_version) == {False}


def test_on_a_gpu_a_write_has_its_own_stream_which_follows_the_update_and_ends_before_the_next():
    cuda, writes = mock.Mock(), Writes(torch.device("cuda"))

    @contextmanager
    def on_stream(stream):
        cuda.enter(stream)
        yield

    with mock.patch.multiple(torch.cuda, Stream=cuda.Stream, current_stream=cuda.current, stream=on_stream):
        write = writes.defer(writes.run, cuda.write)
        updated, side = cuda.current.return_value.record_event.return_value, cuda.Stream.return_value
        cuda.reset_mock()
        assert write() is cuda.write.return_value
    call = mock.call
    expected = [
        call.Stream().wait_event(updated),
        call.enter(side),
        call.write(),
        call.Stream().synchronize(),
    ]
    assert cuda.mock_calls == expected


@pytest.mark.gpu
def test_on_a_gpu_a_deferred_write_holds_its_own_steps_values(tiny_model, tmp_path):
    batch = make_batch(tiny_model, [[0.0, 1.0, 0.5]] * 2)
    learner = Learner(learner_config(tiny_model, lr=1e-2), tiny_model, True, ALONE)
    learner.step(batch)
    methods = {"version": learner.publish, "checkpoint": learner.save}
    writes = [learner.writes.defer(method, tmp_path / f"late {name}", 1) for name, method in methods.items()]
    for name, method in methods.items():
        method(tmp_path / name, 1)
    with ThreadPoolExecutor(1) as thread:
        pending = [thread.submit(write) for write in writes]
        learner.writes.before_update = lambda: [write.result() for write in pending]
        learner.step(batch)
    assert_same_writes(*(tmp_path / name for name in ("late version", "late checkpoint", *methods)))


def test_a_file_written_in_pieces_is_the_one_that_safetensors_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE", 4)
    sources = {str(dtype): 9 * torch.rand(5, 3).T for dtype in streaming._TYPES}
    stored = {str(dtype): sources[str(dtype)].to(dtype).contiguous() for dtype in streaming._TYPES}
    for tensors in (sources, stored):
        tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3)}
    save_file(stored, tmp_path / "theirs", metadata={"format": "pt"})
    streaming.stream_to_file(tmp_path / "ours", stored, reversed(sources.items()))
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    with pytest.raises(ValueError, match="lacks empty"):
        streaming.stream_to_file(tmp_path / "ours", stored, list(sources.items())[:-1])
