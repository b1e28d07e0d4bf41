"""`make install` brings no torchvision. Images must work without it, and give the same pixels."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.learning.learner import Learner
from tests.models.test_images import logprob_gap, on_policy_batch
from tests.support.engines import running_engine
from tests.support.seeing import TALL, config_for, processor_of, shown
from tests.support.vision import FAMILIES, checkpoint

# A process of its own, because transformers looks for torchvision only once.
WITHOUT_IT = f"""
import sys
sys.modules["torchvision"] = None
from {__name__} import print_what_each_sees
print_what_each_sees(sys.argv[1:])
"""


def seen_by(model):
    tensors = processor_of(model).tensors([TALL])
    hashes = {name: xxhash.xxh64_hexdigest(one.numpy().tobytes()) for name, one in tensors.items()}
    return {"ids": list(map(int, processor_of(model).ids(TALL))), **hashes}


async def sample(model):
    async with running_engine(config_for(model)) as engine:
        return await engine.generate(ModelInput.of(shown(model, 2, TALL, 2)), Sampling(1))


def print_what_each_sees(folders):
    for model in map(Path, folders):
        output = model.with_suffix(".run")
        learner = Learner(config_for(model, output), model, False)
        assert logprob_gap(learner, on_policy_batch(model, output)) < 1e-4
        assert asyncio.run(sample(model)).ids
    print(json.dumps([seen_by(Path(folder)) for folder in folders]))


@pytest.mark.slow
def test_every_family_reads_images_without_torchvision_and_sees_the_same(tmp_path):
    models = [checkpoint(name, tmp_path / name) for name in FAMILIES]
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_IT, *models],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert not child.returncode, child.stderr
    assert json.loads(child.stdout.splitlines()[-1]) == list(map(seen_by, models))
