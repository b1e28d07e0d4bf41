"""TensorBoard and Weights & Biases, both offline."""

import glob
import html
import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from areal_bus.observe import trackers
from areal_bus.store.lines import append_rows
from tests.observe.written_runs import MARKUP, add_batch, add_evaluation, group_of, written_run
from tests.support.processes import Call, alive, until
from tests.support.runs import WORKERS, questions, succeed, write_rows

BOTH = "track.tensorboard=true", "track.wandb=trials"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))


def in_tensorboard(run, name):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    return sorted(
        (event.step, value.tensor.float_val[0] if value.tensor.float_val else value.simple_value)
        for file in (run.folder.trackers / "tensorboard").iterdir()
        for event in EventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == name
    )


def wandb_records(run):
    """Its file is LevelDB's log: a header, and pieces that never cross a block of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record  # here, because it takes seconds

    for file in sorted(run.folder.trackers.glob("wandb/offline-run-*/*.wandb")):
        data, at, record = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            at += left if (left := -at % 32768) < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""


def in_wandb(run, name):
    rows = (
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(run)
    )
    return sorted((row["step"], row[name]) for row in rows if name in row)


def tables_in_tensorboard(run, name, as_markdown=True):
    """By step, as the Text tab's server sends them to a browser."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    tables = []
    for file in (run.folder.trackers / "tensorboard").iterdir():
        for event in EventFileLoader(str(file)).Load():
            for value in (value for value in event.summary.value if value.tag == name):
                assert value.metadata.plugin_data.plugin_name == "text"
                page = text_array_to_html(make_ndarray(value.tensor), as_markdown)
                rows = [re.findall("(?s)<td><p>(.*?)</p></td>", row) for row in page.split("<tr>")[2:]]
                cells = [[cell.replace("<br>", "\n") for cell in row] for row in rows]
                assert "<" not in f"{cells}"
                shown = [[html.unescape(cell).replace("\xa0", " ") for cell in row] for row in cells]
                tables.append((event.step, shown))
    return sorted(tables)


def tables_in_wandb(run, name):
    tables = []
    for record in wandb_records(run):
        items = {tuple(item.nested_key) or (item.key,): item.value_json for item in record.history.item}
        if (name, "path") in items:
            (file, *_) = run.folder.trackers.glob(
                f"wandb/offline-run-*/files/{glob.escape(json.loads(items[name, 'path']))}"
            )
            table = json.loads(file.read_text())
            assert table["columns"] == ["step", "row", "source", "prompt", "response", "reward", "reason"]
            rows = [["" if cell is None else str(cell) for cell in row] for row in table["data"]]
            tables.append((int(items["step",]), rows))
    return sorted(tables)


def tracker_warnings(run):
    """A tiny model's answers are often all cut off, which is another warning."""
    return [warning for warning in run.status().warnings if "cut off" not in warning]


def test_both_trackers_get_every_step_and_evaluation_once_across_a_resume(run):
    settings = *BOTH, run.eval_set(questions(4)), "cluster.env.TOKEN=hunter2"
    for steps in (2, 4):
        run.finish(*settings, f"train.steps={steps}")
    rewards = [(row["step"], pytest.approx(row["reward_mean"])) for row in run.metrics()]
    accuracies = [(row["step"], pytest.approx(row["accuracy"])) for row in run.evals()]
    for read in (in_tensorboard, in_wandb):
        assert read(run, "train/reward_mean") == rewards and read(run, "eval/held/accuracy") == accuracies
        assert read(run, "eval/held/reward_mean") == accuracies
    for read in (tables_in_tensorboard, tables_in_wandb):
        assert [(step, len(rows)) for step, rows in read(run, "samples/eval/held")] == [
            (0, 4),
            (2, 4),
            (4, 4),
        ]
        assert [(step, len(rows)) for step, rows in read(run, "samples/train")] == [(1, 2)]
    sent = "".join(map(str, wandb_records(run)))
    assert len(rewards) == 4 and "train.lr" in sent and "hunter2" not in sent and not tracker_warnings(run)


