"""A report on several runs: what differs, and seeds as a mean with its spread."""

import html
import re
import statistics

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from areal_bus.observe.report import charts
from areal_bus.observe.report.curves import Curve, band
from areal_bus.observe.report.runs import read_runs
from areal_bus.observe.report.summary import seeds_summary
from areal_bus.observe.report.variants import compare
from areal_bus.store.folder import Parent
from tests.observe.test_report import chart_text
from tests.observe.written_runs import written_run
from tests.support.forking import fork_roles
from tests.support.runs import read_rows
from tests.test_examples import ROOT, clone, commands  # noqa: F401


def compared(*folders):
    return compare(read_runs(folders))


def members(comparison):
    return {variant.label: [run.name for run in variant.runs] for variant in comparison.variants}


@pytest.mark.slow
def test_the_pages_commands_compare_two_learning_rates(clone, command):  # noqa: F811
    for arguments in commands(ROOT / "docs/comparing.md", "areal-bus"):
        command(*arguments, prepare=(fork_roles,)).succeed()
    page = html.unescape((clone / "rates.html").read_text())
    for name, label in (("low", "train.lr=1e-05"), ("high", "train.lr=4e-05")):
        lines = [read_rows((clone / f"runs/{name}-{seed}/eval.jsonl").read_text()) for seed in (0, 1)]
        last = [rows[-1]["accuracy"] for rows in lines]
        row = re.search(f"(?s)<tr><td>{label}</td><td>2 seeds</td>.*?</tr>", page)[0]
        assert f"{statistics.mean(last):.3f} ± {statistics.stdev(last):.3f} at step 2" in row
        assert f"{label} (2 seeds)" in chart_text(page, "Held-out accuracy against time")
    table = re.search('(?s)id="settings".*?</table>', page)[0]
    assert re.findall("<tr><td>(.*?)</td>", table) == ["seed", "train.lr"]
    assert page.count("<h2>Before and after") == 4


def test_runs_that_differ_in_nothing_that_they_learn_by_are_seeds(tmp_path):
    a = written_run(tmp_path / "a", "seed=0")
    b = written_run(tmp_path / "b", "seed=1", "train.steps=7", "eval.every=3", "keep.rollouts=all")
    c = written_run(tmp_path / "c", "seed=0", "train.lr=0.1")
    found = compared(a, c, b, a)
    assert members(found) == {"train.lr=1e-06": ["a", "b"], "c: train.lr=0.1": ["c"]}
    assert found.settings == {
        "seed": ["0, 1", "0"],
        "eval.every": ["10, 3", "10"],
        "train.steps": ["100, 7", "100"],
        "train.lr": ["1e-06", "0.1"],
        "keep.rollouts": ['20, "all"', "20"],
    }


@pytest.mark.parametrize(
    ("overrides", "info", "label"),
    [
        (["seed=1", "train.steps=7"], {}, "b: train.steps=7"),
        (["seed=1", "cluster.nodes=2"], {}, "b: cluster.nodes=2"),
        (["seed=1", "data.train=/data/more/train.jsonl"], {}, "b: data.train=more/train.jsonl"),
        (["seed=1"], {"data_fingerprint": "edited"}, "b: training tasks (hash)=edited"),
        (["seed=1"], {"code_fingerprints": {"reward": "new"}}, "b: reward's code (hash)=new"),
        (["seed=1"], {"teacher_fingerprint": "new"}, "b: teacher's weights (hash)=new"),
        (["seed=1"], {"parent": Parent(path="/gone", id="a", step=1)}, "b: branch at step=1"),
        ([], {}, "b"),
    ],
)
def test_other_runs_are_never_averaged(tmp_path, overrides, info, label):
    hashes = {"code_fingerprints": {"reward": "old"}, "teacher_fingerprint": "old"}
    a = written_run(tmp_path / "a", "train.lr_decay=linear", **hashes)
    b = written_run(tmp_path / "b", "train.lr_decay=linear", *overrides, **info)
    assert list(members(compared(a, b)).items())[1:] == [(label, ["b"])]


def test_a_run_of_an_earlier_release_does_not_differ_by_what_it_lacks(tmp_path):
    old, new = written_run(tmp_path / "old"), written_run(tmp_path / "new", "seed=1")
    stored = yaml.safe_load(old.config.read_text())
    del (
        stored["teacher"],
        stored["rollout"]["top_p"],
        stored["reward"]["judge"],
        stored["keep"]["evaluations"],
    )
    old.config.write_text(yaml.safe_dump(stored))
    found = compared(old, new)
    assert list(members(found).values()) == [["old", "new"]] and list(found.settings) == ["seed"]


