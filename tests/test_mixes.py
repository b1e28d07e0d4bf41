"""Mixes through the commands, with the tiny model."""

import shutil

import pytest
import yaml

from areal_bus.cli.mix_report import mix_lines
from areal_bus.cli.try_group import chosen_task
from areal_bus.config.load import load_config
from areal_bus.controller.resuming import gather_inputs, open_run
from areal_bus.data.dataset import DataSet
from areal_bus.errors import UserError
from areal_bus.inputs import read_inputs
from areal_bus.rollout.services import open_rollout
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.store.folder import RunFolder
from tests.support.models import make_tokenizer
from tests.support.runs import questions, read_rows, write_rows
from tests.test_examples import EXAMPLES, ROOT, blocks, commands

PAGE = ROOT / "docs/mixes.md"
WORKFLOWS = """
from pathlib import Path

class Counted:
    async def __aenter__(self):
        with Path(__file__).with_name("log").open("a") as log:
            log.write("up ")

    async def __aexit__(self, *error):
        with Path(__file__).with_name("log").open("a") as log:
            log.write("down ")

    async def __call__(self, episode):
        return 1.0

first, second = Counted(), Counted()
"""


@pytest.fixture
def configure(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size in (("a", 5), ("b", 3)):
        write_rows(tmp_path / f"{name}.jsonl", questions(size, answer=1, other=2))
    data = {"train": {"a": "a.jsonl", "b": "b.jsonl"}, "eval": {"a": "a.jsonl", "rest": "b.jsonl"}}
    settings = {"model": tiny_model, "output": "run", "data": data, "rollout": {"max_new_tokens": 8}}
    return lambda *overrides: load_config(settings, overrides)


def test_the_page_quotes_the_example_as_it_is():
    assert blocks(PAGE, "yaml")[0] == (EXAMPLES / "mix/config.yaml").read_text()


def test_the_example_runs_and_resumes_with_other_weights(command, tmp_path, tiny_model, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    model = tmp_path / yaml.safe_load(blocks(PAGE, "yaml")[0])["model"]
    model.parent.mkdir()
    model.symlink_to(tiny_model)
    monkeypatch.chdir(tmp_path)
    quick = "staleness.max=0", "rollout.max_turn_tokens=4", "rollout.group_size=2", "bus.heartbeat_s=0.1"
    check, try_one, train = commands(PAGE, "areal-bus")
    checked, tried = command(*check, *quick).succeed(), command(*try_one, *quick).succeed()
    assert "source units: 28.7% of the run, which is 0.0719 epochs of its 64 tasks" in checked
    assert "its share is 0% at step 1, 50% at step 4" in checked
    assert checked.count("Give the number and its unit.") == 1
    assert "the number and its unit" in tried and "1 hour is 60 minutes" in tried

    command(*train, *quick).succeed()
    command(*train, *quick, "train.steps=6", "data.train.units.weight=9").succeed()
    folder = RunFolder(tmp_path / "runs/mix")
    shares = [row.get("source/units/share", 0) for row in read_rows(folder.metrics.read_text())]
    assert shares[:2] == [0, 0.25] and shares[3:] == [0.5, 0.75, 0.75]
    answers = read_rows(command("rollouts", folder.path).succeed())
    assert len({(row["source"], row["epoch"], row["row"]) for row in answers}) == len(answers) / 2 == 24
    units, decode = read_rows((EXAMPLES / "questions.jsonl").read_text()), make_tokenizer().decode
    for row in answers:
        is_units, prompt = row["source"] == "units", decode(row["prompt_ids"])  # it has no capitals or stops
        assert ("ry again" in decode(row["response_ids"])) == is_units
        assert ("the number and its unit" in prompt) == is_units
        assert not is_units or units[row["row"]]["question"][1:-1] in prompt
    assert [row["step"] for row in read_rows(folder.evals.read_text())] == [0, 4, 6]


def test_each_source_and_evaluation_set_is_read_with_its_own_settings(configure):
    inputs = read_inputs(
        configure("data.train.a.answer_key=other", "data.train.b.prompt_template=B {prompt}")
    )
    tasks = inputs.train_set[4], inputs.train_set[5], inputs.eval_sets["a"][0], inputs.eval_sets["rest"][0]
    assert [
        (task.source, '"answer": 2' in task.columns_json, "B what" in task.prompt_json) for task in tasks
    ] == [
        ("a", True, False),
        ("b", False, True),
        ("a", True, False),
        ("", False, False),
    ]
    assert (
        not inputs.needs_sandbox and read_inputs(configure("data.train.b.workflow=python_tool")).needs_sandbox
    )
    with pytest.raises(UserError, match=r'source b: rollout.workflow is "retyr"'):
        read_inputs(configure("data.train.b.workflow=retyr"))
    with pytest.raises(UserError, match=r"source b: .*no such file"):
        read_inputs(configure("data.train.b.reward=missing.py:f"))


def test_an_evaluation_stays_comparable_when_only_another_source_changes(configure, tmp_path):
    (tmp_path / "own.py").write_text("def f(response): return 1.0")

    def setups(*overrides):
        return list(map(read_inputs(configure(*overrides)).eval_setup, ("a", "rest")))

    assert setups("data.train.b.reward=own.py:f") == setups() == setups("data.train=a.jsonl")
    own = setups("data.train.a.reward=own.py:f")
    assert own[0] != setups()[0] and own[1] == setups()[1]


async def test_a_workflow_that_two_sources_name_is_set_up_once(configure, tmp_path):
    (tmp_path / "own.py").write_text(WORKFLOWS)
    names = {"train.a": "first", "train.b": "second", "eval.rest": "first"}
    config = configure(*(f"data.{key}.workflow=own.py:{name}" for key, name in names.items()))
    async with open_rollout(config, Watchdog(config)) as rollout:
        assert rollout.workflows["a"] is rollout.workflows["eval/rest"] is not rollout.workflows["b"]
    assert (tmp_path / "log").read_text() == "up up down down "


def test_a_resume_takes_new_sources_and_refuses_one_whose_rows_have_changed(configure, tmp_path):
    RunFolder(tmp_path / "run").create()
    open_run(gather_inputs(configure()))
    assert len(gather_inputs(configure("data.train.a=null", "data.train.c=b.jsonl")).train_set) == 6
    for override, message in (
        ("data.train.a=b.jsonl", r"data\.train\.a had other rows\. .* a new name"),
        ("data.train.a.answer_key=other", r"a different data\.train\.a\.answer_key"),
        ("data.train=a.jsonl", r"a different data\.train\."),
    ):
        with pytest.raises(UserError, match=message):
            gather_inputs(configure(override))


def test_try_finds_a_row_by_the_number_that_a_rollout_gives_it(configure, tmp_path):
    write_rows(tmp_path / "b.jsonl", [{"question": "no reference"}, *questions(2, answer=1)])
    inputs = read_inputs(configure("data.train.b.bad_rows=skip", "data.eval=null"))
    assert "what is 1?" in chosen_task(inputs, "b", 2).prompt_json
    assert chosen_task(inputs, "b", None) == inputs.train_set[5]
    for row, message in ((0, "is skipped"), (3, r"the last task of data\.train\.b is 2")):
        with pytest.raises(UserError, match=message):
            chosen_task(inputs, "b", row)


def test_a_program_that_reads_data_train_as_one_set_is_told_that_it_is_a_mix(configure):
    config = configure()
    with pytest.raises(UserError, match=r"not a mix\. Choose one of a, b"):
        DataSet(config.data.train, config)


def test_check_names_no_reward_for_a_source_whose_responses_are_given(configure):
    supervised = configure("algorithm.preset=sft", "data.response_key=other")
    assert "reward" in next(mix_lines(read_inputs(configure())))
    assert next(mix_lines(read_inputs(supervised))).endswith("epochs of its 5 tasks")


def test_a_run_without_a_mix_cannot_go_on_with_one(configure, tmp_path):
    RunFolder(tmp_path / "run").create()
    open_run(gather_inputs(configure("data.train=a.jsonl")))
    with pytest.raises(UserError, match=r"a different data\.train\."):
        gather_inputs(configure())
