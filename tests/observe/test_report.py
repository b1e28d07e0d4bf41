"""The HTML report, as a browser shows it."""

import base64
import html
import re
import shutil
import subprocess
from collections import Counter
from typing import get_args

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from areal_bus.observe.report.timeline import COLOURS
from areal_bus.observe.turns import stretches
from areal_bus.records import Activity
from areal_bus.store.lines import append_rows, stored_rows
from tests.support.models import TOKENS
from tests.support.processes import Call
from tests.support.runs import Run, questions

MARKUP = "<script>document.title='run'</script><img src=x> $^$ {{ 7 * 7 }}"


def browse(page, tmp_path, *options):
    """With no name resolving, so that it can reach nothing."""
    alone = ["--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    arguments = [
        "chromium",
        "--headless",
        *alone,
        f"--user-data-dir={tmp_path}/browser",
        *options,
        page.as_uri(),
    ]
    return subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=120).stdout


def chart_text(page, title):
    """matplotlib leaves each text as a comment beside its outline."""
    drawing = base64.b64decode(re.search(f'alt="{title}[^"]*" src="[^,]*,([^"]*)', page)[1]).decode()
    return html.unescape(" ".join(re.findall("<!-- (.*) -->", drawing)))


@pytest.mark.programs("chromium")
def test_a_report_shows_the_run_and_its_text_stays_text(run, command, tmp_path, tiny_model):
    long_answers = "rollout.max_new_tokens=150", "generator.max_concurrent=12", "train.steps=8"
    secrets = "cluster.env.TOKEN=hunter2", "generator.vllm.hf_token=hunter2"
    run.finish(*long_answers, run.eval_set(questions(4)), f"data.system_prompt={MARKUP}", *secrets)
    rollouts, page = run.rollouts(), run.folder.path / "report.html"
    for row in run.metrics():
        answers = [answer["versions"] for answer in rollouts if answer["step"] == row["step"]]
        lags = Counter(str(row["step"] - 1 - version) for versions in answers for version in versions)
        assert (row["tokens_by_lag"], row["length_max"]) == (lags, max(map(len, answers)))
    spent = Counter()
    for row in stored_rows(run.folder.activity):
        spent.update(row["seconds"])
    assert {*spent, "fetching"} == COLOURS.keys() == set(get_args(Activity))  # fetching hides behind work
    assert spent["training"] == pytest.approx(sum(row["train_s"] for row in run.metrics()), rel=0.3)

    assert Call("report", run.folder.path).succeed() == f"{page}\n"
    shown = browse(
        page, tmp_path, "--dump-dom", f"--screenshot={tmp_path}/page.png", "--window-size=1100,2200"
    )
    assert re.findall(r"<img [^>]*src=\"(.{5})", shown) == ["data:"] * 9
    assert not re.search("<script|<unk>|<end>|href=|hunter2", shown) and html.escape(MARKUP, False) in shown
    stored = {tuple(spelt(row)) for row in rollouts}
    answers = re.findall(r'<pre class="answer">(.*?)</pre>', shown, re.S)
    assert len(answers) == 9
    for answer in answers:
        spans = re.findall(r'<span class="v(\d)" title="version \1">(.*?)</span>', answer)
        assert tuple((int(v), letter) for v, text in spans for letter in html.unescape(text)) in stored

    pixels = imread(tmp_path / "page.png")[..., :3]
    for colour in ("C0", COLOURS["generating"], COLOURS["training"]):
        assert np.isclose(pixels, to_rgb(colour), atol=0.01).all(-1).sum() > 200  # a legend's patch has 80

    other = Run(command, tmp_path / "_$^$ <b>", tiny_model)
    other.finish("train.lr=0.5e-3", "train.skip_steps=[2]")
    both = tmp_path / "both.html"
    Call("report", run.folder.path, other.folder.path, "--output", both).succeed()
    shown = browse(both, tmp_path, "--dump-dom")
    assert "<td>train.lr</td><td>0.001</td><td>0.0005</td>" in shown and "train.batch_size</td>" not in shown
    assert all(name in chart_text(shown, "Reward") for name in ("a run/run", "_$^$ <b>/run"))
    assert shown.count('alt="Timeline"') == 2


def spelt(row):
    for token, version in zip(row["response_ids"], row["versions"], strict=True):
        yield from ((version, letter) for letter in TOKENS[token])


def test_a_run_with_no_step_or_without_its_model_still_gets_a_report(run, tmp_path, tiny_model):
    model, page = shutil.copytree(tiny_model, tmp_path / "model"), run.folder.path / "report.html"
    controller = run.controller(f"model={model}")
    Call("stop", run.folder.path).succeed()
    controller.succeed()
    Call("report", run.folder.path).succeed()
    assert "No step has finished yet" in page.read_text()
    run.finish(f"model={model}", "train.steps=1")
    for folder in (model, run.folder.final):
        shutil.rmtree(folder)
    with run.folder.activity.open("a") as file:
        file.write('{"elapsed_s": 1')
    Call("report", run.folder.path).succeed()
    assert re.search(r'title="version 0">\[\d+\]', page.read_text())
    assert "ends in .html" in Call("report", run.folder.path, "--output", run.folder.metrics).refuse()
    assert "not a run folder" in Call("report", run.folder.path, tmp_path).refuse()


def test_the_timeline_of_a_resumed_run_goes_on_where_it_ended(run):
    run.finish("train.steps=1")
    last = stored_rows(run.folder.activity)[-1]
    append_rows(run.folder.activity, [last | {"elapsed_s": 1000}])  # as after a long evaluation
    before = len(stored_rows(run.folder.activity))
    run.finish("train.steps=2")
    resumed = stored_rows(run.folder.activity)[before:] + run.metrics()[1:]
    assert min(row["elapsed_s"] for row in resumed) > 1000


def test_a_character_that_two_versions_share_is_shown_once_and_whole():
    assert stretches(
        list("aéb".encode()), [3, 3, 4, -1], lambda ids: bytes(ids).decode(errors="replace")
    ) == [
        (3, "a"),
        (4, "é"),
        (-1, "b"),
    ]
