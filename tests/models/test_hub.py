"""Models by their hub name, against a hub of our own."""

import json
import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from areal_bus.config.load import default_config
from areal_bus.errors import UserError
from areal_bus.inputs import read_inputs
from areal_bus.models import hub as ours
from areal_bus.models.source import find_local_model, find_model, matching_model
from tests.support.model_hub import DROP, NAME, ModelHub
from tests.support.models import make_model, make_tokenizer, plain_model
from tests.support.processes import Call
from tests.support.runs import VOWELS, questions, succeed, write_rows


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("sharded")
    plain_model(tiny_model).save_pretrained(folder, max_shard_size="150KB")
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def hub(monkeypatch, tmp_path, sharded):
    """The library reads HF_ENDPOINT and the like on import, so this process gets them by other means."""
    with ModelHub() as hub:
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.pauses = []
        for module in (ours, huggingface_hub.utils._http):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": hub.pauses.append}))
        hub.first = hub.push(sharded, "main", "v1")
        yield hub


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def inputs_of(*overrides, **options):
    return read_inputs(default_config([f"model={NAME}", *overrides]), **options)


def test_a_busy_hub_is_asked_again_after_growing_pauses_or_as_long_as_it_says(hub, sharded):
    hub.faults = [
        *[(429, {}), (503, {}), DROP],
        (429, {"Retry-After": 40}),
        (429, {"Retry-After": formatdate(time.time() + 200, usegmt=True)}),
        (429, {"RateLimit": '"api";r=0;t=77'}),
    ]
    assert contents(find_model(NAME)) == contents(sharded)
    assert all(2**n <= pause <= 1.25 * 2**n for n, pause in enumerate(hub.pauses[:3]))
    assert hub.pauses[3:] == [40, pytest.approx(200, abs=60), 77]


@pytest.mark.parametrize("request_number", [1, 2, 3, 8])
def test_a_refusal_of_a_later_request_is_retried_too(hub, sharded, request_number):
    hub.faults = [*[None] * request_number, (429, {})]
    assert contents(find_model(NAME)) == contents(sharded) and not hub.faults


@pytest.mark.parametrize(
    ("fault", "pauses"), [((429, {}), 8), ((429, {"Retry-After": 250}), 2), ((429, {"Retry-After": 9999}), 0)]
)
def test_the_waiting_has_a_bound(hub, fault, pauses):
    hub.faults = [fault] * 99
    with pytest.raises(UserError, match=r"429.*Try again later"):
        find_model(NAME)
    assert len(hub.pauses) == pauses and sum(hub.pauses) <= 600


def test_a_wrong_name_or_revision_is_refused_at_once(hub):
    with pytest.raises(UserError, match="Check the name"):
        find_model("someone/absent")
    with pytest.raises(UserError, match=r'no branch, tag or commit "v9".*model_revision'):
        inputs_of("model_revision=v9")
    assert not hub.pauses


def test_a_revision_is_a_branch_a_tag_or_a_commit_and_not_for_a_folder(hub, sharded, other_model):
    second = hub.push(other_model, "main", "dev")
    for revision, commit in {"v1": hub.first, "dev": second, hub.first: hub.first, "null": second}.items():
        inputs = inputs_of(f"model_revision={revision}")
        assert inputs.model_commit == commit and contents(inputs.model) == hub.commits[commit]
    with pytest.raises(UserError, match=r"model_revision is for a model on the .* is a folder"):
        inputs_of(f"model={sharded}", "model_revision=v1")
    assert inputs_of(f"model={sharded}", commit=hub.first).model_commit is None


def test_a_run_keeps_its_commit_on_any_machine_after_the_branch_has_moved(hub, other_model, tmp_path):
    began = inputs_of()
    exact = began.exact_model_fingerprint
    second = hub.push(other_model, "main")
    shutil.rmtree(tmp_path / "cache")
    assert inputs_of().model_commit == second
    with pytest.raises(UserError, match="differ from the controller's"):
        matching_model(NAME, exact)
    assert matching_model(NAME, exact, began.model_commit) == began.model
    assert inputs_of("model_revision=main", commit=began.model_commit).model == began.model
    assert find_local_model(NAME, began.model_commit) == began.model
    assert inputs_of(f"model_revision={second}", commit=began.model_commit).model_commit == second


def test_a_complete_cache_needs_no_hub(hub):
    folder = find_model(NAME)
    hub.requests.clear()
    assert find_model(NAME) == find_model(NAME, hub.first) == folder and not hub.requests


@pytest.mark.parametrize(
    ("pattern", "is_cut", "has_a_listing"),
    [
        *(
            (pattern, is_cut, has_a_listing)
            for pattern in ("model-00002-*", "*.index.json", "tokenizer.json")
            for is_cut in (False, True)
            for has_a_listing in (False, True)
        ),
        ("chat_template.jinja", False, True),
        ("chat_template.jinja", True, True),
        ("config.json", True, False),
    ],
)
def test_an_incomplete_cache_is_completed_or_offline_refused(
    hub, sharded, monkeypatch, pattern, is_cut, has_a_listing
):
    folder = find_model(NAME)
    (path,) = folder.glob(pattern)
    if is_cut:
        path.write_bytes(path.read_bytes()[:-20])
    else:
        path.resolve().unlink()
        path.unlink()
    if not has_a_listing:
        shutil.rmtree(folder.parents[1] / "trees", ignore_errors=True)
    with monkeypatch.context() as offline, pytest.raises(UserError, match=r"is incomplete.*HF_HUB_OFFLINE"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        find_model(NAME)
    hub.faults = [(429, {})]
    assert contents(find_model(NAME)) == contents(sharded) and len(hub.pauses) == 1


@pytest.mark.slow
def test_eval_takes_the_revision_but_not_that_of_another_model(hub, other_model, tmp_path):
    hub.push(other_model, "main")
    data = write_rows(tmp_path / "held.jsonl", questions(1))
    settings = {"model": NAME, "model_revision": "v1", "data": {"train": str(data), "eval": str(data)}}
    (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
    options = (
        "--config",
        config,
        f"reward.function={VOWELS}",
        "rollout.max_new_tokens=2",
        "reward.processes=1",
    )
    for model in (NAME, other_model):
        assert json.loads(Call("eval", model, *options).succeed())["tasks"] == 1
    assert [path.name for path in tmp_path.glob("cache/models*/snapshots/*")] == [hub.first]
    assert "is a folder" in Call("eval", other_model, *options, "model_revision=v1").refuse()


def use_the_hub(endpoint, cache):
    """For `prepare`, as the fork server has imported the library already."""
    constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = endpoint
    constants.HUGGINGFACE_CO_URL_TEMPLATE = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), False
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True


def test_a_run_records_its_commit_and_resumes_on_it_with_empty_caches(hub, other_model, run, tmp_path):
    for steps in (1, 2):
        on = {node: {"prepare": (use_the_hub, hub.endpoint, tmp_path / f"{node}{steps}")} for node in "ab"}
        controller = run.controller(f"model={NAME}", f"train.steps={steps}", **on["a"])
        hub.push(other_model, "main")
        succeed([controller, *(run.worker(role, **on["b"]) for role in ("generator", "reward", "trainer"))])
        assert run.folder.info().model_commit == hub.first and len(run.metrics()) == steps
    assert {path.name for path in tmp_path.glob("[ab][12]/models*/snapshots/*")} == {hub.first}
    other = run.command("train", run.config, f"model={NAME}", "model_revision=main", **on["b"])
    assert "a different model" in other.refuse()
