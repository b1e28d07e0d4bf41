"""Weights without a shared disk."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import xxhash

from areal_bus.weights.deltas import difference
from tests.support.models import make_model, plain_model
from tests.support.processes import until
from tests.support.runs import succeed


def digest_of(model):
    return xxhash.xxh3_128_hexdigest(
        b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    )


def record_each_swap():
    from areal_bus.engines.torch_engine import TorchEngine

    load = TorchEngine._load

    def load_and_record(self, weights, version):
        load(self, weights, version)
        print(json.dumps([version, digest_of(self._model.pretrained)]), flush=True)

    TorchEngine._load = load_and_record


def record_each_step():
    import torch

    from areal_bus.learning.learner import Learner
    from areal_bus.weights.tensors import whole

    publish = Learner.publish

    def record_and_publish(self, target, version):
        master = torch.nn.ParameterList(
            whole(parameter.detach()) for parameter in self.pretrained.parameters()
        )
        print(json.dumps([version, digest_of(master)]), flush=True)
        return publish(self, target, version)

    Learner.publish = record_and_publish


def spoil_deltas():
    from areal_bus.weights import server

    server.difference = lambda base, target: difference(
        base, bytes(len(target)) if len(target) > 9999 else target
    )


def strike_in_mid_transfer(owner, method, number, marker):
    """Signal this process at the second chunk of a weights file, once."""
    import pkgutil

    target = pkgutil.resolve_name(owner)
    real = getattr(target, method)

    def strike(self, request, *rest):
        if request.offset and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), number)
            time.sleep(1)
        return real(self, request, *rest)

    setattr(target, method, strike)


def pulled(generator):
    found = re.findall(r"version=(\d+) .*pulled_bytes=(\d+)", generator.err)
    return {int(version): int(size) for version, size in found}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its weights take three chunks."""
    return make_model(tmp_path_factory.mktemp("wide"), intermediate_size=1536)


@pytest.mark.root("ip")
def test_generators_that_cannot_see_the_run_folder_hold_the_trainers_weights_bit_for_bit(
    run, network, wide_model, tmp_path
):
    head, ranks = network.add("head"), [network.add(f"t{index}") for index in range(2)]
    (cache := tmp_path / "cache").mkdir()
    settings = (
        "train={ranks: 2, steps: 12, lr: 1.0e-6}",
        "staleness.max=0",
        "generator.max_concurrent=4",
        "train.batch_size=4",
        "rollout.max_new_tokens=4",
    )
    controller = run.controller(
        f"model={wide_model}",
        f"weights.cache={cache}",
        *settings,
        "--bind",
        f"tcp://{head.address}:*",
        host=head,
    )
    generators = [
        run.worker(
            "generator",
            host=network.add(f"g{index}").hiding(run.folder.path, cache),
            prepare=(record_each_swap,),
        )
        for index in range(4)
    ]
    for generator in generators:
        generator.wait_for_log("engine loaded")
    trainers = [run.worker("trainer", host=host, prepare=(record_each_step,)) for host in ranks]
    succeed([controller, *generators, *trainers, run.worker("reward", host=head)])
    master = dict(map(json.loads, trainers[0].out.splitlines()))
    assert len(set(master.values())) == 13
    assert master == {
        version: digest_of(plain_model(folder)) for version, folder in run.folder.numbered("weights").items()
    }
    size = sum(path.stat().st_size for path in run.folder.weights(1).iterdir())
    for generator in generators:
        held = dict(map(json.loads, generator.out.splitlines()))
        assert len(held) >= 6 and held.items() <= master.items()
        first, *later = pulled(generator).values()
        assert first > size > 2 * min(later)


def test_a_wrong_delta_is_noticed_and_the_full_version_is_pulled(run, tmp_path):
    settings = (
        "weights.transport=network",
        f"weights.cache={tmp_path}/cache",
        "staleness.max=0",
        "train.steps=4",
    )
    roles = [run.controller(*settings), generator := run.worker("generator"), run.worker("reward")]
    succeed([*roles, run.worker("trainer", prepare=(spoil_deltas,))])
    assert generator.err.count("pulling the full version") >= 2 and run.worst_logprob_gap() < 1e-3
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("role", "owner", "method", "number"),
    [
        ("trainer", "areal_bus.weights.server:WeightServer", "chunk", signal.SIGKILL),
        ("trainer", "areal_bus.weights.server:WeightServer", "chunk", signal.SIGSTOP),
        ("generator", "areal_bus.weights.download:Download", "_store", signal.SIGKILL),
        ("generator", "areal_bus.weights.download:Download", "_store", signal.SIGSTOP),
    ],
    ids=["killed sender", "frozen sender", "killed receiver", "frozen receiver"],
)
def test_a_transfer_ends_when_either_end_dies_in_the_middle(
    run, wide_model, tmp_path, role, owner, method, number
):
    cache, marker = tmp_path / "cache", tmp_path / "struck"
    settings = (
        f"model={wide_model}",
        "weights.transport=network",
        f"weights.cache={cache}",
        "staleness.max=0",
        "bus.lease_s=2",
    )
    roles = [
        run.controller(*settings),
        run.worker("reward"),
        run.worker("generator" if role == "trainer" else "trainer"),
    ]
    run.worker(role, prepare=(strike_in_mid_transfer, owner, method, number, marker))
    until(marker.exists)
    succeed([*roles, run.worker(role)])
    assert len(run.metrics()) == 3 and run.worst_logprob_gap() < 1e-3
    assert len(list(cache.iterdir())) == (role == "generator" and number == signal.SIGSTOP)


def test_a_generator_keeps_few_versions_and_shares_them_with_its_neighbours(run, tmp_path):
    cache = tmp_path / "cache"
    settings = (
        "weights.transport=network",
        f"weights.cache={cache}",
        "staleness.max=0",
        "train.steps=9999",
        "bus.lease_s=2",
    )
    roles = run.start(*settings, "keep.weights=1")
    run.wait_for_step(2)
    late = run.worker("generator")
    until(lambda: len(pulled(late)) > 3)
    first = min(pulled(late))
    until(lambda: not list(cache.glob(f"*/{first}")) and not run.folder.weights(first).exists())
    assert first >= 2 and 0 in {*pulled(late).values(), *pulled(roles["generator"]).values()}
    assert all(role.running for role in (*roles.values(), late))