@pytest.mark.slow
def test_tables_keep_text_as_it_is_and_a_damaged_batch_costs_only_its_table(tmp_path, tiny_model):
    reason = f"{MARKUP}\n\n```\n    # a | b\n```\n![x](y) **c** &amp; </p>"
    settings, name = (*BOTH, f"model={tiny_model}"), "../a b: $é"
    folder = written_run(tmp_path / "run", *settings, rewards=[0] * 20, metrics=lambda _: {"reward/judge": 1})
    for step in (1, 2, 10):
        add_batch(folder, step, [group_of("why", "so", 0.5, reason, "easy")] * 20)
    folder.rollouts(1).write_bytes(b"damaged")
    groups = [group_of("one", "two", None, error="no judge"), group_of("three", "four", 1.0, reason)]
    add_evaluation(folder, 10, groups, name, **{"reward/judge": 0.25})
    for tracker in ("tensorboard", "wandb", "tensorboard"):  # not in this process: wandb replaces sys.exit
        program = sys.executable, "-X", "importtime", "-m", trackers.__name__, tracker, folder.path
        said = subprocess.run(program, input="", capture_output=True, text=True, check=True).stderr
        assert "torch._C" not in said and "PyTorch was not found" not in said
    run = SimpleNamespace(folder=folder)
    trained = [["10", str(row), "easy", "why", "so", "0.5", reason] for row in range(16)]
    held = [
        ["10", "0", "", "one", "two", "", "error: no judge"],
        ["10", "1", "", "three", "four", "1.0", reason],
    ]
    for read in (tables_in_tensorboard, partial(tables_in_tensorboard, as_markdown=False), tables_in_wandb):
        assert read(run, "samples/train") == [(10, trained)]
        assert read(run, "samples/eval/%2E.%2Fa%20b%3A%20%24é") == [(10, held)]
    for read in (in_tensorboard, in_wandb):
        assert read(run, "reward/judge") == [(step, 1) for step in range(1, 21)]
        assert read(run, f"eval/{name}/reward/judge") == [(10, 0.25)]


def test_numbers_go_before_any_table_and_a_table_that_fails_or_is_cut_short_costs_none(tmp_path, monkeypatch):
    folder, sent = written_run(tmp_path / "run", *BOTH, rewards=[0] * 20), []

    def table(_, step, eval_set):
        if step == 1:
            append_rows(folder.metrics, [{"step": 21}])
            raise KeyError("a tokenizer that this transformers cannot read")
        if step == 20 and "killed" not in sent:
            sent.append("killed")
            raise SystemExit
        return [step]

    tracker = SimpleNamespace(
        log=lambda step, _: sent.append(step),
        log_table=lambda step, *_: sent.append(f"table {step}"),
        close=lambda: None,
    )
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda _: tracker)
    monkeypatch.setattr(trackers.SampleTables, "table", table)
    with Path(os.devnull).open() as closed:
        monkeypatch.setattr(sys, "stdin", closed)
        with pytest.raises(SystemExit):
            trackers.copy_metrics("wandb", folder)
        trackers.copy_metrics("wandb", folder)
    assert sent == [*range(1, 22), "table 10", "killed", "table 20"]


def be_impatient():
    from areal_bus.observe import tracking

    tracking.CATCH_UP_S = 1


def test_a_tracker_that_raises_or_freezes_never_stops_the_run(run):
    run.folder.trackers.mkdir(parents=True)
    (run.folder.trackers / "tensorboard").write_text("a file, where its folder should be")
    controller = run.controller(*BOTH, prepare=(be_impatient,))
    frozen = until(lambda: [child for child in alive(controller.descendants()) if "wandb" in child.cmdline()])
    frozen[0].send_signal(signal.SIGSTOP)
    controller.wait_for_log("the tensorboard tracker failed")
    succeed([controller, *map(run.worker, WORKERS)])
    assert len(run.metrics()) == 3
    warnings = tracker_warnings(run)
    assert "the tensorboard tracker failed" in warnings[0] and "had not caught up" in warnings[1]
    until(lambda: not alive(frozen))


def retry_soon():
    from areal_bus.observe import tracking

    tracking._FIRST_PAUSE_S = 0.5


def test_a_tracker_that_recovers_misses_nothing(run):
    write_rows(run.data, questions(40, grading="slow"))  # which leaves the cores to the tracker
    run.folder.trackers.mkdir(parents=True)
    (obstacle := run.folder.trackers / "tensorboard").write_text("a file, where its folder should be")
    controller = run.controller("track.tensorboard=true", "train.steps=9999", prepare=(retry_soon,))
    controller.wait_for_log("tensorboard.log")
    assert tracker_warnings(run)
    obstacle.unlink()
    workers = list(map(run.worker, WORKERS))
    until(lambda: not tracker_warnings(run))
    Call("stop", run.folder.path).succeed()
    succeed([controller, *workers])
    steps = [row["step"] for row in run.metrics()]
    assert (
        steps
        and [step for step, _ in in_tensorboard(run, "train/loss")] == steps
        and not tracker_warnings(run)
    )


def uninstall_wandb():
    sys.modules["wandb"] = None


def test_a_tracker_that_is_not_installed_is_named_before_and_during_the_run(run, command):
    advice, without = "pip install wandb", {"prepare": (uninstall_wandb,)}
    assert advice in command("check", run.config, *BOTH, **without).succeed()
    succeed([run.controller(*BOTH, **without), *map(run.worker, WORKERS)])
    (warning,) = tracker_warnings(run)
    assert advice in warning and len(in_tensorboard(run, "train/loss")) == 3
