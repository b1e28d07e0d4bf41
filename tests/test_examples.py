"""The tutorial's commands and the files in examples/, run as they are written, with the tiny model."""

import json
import re
import runpy
import shlex
import shutil
import statistics
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from areal_bus import load_config
from areal_bus.data.dataset import DataSet
from areal_bus.events import Generate, Score
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from tests.support.chats import ChatModel
from tests.support.endpoints import END, ScriptedEngine
from tests.support.forking import fork_roles
from tests.support.models import make_tokenizer
from tests.support.runs import read_rows
from tests.support.warm_python import warm_python

ROOT = Path(__file__).parents[1]
EXAMPLES, TUTORIAL = ROOT / "examples", ROOT / "docs/tutorial.md"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


def commands(page, program):
    """The arguments of each of the page's shell commands that starts with this program."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def score(ids, task):
    text = make_tokenizer().decode([token for token in ids if token > 1])  # without an end token
    return example("reward.py", "number_and_unit")(text, **task)


def stored_answers(command, folder):
    """Each with its task."""
    tasks = read_rows((EXAMPLES / "questions.jsonl").read_text())
    return [(row, tasks[row["row"]]) for row in read_rows(command("rollouts", folder).succeed())]


@pytest.fixture
def clone(tmp_path, tiny_model):
    """A working folder with the examples, in which the real model's name leads to the tiny model."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    model = tmp_path / yaml.safe_load((EXAMPLES / "units.yaml").read_text())["model"]
    model.parent.mkdir()
    model.symlink_to(tiny_model)
    return tmp_path


@pytest.mark.parametrize(
    ("page", "language", "file"),
    [
        ("tutorial.md", "json", "questions.jsonl"),
        ("tutorial.md", "python", "reward.py"),
        ("tutorial.md", "yaml", "units.yaml"),
        ("workflows.md", "python", "workflow.py"),
        ("algorithms.md", "python", "advantage.py"),
    ],
)
def test_a_page_quotes_an_example_as_it_is(page, language, file):
    assert blocks(ROOT / "docs" / page, language)[0] in (EXAMPLES / file).read_text()


@pytest.mark.parametrize(
    ("files", "sizes"),
    [
        (("questions.jsonl", "held_out.jsonl"), (64, 16)),
        (("calculator/train.jsonl", "calculator/held_out.jsonl"), (96, 48)),
    ],
)
def test_no_held_out_question_is_trained_on(files, sizes):
    train, held_out = (
        {row["question"] for row in read_rows((EXAMPLES / file).read_text())} for file in files
    )
    assert (len(train), len(held_out), train & held_out) == (*sizes, set())


def test_the_example_advantage_is_the_distance_from_each_groups_median():
    above_the_median = example("advantage.py", "above_the_median")
    assert above_the_median([[0.0, 0.25, 1.0], [0.5, 0.5]]) == [[-0.25, 0.0, 0.75], [0.0, 0.0]]


async def test_the_calculator_example_trains_on_a_call_and_grades_the_reply_to_its_result(tmp_path):
    with chdir(ROOT):
        longer = [
            "rollout.max_prompt_tokens=2000",
            "rollout.max_new_tokens=400",
            "rollout.max_turn_tokens=99",
        ]
        config = load_config("examples/calculator/config.yaml", longer)  # a token is a letter here
        task = DataSet(config.data.train, config)[0]
    row, model = json.loads(task.columns_json), ChatModel(tmp_path)
    a, b = map(int, re.findall(r"\d+", row["question"]))
    call = f'<tool_call>{{"name": "multiply", "arguments": {{"a": {a}, "b": {b}}}}}</tool_call>'

    async def grade(request):
        return Score(key=request.key, reward=float(request.response == "Done."))

    engine, workflow = (
        ScriptedEngine(model, [call, "Done."]),
        example("calculator/workflow.py", "with_a_calculator"),
    )
    services = RolloutServices(config, engine, model.chat(), workflow, 4000, grade)
    (answer,) = (
        await roll_out(services, Generate(lease="g0", task=task, answers=1, evaluation=False))
    ).group.answers
    assert (answer.reward, answer.branches) == (1, [])
    assert model.tokenizer.decode(answer.ids[answer.versions == 0]) == f"{call}{END}Done.{END}"
    assert f"<tool_response>\n{row['answer']}\n" in model.tokenizer.decode(answer.ids)


