"""A model's files change after they were loaded."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from areal_bus.errors import EndsTheRun, UserError
from areal_bus.learning.learner import Learner
from areal_bus.models import digests
from areal_bus.models.causal import load_pretrained
from areal_bus.models.source import exact_fingerprint, find_model, fingerprint, matching_model
from areal_bus.weights.base_model import BaseModel
from tests.support.batches import learner_config, make_batch
from tests.support.models import make_model, overwrite_a_little


def zero_in_place(folder):
    (path,) = (*folder.glob("*.safetensors"), *folder.glob("*.bin"))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def with_a_tower(folder, tiny_model):
    path = shutil.copytree(tiny_model, folder) / "model.safetensors"
    save_file(load_file(tiny_model / path.name) | {"tower": torch.ones(9)}, path, metadata={"format": "pt"})
    return folder


def as_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("is_a_pickle", [False, True])
def test_a_loaded_model_does_not_follow_its_file(tiny_model, tmp_path, is_a_pickle):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    if is_a_pickle:
        as_a_pickle(folder)
    model = load_pretrained(folder, torch.float32)
    zero_in_place(folder)
    torch.testing.assert_close(model.state_dict(), load_pretrained(tiny_model, torch.float32).state_dict())
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_reference_the_frozen_base_and_untrained_tensors_stay_as_they_were(tiny_model, tmp_path, lora):
    batch, results = make_batch(tiny_model, [[1.0, 0.0, 0.5]]), []
    for name in ("left", "overwritten"):
        folder = with_a_tower(tmp_path / name, tiny_model)
        learner = Learner(learner_config(folder, algorithm={"kl_penalty": 0.5}, lora=lora), folder, False)
        if name == "overwritten":
            zero_in_place(folder)
        metrics = learner.step(batch)
        learner.publish(tmp_path / f"{name}-1", 1)
        files = {path.name: path.read_bytes() for path in tmp_path.glob(f"{name}-1/*.safetensors")}
        results.append((metrics, files))
    assert results[0] == results[1] and len(results[0][1]) == 2


def test_untrained_tensors_are_never_read_from_a_changed_file(tiny_model, tmp_path):
    folder = with_a_tower(tmp_path / "model", tiny_model)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("first")
    base = BaseModel(folder)
    shutil.rmtree(folder)
    base.write_more_templates(tmp_path)
    assert (tmp_path / "additional_chat_templates/tools.jinja").read_text() == "first"
    with pytest.raises(EndsTheRun, match="has changed since the run began"):
        base.untrained_tensors(load_file(tiny_model / "model.safetensors"), ())


def test_a_worker_sees_a_change_in_the_middle_of_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)  # so that the first digest is remembered
    folder = make_model(tmp_path, intermediate_size=1024)
    quick, exact = fingerprint(folder), exact_fingerprint(folder)
    assert matching_model(str(folder), exact) == matching_model(str(folder), quick) == folder
    overwrite_a_little(folder)
    assert fingerprint(folder) == quick
    with pytest.raises(UserError, match="have changed since the run began"):
        matching_model(str(folder), exact)


def test_a_pickle_that_is_cut_short_is_refused(tiny_model, tmp_path):
    as_a_pickle(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    assert find_model(str(folder)) == folder
    (folder / "pytorch_model.bin").write_bytes((folder / "pytorch_model.bin").read_bytes()[:-999])
    with pytest.raises(UserError, match="cut short"):
        find_model(str(folder))