def test_a_mix_differs_by_the_one_weight_and_labels_stay_distinct(tmp_path):
    mix = "data.train={easy: {path: /a.jsonl, weight: %d}, hard: /b.jsonl}"
    found = compared(*(written_run(tmp_path / f"w{weight}", mix % weight) for weight in (1, 3)))
    assert list(found.settings) == ["data.train.easy.weight"]
    runs = [
        written_run(tmp_path / f"{start}{seed}", f"seed={seed}", f"data.system_prompt={start} {'same ' * 9}")
        for start in "ab"
        for seed in (0, 1)
    ]
    assert [label.split(":")[0] for label in members(compared(*runs))] == ["a0 to a1", "b0 to b1"]


def test_no_secret_is_among_the_differences(tmp_path):
    secrets = [
        "cluster.env.TOKEN=hunter2",
        "generator.vllm.hf_token=hunter2",
        "data.chat_template_args={api_key: hunter2, eos_token: kept}",
        "rollout.command=[env, OPENAI_API_KEY=hunter2, agent, --api-key, hunter2, --token=hunter2, "
        "--max-tokens, kept, 'http://me:hunter2@localhost/kept?access_token=hunter2']",
    ]
    found = compared(written_run(tmp_path / "a"), written_run(tmp_path / "b", *secrets))
    assert "hunter2" not in f"{found}" and f"{found.settings}".count("kept") == 3


def test_seeds_of_different_lengths_are_summed_up_at_steps_that_all_reached(tmp_path):
    short = written_run(tmp_path / "a", rewards=[0.1] * 4, accuracies={0: 0.1, 2: 0.2, 4: 0.3})
    rewards, accuracies = [0.3] * 4 + [1.0] * 2, {0: 0.1, 1: 0.9, 2: 0.4, 6: 0.7}
    long = written_run(tmp_path / "b", "seed=1", rewards=rewards, step_s=2, accuracies=accuracies)
    (variant,) = compared(short, long, written_run(tmp_path / "c", "seed=1", rewards=[])).variants
    assert seeds_summary(variant) == {
        "Seeds": "3 runs of 2 seeds",
        "Steps that all reached": "4 (2 seeds)",
        "Seconds to there": "6.0 ± 2.8",
        "Reward, last 5 of those steps": "0.200 ± 0.141",
        "Accuracy on held": "0.100 ± 0.000 at step 0 (2 seeds)\n0.300 ± 0.141 at step 2 (2 seeds)\n"
        "0.500 ± 0.283 at each seed's last\nevaluation, steps 4 to 6 (2 seeds)",
    }


def test_the_chart_has_the_mean_and_its_band_against_steps_and_seconds(tmp_path, monkeypatch):
    short = written_run(tmp_path / "a", rewards=[0] * 4, accuracies={0: 0.0, 4: 0.4})
    long = written_run(tmp_path / "b", "seed=1", rewards=[0] * 6, step_s=2, accuracies={0: 0, 3: 0.9, 6: 0.9})
    monkeypatch.setattr(charts, "as_image", lambda figure, kind: figure.axes[0])
    drawn = {
        chart.title: chart.image for chart in next(charts.sections(compared(short, long).variants)).charts
    }
    for title, unit, mean, highest in (
        ("Held-out accuracy", "step", [(0, 0), (3, 0.6), (4, 0.65)], 0.6 + statistics.stdev([0.3, 0.9])),
        ("Held-out accuracy against time", "seconds", [(0, 0), (4, 0.5)], 0.5 + statistics.stdev([0.4, 0.6])),
    ):
        axes = drawn[title]
        ((line,), (label,)) = axes.get_legend_handles_labels()
        assert (axes.get_xlabel(), label.strip()) == (unit, "held (2 seeds)")
        assert line.get_xydata() == pytest.approx(np.array(mean))
        assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(highest)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.sets(st.integers(0, 30), min_size=1), min_size=2, max_size=5))
def test_parallel_lines_keep_their_mean_and_spread_wherever_each_was_measured(steps_by_seed):
    positions = [np.array(sorted(steps), float) for steps in steps_by_seed]
    found = band([Curve(steps, 2 * steps + offset) for offset, steps in enumerate(positions)])
    offsets = range(len(positions))
    covered = [
        step
        for step in sorted(set.union(*steps_by_seed))
        if all(min(steps) <= step <= max(steps) for steps in steps_by_seed)
    ]
    assert found.positions.tolist() == covered
    assert np.allclose(found.mean, 2 * found.positions + statistics.mean(offsets))
    assert np.allclose(found.deviation, statistics.stdev(offsets))
