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

from areal_bus.observe.report import charts
from areal_bus.observe.report.plots import source_plots
from areal_bus.observe.report.runs import read_runs
from areal_bus.observe.report.timeline import COLOURS
from areal_bus.observe.report.variants import compare
from areal_bus.observe.turns import stretches
from areal_bus.records import Activity
from areal_bus.store.lines import append_rows, stored_rows
from tests.observe.written_runs import MARKUP, add_batch, add_evaluation, group_of, written_run
from tests.support.models import TOKENS
from tests.support.processes import Call
from tests.support.runs import Run, questions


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
    unseen = "fetching", "scoring", "awaiting_teacher"  # fetching hides behind work, and there is no teacher
    assert {*spent, *unseen} == COLOURS.keys() == set(get_args(Activity))
    assert spent["training"] == pytest.approx(sum(row["train_s"] for row in run.metrics()), rel=0.3)

    assert Call("report", run.folder.path).succeed() == f"{page}\n"
    shown = browse(
        page, tmp_path, "--dump-dom", f"--screenshot={tmp_path}/page.png", "--window-size=1100,2600"
    )
    assert re.findall(r"<img [^>]*src=\"(.{5})", shown) == ["data:"] * 10
    assert not re.search("<script|<unk>|<end>|href=|hunter2", shown) and html.escape(MARKUP, False) in shown
    stored = {tuple(spelt(row)) for row in rollouts}
    answers = re.findall(r'<pre class="answer">(.*?)</pre>', shown.partition("Sample answers")[2], re.S)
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
    for folder in (model, run.folder.final, run.folder.path / "weights"):  # each has the tokenizer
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


def page_of(folder):
    Call("report", folder.path).succeed()
    return (folder.path / "report.html").read_text()


def titles(page):
    return [html.unescape(title) for title in re.findall("<figcaption>(.*?)</figcaption>", page)]


@pytest.mark.slow
def test_a_held_out_task_is_shown_before_and_after_with_reasons_and_sources(tmp_path, tiny_model):
    folder = written_run(tmp_path / "run", f"model={tiny_model}")
    add_evaluation(folder, 0, [group_of("one", "other setup", 0.0)], setup="earlier")
    for step, scores in ((1, [1, 1, 0, 0]), (2, [1, 1, 1, 1]), (3, [1, 0, 1, 1])):
        tasks = [
            group_of(f"task {row}", f"reply {step} {row}", float(score), f"why {step} {row} {MARKUP}", MARKUP)
            for row, score in enumerate(scores)
        ]
        failed = group_of("task", "", None, error="no judge")
        add_evaluation(folder, step, [*tasks, failed], name="held")
    add_batch(folder, 1, [group_of("trained", "reply", 0.5, f"because {MARKUP}", "easy")])
    page = page_of(folder)
    assert "<script" not in page and "<img src=x" not in page
    pair, trained = html.unescape(page).partition("Before and after")[2].split("Sample answers")
    assert "Of 4 held-out tasks, the score rose on 2 and fell on 1" in pair and f"source {MARKUP}" in pair
    shown = re.findall(r"Before: step \d|After: step \d|reward \d|reply \d \d|why \d \d", pair)
    assert shown == [
        *("Before: step 1", "reward 1", "reply 1 1", "why 1 1"),
        *("After: step 3", "reward 0", "reply 3 1", "why 3 1"),
    ]
    assert "source easy" in trained and f"because {MARKUP}" in trained


@pytest.mark.slow
def test_each_figure_and_source_has_a_curve_and_their_names_stay_text(tmp_path):
    def metrics(step):
        late = {"source/_$^$/reward_mean": None, "source/_$^$/share": 0.5} if step == 2 else {}
        early = {"source/easy/reward_mean": 1, "source/easy/share": 0.5, "source/easy/dropped": 0}
        return {f"reward/{MARKUP}": step, "teacher_kl": 0.25} | early | late

    folder = written_run(tmp_path / "run", rewards=[0, 1], metrics=metrics)
    add_evaluation(folder, 0, **{"reward_mean": 0.7, "reward/judge": 0.1})
    page = page_of(folder)
    assert "<script" not in page and "KL from the teacher" in titles(page)
    assert titles(page)[-5:] == [
        *("Held-out reward", f"reward/{MARKUP}", "Held-out reward/judge"),
        *("reward_mean by source", "share by source"),
    ]
    assert all(name in chart_text(page, "share by source") for name in ("easy", "_$^$"))
    runs = read_runs([folder])
    share = next(plot for plot in source_plots(runs) if plot.title.startswith("share"))
    assert share.lines["_$^$"].read(runs[0]).values.tolist() == [0, 0.5]


def test_a_source_has_the_same_colour_in_every_chart(tmp_path):
    figures = {"source/a/share": 0.5, "source/b/share": 0.5, "source/b/reward/judge": 1}
    variants = compare(runs := read_runs([written_run(tmp_path / "run", metrics=lambda _: figures)])).variants
    drawn = {plot.title: series for plot, series in charts._with_series(source_plots(runs), variants)}
    assert {title: [(line.label, line.colour) for line in series] for title, series in drawn.items()} == {
        "share by source": [(" a", 0), (" b", 1)],
        "reward/judge by source": [(" b", 1)],
    }


@pytest.mark.slow
def test_a_supervised_run_shows_its_loss_and_no_reward_or_lag(tmp_path, tiny_model):
    nothing = dict.fromkeys(["entropy", "staleness_max", "tokens_by_lag"])
    settings = "algorithm.preset=sft", f"model={tiny_model}"
    folder = written_run(tmp_path / "run", *settings, rewards=[None, None], metrics=lambda step: nothing)
    for step, loss in ((0, 3.0), (2, 2.0)):
        add_evaluation(folder, step, accuracy=None, stderr=None, loss=loss)
    add_batch(folder, 1, [group_of("question", "shown", 0.0, ungraded=True)])
    page = page_of(folder)
    assert titles(page)[:2] == ["Loss", "Held-out loss"] and "<td>0.750</td><td>3.000 → 2.000</td>" in page
    text = re.sub('src="[^"]*"', "", page.partition("<body>")[2].partition("<h2>Settings")[0])
    assert "not graded" in text and not re.search(r"(?i)reward|accuracy|\blag\b|None|nan", text)
