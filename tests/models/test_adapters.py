"""An adapter can be named as a model. One that would give wrong numbers is refused."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from areal_bus import UserError
from areal_bus.learning.learner import Learner
from areal_bus.models.adapter_weights import read_matrices, starting_matrices, write_matrices
from areal_bus.models.loading import load_empty
from areal_bus.models.precision import precision_for_run
from areal_bus.models.source import (
    exact_fingerprint,
    find_local_model,
    find_model,
    find_with_commit,
    fingerprint,
)
from areal_bus.store.folder import RunFolder
from tests.models.test_hub import hub, sharded  # noqa: F401
from tests.support.adapters import make_adapter, own_assets_cache  # noqa: F401
from tests.support.batches import learner_config
from tests.support.model_hub import NAME
from tests.support.models import make_model
from tests.support.zoo import checkpoint

WEIGHTS, Q = "adapter_model.safetensors", "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(tmp_path, tiny_model):
    return make_adapter(tmp_path / "adapter", tiny_model)


def edit_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return adapter


def matrices_of(adapter):
    model = find_model(str(adapter))
    return starting_matrices(load_empty(model), model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"use_dora": True}, "use_dora=true.*merge_and_unload"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias="all"'),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_alpha": None}, "no number for lora_alpha"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/model"}, "base_model_name_or_path.*no such folder"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_followed_are_named(adapter, changes, words):
    with pytest.raises(UserError, match=words):
        find_model(str(edit_settings(adapter, **changes)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.lora_B.weight": None}, "q_proj is missing or misshapen"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 3)}, r"number \(3, 64\)"),
        ({f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}, "not finite"),
        ({"base_model.model.lm_head.weight": torch.ones(4, 4)}, "not a LoRA matrix"),
        (
            {f"base_model.model.lm_head.lora_{letter}.weight": torch.ones(4, 4) for letter in "AB"},
            "output head",
        ),
    ],
    ids=["missing", "misshapen", "nan", "whole", "head"],
)
def test_tensors_that_do_not_fit_are_named(adapter, changes, words):
    tensors = load_file(adapter / WEIGHTS) | changes
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, adapter / WEIGHTS
    )
    with pytest.raises(UserError, match=words):
        matrices_of(adapter)


def test_a_cut_file_and_a_base_that_is_an_adapter_are_refused(adapter):
    with pytest.raises(UserError, match="holds an adapter too"):
        find_model(str(edit_settings(adapter, base_model_name_or_path=str(adapter))))
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(UserError, match="cut short"):
        find_model(str(adapter))


def test_torchs_own_format_and_the_names_of_a_text_only_class_are_read(tmp_path, tiny_model, adapter):
    pickled = make_adapter(tmp_path / "pickled", tiny_model, safe_serialization=False)
    torch.testing.assert_close(matrices_of(pickled), matrices_of(adapter))
    other = make_adapter(
        tmp_path / "other", checkpoint("qwen3_5", tmp_path / "base"), target_modules=["q_proj"]
    )
    expected, stored = matrices_of(other), load_file(other / WEIGHTS)
    save_file(
        {name.replace(".language_model", ""): tensor.clone() for name, tensor in stored.items()},
        other / WEIGHTS,
    )
    torch.testing.assert_close(matrices_of(other), expected)


@pytest.mark.parametrize("measure", [fingerprint, exact_fingerprint])
def test_a_fingerprint_covers_the_adapter_and_its_base_but_not_their_places(
    tmp_path, tiny_model, adapter, measure
):
    def of(folder):
        return measure(find_model(str(folder)))

    first, moved = of(adapter), shutil.copytree(tiny_model, tmp_path / "moved")
    assert of(edit_settings(adapter, base_model_name_or_path=str(moved))) == first
    seen = {first, of(tiny_model), of(make_adapter(tmp_path / "other", tiny_model, seed=1))}
    seen.add(of(edit_settings(adapter, lora_alpha=1)))
    make_model(moved, seed=1)
    assert len(seen | {of(adapter)}) == 5


def test_our_adapter_knows_its_precision_and_refuses_a_base_that_has_changed(tmp_path):
    base, run = make_model(tmp_path / "base"), RunFolder(tmp_path / "run")
    config = learner_config(base, lora={"rank": 2, "publish": "adapter"}).model_copy(
        update={"dtype": "bfloat16"}
    )
    run.weights(0).parent.mkdir(parents=True)
    Learner(config, base, False).publish(run.weights(0), 0)
    assert precision_for_run("auto", run) == "bfloat16"
    find_model(str(run.weights(0)))
    make_model(base, seed=1)
    with pytest.raises(UserError, match="not those that it was trained on"):
        find_model(str(run.weights(0)))
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"base cannot be had.*edit a copy"):
        find_model(str(run.weights(0)))


def test_a_hub_adapter_gets_its_bases_revision_and_passes_on_the_commit(tmp_path, adapter, hub, monkeypatch):  # noqa: F811
    commit = hub.push(edit_settings(adapter, base_model_name_or_path=NAME, revision="v1"), "main")
    model, found = find_with_commit(NAME, None, None)
    assert found == commit
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model(NAME) == find_local_model(NAME, commit) == model
    Learner(learner_config(NAME, lora={"rank": 4, "publish": "adapter"}), model, False).publish(
        tmp_path / "0", 0
    )
    settings = json.loads((tmp_path / "0/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, hub.first)


def test_other_users_can_read_an_adapter_and_its_folder_of_links(tmp_path, adapter):
    umask = os.umask(0o022)
    try:
        write_matrices(tmp_path / "copy", read_matrices(adapter))
        links = find_model(str(adapter))
    finally:
        os.umask(umask)
    assert (tmp_path / "copy" / WEIGHTS).stat().st_mode & 0o777 == 0o644
    assert links.stat().st_mode & 0o777 == 0o755


def test_with_a_cache_that_cannot_be_written_a_process_links_an_adapter_once(adapter, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(adapter / WEIGHTS))
    assert find_model(str(adapter)) == find_model(str(adapter))
    assert matrices_of(adapter)
