"""Weights without a shared disk."""

import json
import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import xxhash

from areal_bus.events import FindWeights, PolicyVersion
from areal_bus.schedule.weight_routing import UPLOADS_PER_PEER, WeightRouter
from areal_bus.schedule.workers import Worker, Workers
from areal_bus.weights.deltas import apply_difference, difference
from tests.support.models import make_model, plain_model
from tests.support.processes import until
from tests.support.runs import succeed


def digest_of(model):
    return xxhash.xxh3_128_hexdigest(b"".join(each.detach().numpy().tobytes() for each in model.parameters()))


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
        master = torch.nn.ParameterList(whole(each.detach()) for each in self.pretrained.parameters())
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


@pytest.mark.parametrize("seed", range(20))
def test_a_delta_is_lossless_for_any_bytes(seed):
    chance = np.random.default_rng(seed)
    base = chance.integers(0, 1 << 16, chance.integers(500, 5000), dtype=np.uint16)
    target = np.where(
        chance.random(base.size) < chance.choice([0, 0.02, 0.5]), chance.permutation(base), base
    )
    delta = difference(base.tobytes(), target.tobytes())
    assert apply_difference(base.tobytes(), delta) == target.tobytes()
    with pytest.raises(ValueError):
        apply_difference(base.tobytes(), b"not a delta")
    assert difference(base.tobytes(), chance.bytes(base.nbytes)) is None


@pytest.mark.parametrize("generators", [1, 8, 64])
def test_the_trainer_uploads_once_and_each_machine_downloads_once(generators):
    workers, chance = Workers(lambda: 0, 1, 1), random.Random(0)
    router, policy = WeightRouter(workers), PolicyVersion(version=1, checksum="")
    workers.join(Worker("trainer", "trainer", host="trainer", serves_at="there"))
    for index in range(generators):
        workers.join(Worker(f"g{index}", "generator", host=f"n{index // 4}", serves_at="there"))
        router.ask(f"g{index}", FindWeights(key="", avoid=[]))
    pulling, sources, downloads = {}, Counter(), Counter()
    while pulling := pulling | {
        name: workers.by_name[found.holder] for name, found in router.matches(policy)
    }:
        remote = [
            source.name for name, source in pulling.items() if source.host != workers.by_name[name].host
        ]
        assert max(Counter(remote).values(), default=0) <= UPLOADS_PER_PEER
        done = workers.by_name[chance.choice(list(pulling))]
        source, done.holds = pulling.pop(done.name), 1
        sources[source.name] += 1
        downloads[done.host] += source.host != done.host
        router.hear(done)
    assert sources.total() == generators and sources["trainer"] == 1 and set(downloads.values()) == {1}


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
    for each in generators:
        each.wait_for_log("engine loaded")
    trainers = [run.worker("trainer", host=host, prepare=(record_each_step,)) for host in ranks]
    succeed([controller, *generators, *trainers, run.worker("reward", host=head)])
    master = dict(map(json.loads, trainers[0].out.splitlines()))
    assert len(set(master.values())) == 13
    assert master == {
        version: digest_of(plain_model(folder)) for version, folder in run.folder.numbered("weights").items()
    }
    size = sum(path.stat().st_size for path in run.folder.weights(1).iterdir())
    for each in generators:
        held = dict(map(json.loads, each.out.splitlines()))
        assert len(held) >= 6 and held.items() <= master.items()
        first, *later = pulled(each).values()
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


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize(
    ("role", "owner", "method"),
    [
        ("trainer", "areal_bus.weights.server:WeightServer", "chunk"),
        ("generator", "areal_bus.weights.download:Download", "_store"),
    ],
    ids=["sender", "receiver"],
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
        "bus.lease_s=3",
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
    assert all(each.running for each in (*roles.values(), late))
