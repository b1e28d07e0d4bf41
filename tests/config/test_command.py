"""The settings of `rollout.command`, and what is refused before a run starts."""

import os
import sys
from pathlib import Path

import pytest

from areal_bus.config.command import find_program, script_of
from areal_bus.config.load import default_config
from areal_bus.errors import UserError
from areal_bus.inputs import read_inputs
from tests.support.processes import Call
from tests.support.runs import questions, write_rows


@pytest.fixture
def inputs(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text("import helper")
    Path("helper.py").touch()

    def read(*settings, **columns):
        data = write_rows(tmp_path / "rows.jsonl", questions(2, answer="1", **columns))
        return read_inputs(
            default_config([f"model={tiny_model}", f"data.train={data}", f"data.eval={data}", *settings])
        )

    return read


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("python 'my agent.py' --say \"a|b\" '$x'", ["python", "my agent.py", "--say", "a|b", "$x"]),
        (
            "[agent, --top, 0.10, --tools, on, '', a b]",
            ["agent", "--top", "0.10", "--tools", "on", "", "a b"],
        ),
        ("python ~/agent.py", ["python", f"{Path.home()}/agent.py"]),
    ],
)
def test_a_command_is_a_line_or_a_list_of_words_as_typed(given, words):
    assert default_config([f"rollout.command={given}"]).rollout.command == words


def test_one_stop_string_needs_no_list():
    assert default_config(["rollout.stop=</answer>"]).rollout.stop == ["</answer>"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["rollout.command=python agent.py | tail -1"], "no shell runs it, so '|' would have no effect"),
        (["rollout.command=DEBUG=1 python agent.py"], "no shell runs it"),
        (['rollout.command=python agent.py "$HOME"'], "no shell runs it"),
        (["rollout.command=python 'agent.py"], "closing quotation"),
        (["rollout.command=[]"], "should start with a program"),
        (["rollout.command=python agent.py", "rollout.workflow=retry"], "both say how an episode runs"),
        (["rollout.command=pyhton agent.py"], 'no program "pyhton" on PATH'),
        (["rollout.command=[python agent.py]"], "each word as an item of its own"),
        (["rollout.command=./agent.py"], "make it executable"),
        (["rollout.command=python agnet.py"], "agnet.py: no such file"),
        (["rollout.command=python agent.py", "rollout.command_folder=absent"], "absent: no such folder"),
    ],
)
def test_a_command_that_could_not_run_is_refused(inputs, settings, reason):
    with pytest.raises(UserError) as refusal:
        inputs(*settings)
    assert reason in str(refusal.value)


def test_a_column_is_not_replaced_by_the_scratch_folder(inputs):
    with pytest.raises(UserError, match="Rename that column"):
        inputs("rollout.command=python agent.py", scratch="notes")


def test_python_is_our_own_unless_another_environment_is_activated(tmp_path, monkeypatch):
    (tmp_path / "python").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}/bin")
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    assert Path(find_program(["python"], tmp_path)).parent == Path(sys.executable).parent
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path))
    assert Path(find_program(["python"], tmp_path)).parent == tmp_path


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python -u a.py --log b.py", "a.py"),
        ("uv run a.py", "a.py"),
        ("./agent --fast", "agent"),
        ("python -m agents.py", None),
        ("docker run image python a.py", None),
    ],
)
def test_only_a_file_that_is_surely_the_agents_is_taken_for_it(line, script):
    assert script_of(line.split(), Path("/work")) == (script and Path("/work", script))


def test_evaluations_are_comparable_only_with_the_same_agent_and_stop_strings(inputs):
    agent = "rollout.command=python agent.py"
    variants = ["seed=1", agent, f"{agent} --hard", "rollout.stop=x", "rollout.untrained_models=x"]
    setups = [inputs(setting).eval_setup("eval") for setting in variants]
    assert inputs(agent, "rollout.command_concurrency=3").eval_setup("eval") == setups[1]
    Path("helper.py").write_text("edited = True")
    assert len({*setups, inputs(agent).eval_setup("eval")}) == 6


@pytest.mark.slow
def test_check_says_that_a_command_is_not_confined_and_accepts_a_reward_that_reads_its_files(run):
    (file := run.home / "own.py").write_text(
        "def reward(response, scratch): return len(open(scratch + '/a').read())"
    )
    write_rows(run.data, questions(3, answer="1"))
    report = Call("check", run.config, "rollout.command=cat", f"reward.function={file}:reward").succeed()
    assert "is not confined" in report and "the scratch folder is empty here" in report
    assert 'rollout.command gets "question", "messages", and not "answer"' in report