@pytest.mark.slow
def test_the_tutorial_leads_from_questions_to_a_trained_model(clone, command, tiny_model, capsys):
    started = {}
    for arguments in commands(TUTORIAL, "areal-bus"):
        started[arguments[0]] = command(*arguments, prepare=(fork_roles,))
        if arguments[0] != "train":  # which the next command watches, as if from another terminal
            started[arguments[0]].succeed()
        if arguments[0] == "status":
            started["train"].succeed()
    assert list(started) == ["data", "grade", "check", "train", "status", "report", "eval"]
    printed, shown = (
        {name: process.out for name, process in started.items()},
        "".join(blocks(TUTORIAL, "text")),
    )

    assert len(read_rows(printed["data"])) == 64 and printed["data"].splitlines()[0] in shown
    assert [row["reward"] for row in read_rows(printed["grade"])] == [1.0, 0.5, 0.1, 0.0]
    assert printed["grade"] in shown
    # The other lines depend on the machine and the model.
    checked = re.findall(r"(?m)^(?:data|overlap|reward|columns|  \w).*", printed["check"])
    assert len(checked) == 12 and all(line in shown for line in checked)
    assert "finished  step 2 of 2" in printed["status"]

    folder = clone / "runs/units"
    answers = stored_answers(command, folder)
    assert len(answers) == 2 * 2 * 8
    assert [row["reward"] for row, _ in answers] == [
        score(row["response_ids"], task) for row, task in answers
    ]
    assert any(row["reward"] for row, _ in answers)
    before, after = (load_file(model / "model.safetensors") for model in (tiny_model, folder / "final"))
    assert not all(torch.equal(before[name], after[name].float()) for name in before)
    assert "after 2 steps, on 16 held-out tasks" in printed["train"]
    assert "Sample answers" in (folder / "report.html").read_text()

    evaluation, on_the_page = json.loads(printed["eval"]), json.loads(re.search(r'{"set".*', shown)[0])
    assert evaluation.keys() == on_the_page.keys()
    assert (evaluation["tasks"], evaluation["grading_errors"]) == (16, 0)

    capsys.readouterr()
    with chdir(clone):
        exec(blocks(TUTORIAL, "python")[-1], {})
    assert capsys.readouterr().out.strip()


@pytest.mark.slow
def test_the_example_script_trains_with_the_example_workflow_and_advantage(
    clone, command, monkeypatch, capsys
):
    (arguments,) = commands(EXAMPLES / "README.md", "python")
    with warm_python() as python, chdir(clone), monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        patch.setattr(sys, "argv", arguments)
        patch.syspath_prepend(clone / "examples")
        runpy.run_path(arguments[0], run_name="__main__")
    del sys.modules["reward"]
    printed = capsys.readouterr().out

    folder = clone / "runs/from_python"
    rewards = {1: [], 2: []}
    for row, task in stored_answers(command, folder):
        ids, versions = row["response_ids"], row["versions"]
        hint_start, hint_end = versions.index(-1), len(versions) - versions[::-1].index(-1)
        assert task["hint"].rstrip(".") in make_tokenizer().decode(ids[hint_start:hint_end])
        assert row["reward"] == 0.5 * score(ids[hint_end:], task)
        rewards[row["step"]].append(row["reward"])
    assert any(rewards[1])
    means = [f"step {step}: mean reward {statistics.fmean(values):.3f}" for step, values in rewards.items()]
    assert printed.splitlines() == [*means, f"model: {folder / 'final'}"]
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    assert settings["algorithm"]["advantage"].endswith("advantage.py:above_the_median")
    assert read_rows((folder / "metrics.jsonl").read_text())[0]["grad_norm"] > 0
