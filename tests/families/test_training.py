"""Every family trains packed as it would one answer at a time, and comes out as the model that it was."""

import json

import pytest
import torch

from areal_bus.models.source import tensor_shapes
from areal_bus.models.towers import tower_parameters
from tests.families.plain import Plain, any_batch, every_family, learner_for, on_gpu
from tests.support.batches import equation_5, plain_samples, samples_of
from tests.support.models import plain_logprobs
from tests.support.zoo import ZOO, checkpoint


@pytest.mark.table(column="training")
@every_family()
def test_packed_logprobs_and_gradients_equal_plain_transformers(family, tmp_path, record_property):
    record_property("on_gpu", on_gpu())
    base, batch = checkpoint(family, tmp_path / "base"), any_batch(tmp_path)
    learner, plain = learner_for(base, on_gpu(), max_grad_norm=1e9), Plain(base)
    samples = plain_samples(batch)

    (tokens,) = learner.plan(samples_of(batch))  # all answers are in one pass
    assert learner.policy.model.packs
    with torch.no_grad():
        found = learner.forward(tokens).logprobs_N.cpu()
        expected = [plain_logprobs(plain, prompt, answer.ids) for prompt, answer, gain in samples if gain]
    # Sorted, because the plan chooses the answers' order. The gradient would show a token out of place.
    torch.testing.assert_close(found.sort().values, torch.cat(expected).sort().values, atol=2e-4, rtol=0)

    learner.step(batch)
    equation_5(plain, plain, samples).backward()
    ours, towers = learner.policy.trained(), tower_parameters(plain.model)
    assert bool(towers) == ZOO[family].has_towers
    wanted = {name: weight.grad for name, weight in plain.model.named_parameters() if name not in towers}
    assert ours.keys() == wanted.keys()
    whole = torch.cat([gradient.flatten() for gradient in wanted.values()]).norm()
    for name, gradient in wanted.items():
        assert (ours[name].grad.cpu() - gradient).norm() <= 2e-3 * gradient.norm() + 1e-6 * whole, name


@pytest.mark.table(column="final")
@every_family()
def test_the_final_model_and_each_version_have_the_bases_architecture_and_tensors(trained):
    def architecture(folder):
        return json.loads((folder / "config.json").read_bytes(), object_hook=without_precision)

    def without_precision(config):
        return {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}

    before = Plain(trained.base).model
    for folder in (trained.final, trained.version):
        assert architecture(folder) == architecture(trained.base)
        assert tensor_shapes(folder) == tensor_shapes(trained.base)
        after = Plain(folder)
        assert not any(after.report.values())
        torch.testing.assert_close(after.model.state_dict(), trained.weights, atol=0, rtol=0)
        assert not torch.equal(after.model.lm_head.weight, before.lm_head.weight)
        torch.testing.assert_close(tower_parameters(after.model), tower_parameters(before), atol=0, rtol=0)
