"""A version or checkpoint that is written beside the next step still holds its own step's values."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from areal_bus.learning.learner import Learner
from areal_bus.learning.ranks import ALONE
from areal_bus.learning.writes import Writes
from tests.support.batches import learner_config, make_batch
from tests.support.teams import on_ranks
from tests.support.writes import assert_same_writes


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
@pytest.mark.slow
def test_a_write_is_not_misled_by_the_weights_that_a_pass_has_gathered(tiny_model, tmp_path, count, lora):
    batch = make_batch(tiny_model, [[0.0, 1.0, 0.5]] * 2)
    on_ranks(count, tmp_path, write_in_the_middle_of_a_pass, tiny_model, batch, lora, tmp_path)
    names = "late version", "late checkpoint", "version", "checkpoint"
    assert_same_writes(*(tmp_path / name for name in names))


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
