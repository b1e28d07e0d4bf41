"""Run folders and a recording that the release wrote can still be opened, reported on and resumed.

make_runs.py says what is in each. Every test gets its own copy, in another place than they were written.
"""

import json
import re
import tarfile
from collections import Counter

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import areal_bus
from tests.release import describe
from tests.support.processes import until
from tests.support.runs import read_rows, succeed

RELEASE = json.loads(describe.SURFACE.read_text())
STATES = {"finished": "finished", "stopped": "stopped", "killed": "crashed", "lora": "stopped"}
LAST_STEP = 6
# Whether the tap sees these depends on which role is ahead.
OCCASIONAL_EVENTS = {"Revoke", "Rejoin", "TrainerWaits", "Goodbye"}
# No task is dropped after the finished run's first step. test_surface.py holds these names.
FIELDS_OF_DROPPED_TASKS = {"discarded", "error"}


@pytest.fixture
def home(tmp_path):
    """Commands start in this folder, so the configs' relative paths lead to the copy."""
    return describe.unpack(tmp_path)


@pytest.fixture
def expected(home):
    return json.loads((home / "expected.json").read_text())


def rows_in(path):
    return read_rows(path.read_text())


def cut_down(today, released):
    """Today's value without the keys that were added after the release, at any depth."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {key: cut_down(today[key], released[key]) for key in released if key in today}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(cut_down, today, released))
    return today


def assert_holds(today, released):
    assert cut_down(today, released) == released


def start_controller(command, home, name, *overrides, folder=None, **options):
    controller = command("run", "--role", "controller", "--config", f"{name}.yaml", *overrides, **options)
    info = home / "runs" / (folder or name) / "run.json"
    until(lambda: json.loads(info.read_text())["pid"] == controller.pid or not controller.running)
    assert controller.running, controller.err
    return controller


def start_workers(command):
    return [command("run", "--role", role) for role in ("generator", "reward", "trainer")]


def weights_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def logits_of(model, tokenizer):
    with torch.no_grad():
        return model(tokenizer("what is 7?", return_tensors="pt").input_ids).logits


def fields_by_event(rows):
    fields = {}
    for row in rows:
        fields.setdefault(row["event"], set()).update(row)
    return fields


def test_the_archives_are_small_and_hold_no_path_host_or_key_of_the_machine_that_made_them():
    assert sum(path.stat().st_size for path in describe.ARCHIVE.parent.glob("*.*")) < 2_000_000
    files = {}
    for path in (describe.ARCHIVE, describe.REREAD_ARCHIVE):
        with tarfile.open(path) as archive:
            assert {(member.uid, member.uname) for member in archive} == {(0, "")}
            files |= {
                member.name: archive.extractfile(member).read() for member in archive if member.isfile()
            }
    assert not [name for name in files if re.search(r"\bkey\b", name)]
    everything = b"\n".join(files.values())
    assert set(re.findall(rb"(?<![\w./<-])/([a-zA-Z]{3,})/[\w.-]{2,}", everything)) == {b"srv"}
    assert set(re.findall(rb"(?:generator|reward|trainer)-([\w.-]+?)-\d+-\w{8}", everything)) == {b"example"}
    assert set(re.findall(rb'"host": ?"([^"]*)"', everything)) == {b"example", b"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_status_and_rollouts_show_what_the_release_showed(name, command, expected):
    released = expected["runs"][name]
    status, rollouts = command("status", f"runs/{name}", "--json"), command("rollouts", f"runs/{name}")
    del released["status"]["output"]  # the folder has moved
    assert released["status"]["state"] == STATES[name]
    assert_holds(json.loads(status.succeed()), released["status"])
    assert {row["fate"] for row in released["rollouts"]} == {"trained", "prompt_too_long", "grading_failed"}
    assert_holds(read_rows(rollouts.succeed()), released["rollouts"])


@pytest.mark.slow
def test_a_report_has_the_figures_and_answers_of_each_run(command, home):
    command("report", *(f"runs/{name}" for name in STATES), "--output", "all.html").succeed()
    page = (home / "all.html").read_text()
    for name, state in STATES.items():
        figures = re.search(rf"<tr><td>{name}</td>.*</tr>", page)[0]
        rewards = [row["reward_mean"] for row in rows_in(home / "runs" / name / "metrics.jsonl")]
        accuracy = rows_in(home / "runs" / name / "eval.jsonl")[-1]["accuracy"]
        assert state in figures.removeprefix(f"<tr><td>{name}")
        assert f"{sum(rewards) / len(rewards):.3f}" in figures and f"{accuracy:.3f}" in figures
        assert f"Sample answers of {name}" in page and f"Where the time went in {name}" in page
    assert re.search(r"q:what is \d+\? a:", page)


@pytest.mark.slow
def test_the_recording_replays_as_it_did_under_every_event_name(command, expected):
    replay = command("tap", "recording.jsonl", "--json", "--answers", "--event", ",".join(RELEASE["events"]))
    one_group = command("tap", "recording.jsonl", "--json", "--group", "g0.0")
    as_text = command("tap", "recording.jsonl", "--event", "StepDone")
    assert_holds(read_rows(replay.succeed()), expected["replay"])
    assert_holds(read_rows(one_group.succeed()), expected["one_group"])
    assert set(re.findall(r"\bstep=(\d+)", as_text.succeed())) == {"1", "2", "3", "4"}


@pytest.mark.slow
def test_train_returns_the_result_of_the_finished_run(home, monkeypatch):
    monkeypatch.chdir(home)
    folder = home / "runs/finished"
    metrics, evaluations = rows_in(folder / "metrics.jsonl"), rows_in(folder / "eval.jsonl")
    result = areal_bus.train("finished.yaml")
    assert (result.folder, result.model) == (folder, folder / "final")
    assert (result.metrics, result.evaluations) == (metrics, evaluations)


@pytest.mark.slow
def test_the_key_is_made_where_the_environment_says(command, home):
    places = {
        "stopped": ({"XDG_CONFIG_HOME": str(home / "settings")}, home / "settings/areal-bus/key"),
        "killed": ({"AREAL_BUS_KEY_FILE": str(home / "secret")}, home / "secret"),
    }
    for name, (environment, key) in places.items():
        start_controller(command, home, name, environment=environment)
        assert key.is_file()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stopped", "killed", "lora"])
def test_an_interrupted_run_resumes_and_trains_on_the_groups_that_were_waiting(name, command, home, expected):
    folder, released = home / "runs" / name, expected["runs"][name]
    before = History(folder, released)
    succeed([start_controller(command, home, name, "keep.weights=all"), *start_workers(command)])

    rollouts = before.assert_continued(command)
    assert len(released["waiting"]) == 2
    for lease, answers in released["waiting"].items():
        trained = [row for row in rollouts if (row["lease"], row["step"]) == (lease, before.step + 1)]
        assert_holds(trained, answers)

    if name == "lora":
        import peft  # it takes seconds, which the other tests need not wait

        base = AutoModelForCausalLM.from_pretrained(home / "model")
        tokenizer = AutoTokenizer.from_pretrained(folder / "final")
        adapted = logits_of(peft.PeftModel.from_pretrained(base, folder / "final/adapter"), tokenizer)
        merged = logits_of(AutoModelForCausalLM.from_pretrained(folder / "final"), tokenizer)
        torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_finished_run_goes_on_with_the_same_names_in_its_metrics_status_and_tap(command, home, expected):
    folder = home / "runs/finished"
    before = History(folder, expected["runs"]["finished"])
    old_lines = {name: len(rows_in(folder / name)) for name in RELEASE["columns"]}
    controller = start_controller(command, home, "finished", "keep.weights=all", f"train.steps={LAST_STEP}")
    tap = command("tap", folder, "--json", "--answers")
    until(lambda: tap.out or not tap.running)
    status = json.loads(command("status", folder, "--json").succeed())
    succeed([controller, tap, *start_workers(command)])

    rollouts = before.assert_continued(command)
    assert rollouts[-1].keys() >= set(RELEASE["rollout_keys"])
    for name, columns in RELEASE["columns"].items():
        new_rows = rows_in(folder / name)[old_lines[name] :]
        assert new_rows and all(row.keys() >= set(columns) for row in new_rows), name
    assert status["state"] == "running" and status.keys() >= set(RELEASE["status_keys"])
    assert status["workers"][0].keys() >= set(RELEASE["worker_keys"])
    today, recorded = fields_by_event(read_rows(tap.out)), fields_by_event(expected["replay"])
    assert today.keys() >= recorded.keys() - OCCASIONAL_EVENTS
    for event in today.keys() & recorded.keys():
        assert today[event] >= recorded[event] - FIELDS_OF_DROPPED_TASKS, event


class History:
    """What a run folder held before it was resumed."""

    def __init__(self, folder, released):
        self.folder, self.rollouts = folder, released["rollouts"]
        self.metrics, self.evaluations = rows_in(folder / "metrics.jsonl"), rows_in(folder / "eval.jsonl")
        self.settings = yaml.safe_load((folder / "config.yaml").read_text())
        self.step = len(self.metrics)
        self.weights = weights_in(folder / "weights" / str(self.step))

    def assert_continued(self, command):
        """Returns the rollouts of the whole run."""
        status = json.loads(command("status", self.folder, "--json").succeed())
        assert (status["state"], status["version"]) == ("finished", LAST_STEP)
        rollouts = read_rows(command("rollouts", self.folder).succeed())
        self._assert_rows_were_only_added(rollouts)
        self._assert_each_task_was_trained_once(rollouts)
        self._assert_training_went_on_from_the_checkpoint()
        self._assert_the_final_model_is_the_last_version()
        return rollouts

    def _assert_rows_were_only_added(self, rollouts):
        metrics, evaluations = rows_in(self.folder / "metrics.jsonl"), rows_in(self.folder / "eval.jsonl")
        assert metrics[: self.step] == self.metrics
        assert [row["step"] for row in metrics] == list(range(1, LAST_STEP + 1))
        assert [row["elapsed_s"] for row in metrics] == sorted(row["elapsed_s"] for row in metrics)
        assert metrics[-1].keys() >= self.metrics[-1].keys()
        assert evaluations[: len(self.evaluations)] == self.evaluations
        assert [row["step"] for row in evaluations] == [0, 2, 4, 6]
        assert_holds(rollouts[: len(self.rollouts)], self.rollouts)

    def _assert_each_task_was_trained_once(self, rollouts):
        group_size, batch_size = self.settings["rollout"]["group_size"], self.settings["train"]["batch_size"]
        answers = Counter(row["row"] for row in rollouts if row["fate"] == "trained")
        dropped = {row["row"] for row in self.rollouts if row["fate"] != "trained"}
        tasks = set(range(LAST_STEP * batch_size + len(dropped))) - dropped
        assert answers == dict.fromkeys(tasks, group_size)

    def _assert_training_went_on_from_the_checkpoint(self):
        initial = weights_in(self.folder.parents[1] / "model")
        resumed = weights_in(self.folder / "weights" / str(self.step + 1))
        assert 0 < (resumed - self.weights).norm() < (resumed - initial).norm()
        if not self.settings["lora"]["rank"]:
            # An Adam that had lost its moments would move every weight by the whole learning rate.
            assert (resumed - self.weights).abs().median() < 0.8 * float(self.settings["train"]["lr"])

    def _assert_the_final_model_is_the_last_version(self):
        tokenizer = AutoTokenizer.from_pretrained(self.folder / "final")
        final, last = (
            logits_of(AutoModelForCausalLM.from_pretrained(self.folder / name), tokenizer)
            for name in ("final", f"weights/{LAST_STEP}")
        )
        torch.testing.assert_close(final, last)
