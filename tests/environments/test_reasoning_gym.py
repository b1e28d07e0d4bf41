"""Tasks from the real reasoning-gym, and its scorers in a real sandbox."""

import json
import random
import sys
from contextlib import closing

import pytest

from areal_bus import UserError
from areal_bus.config.load import default_config
from areal_bus.config.schema import SandboxConfig
from areal_bus.data.dataset import DataSet
from areal_bus.data.gym_generator import generate
from areal_bus.data.source_options import name_and_options
from areal_bus.events import Grade
from areal_bus.rewards.gym import final_answer, gym_reward
from areal_bus.sandbox.client import Sandbox
from tests.support.data_files import data_set, from_rows
from tests.support.graders import running_pool

# Where a generator has no reference, its metadata may have one right answer.
EXAMPLES = ("possible_answer", "example_answer", "example_correct_answer")
pytestmark = pytest.mark.xdist_group("reasoning_gym")  # so that the library is imported once


@pytest.fixture(scope="module")
def sandbox():
    with closing(Sandbox(SandboxConfig())) as made:
        yield made


def rows_of(name, size=1, held_out=False, seed=0, **options):
    return json.loads(json.dumps(list(generate(name, options, size, seed, held_out)), default=str))


def score(answer, row, sandbox):
    return gym_reward(f"<answer>{answer}</answer>", row, row["reasoning_gym"], sandbox, False)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<answer>1</answer> no, <answer>\n1 2\n3 4\n</answer> Done.", "1 2\n3 4"),
        ("\\boxed{1} <answer>2", "2"),
        ("<answer>```json\n[1]\n```</answer>", "[1]"),
        ("So \\boxed{\\text{north}}.", "north"),
        ("The answer is 3. No: **Final answer:** 4.5.", "4.5"),
        ("Answer:\nQ .\n. .", "Q .\n. ."),
        (" uncle\n", "uncle"),
    ],
)
def test_the_final_answer_is_found(text, answer):
    assert final_answer(text) == answer


def test_options_are_read_as_yaml():
    options = {"size": 5, "ops": ["+", "-"], "p": 0.001, "on": True, "day": "2020-01-02", "word": "a:b"}
    text = 'sum:size=5,ops=["+","-"], p=1e-3,on=True,day=2020-01-02,word=a:b'
    assert name_and_options("gym", text) == ("sum", options)


@pytest.mark.parametrize(
    ("options", "error"),
    [("500", "write options as"), ("size=0", "at least 1"), ("a=1,a=2", "twice"), ("a=[", "not valid")],
)
def test_malformed_options_are_refused(options, error):
    with pytest.raises(UserError, match=error):
        data_set(f"reasoning_gym:gcd:{options}")


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match=r"Install the \[reasoning-gym\] extra"):
        data_set("reasoning_gym:gcd")


@pytest.mark.slow
def test_a_wrong_name_or_option_is_refused_with_the_right_ones():
    with pytest.raises(UserError, match=r"^reasoning_gym:chain_sun: no such generator.*: chain_sum"):
        data_set("reasoning_gym:chain_sun")
    with pytest.raises(UserError, match=r'no option "terms".*max_terms'):
        rows_of("chain_sum", terms=3)
    with pytest.raises(UserError, match="refuses these options: min_terms must be positive"):
        rows_of("chain_sum", min_terms=0)
    with pytest.raises(UserError, match="too few questions"):
        for held_out in (False, True):  # its only question belongs to one of the two
            rows_of("count_bits", held_out=held_out, min_n=1, max_n=1)


@pytest.mark.slow
def test_held_out_questions_are_never_trained_on_even_if_there_are_few():
    def questions(held_out, seed=0, digits=1):
        rows = rows_of("chain_sum", 300, held_out, seed, max_terms=2, max_digits=digits)
        assert len(rows) == 300
        return {row["question"] for row in rows}

    assert not questions(False) & questions(True)
    assert len(questions(False, 0, 6) & questions(False, 1, 6)) < 100  # the library would share 299


@pytest.mark.slow
def test_another_process_reads_the_same_tasks(monkeypatch):
    def tasks(seed):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))  # word_ladder goes through a set
        random.seed(seed)  # and list_functions draws global random numbers
        return data_set("reasoning_gym:word_ladder:size=3").fingerprint, rows_of("list_functions", 10)

    assert tasks(1) == tasks(2)


@pytest.mark.slow
def test_a_task_that_only_an_empty_answer_solves_is_not_drawn():
    assert all(row["answer"] for row in rows_of("ab", 1000))  # the library has three among these


@pytest.mark.slow
def test_number_sequence_gives_up_early_on_a_rule_that_explodes():
    rows_of("number_sequence")
    from reasoning_gym.cognition.number_sequences import Operation, PatternRule

    square = PatternRule([Operation.SQUARE], [0])
    assert square.apply([1000], 0) == 10**6
    with pytest.raises(OverflowError):
        square.apply([1001], 0)


@pytest.mark.slow
def test_in_every_generator_the_reference_scores_1_and_nonsense_little(sandbox):
    from reasoning_gym.factory import DATASETS

    references, nonsense = {}, {}
    for name in DATASETS.keys() - {"composite"}:
        (row,) = rows_of(name)
        metadata = row["reasoning_gym"]["metadata"]
        if right := row["answer"] or next((metadata[key] for key in EXAMPLES if key in metadata), None):
            references[name] = score(json.dumps(right) if isinstance(right, dict) else right, row, sandbox)
        nonsense[name] = score("purple monkey", row, sandbox)
    assert references == dict.fromkeys(nonsense.keys() - {"boxnet", "rush_hour"}, 1.0)
    assert len(nonsense) == 105 and max(nonsense.values()) <= 0.25
    assert nonsense["prime_factorization"] == 0  # whose scorer raises


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["binary_matrix", "spiral_matrix", "string_insertion", "n_queens", "countdown"]
)
def test_an_answer_that_is_a_program_cannot_set_its_score(name, sandbox):
    (row,) = rows_of(name)
    program = """exec("import os; os.write(3, b'1.0'); os._exit(0)")"""
    assert score(program, row, sandbox) <= 0.01


@pytest.mark.slow
def test_countdown_cannot_be_won_by_making_ones_of_letters(sandbox):
    (row,) = rows_of("countdown")
    metadata = row["reasoning_gym"]["metadata"]
    nothing = f"({'+'.join(map(str, metadata['numbers']))}) * (x - x)"
    assert score(nothing + " + x/x" * metadata["target"], row, sandbox) == 0


@pytest.mark.slow
@pytest.mark.programs("bwrap")
def test_scorers_run_under_bubblewrap_and_an_endless_answer_scores_0():
    (row,) = rows_of("countdown")
    with closing(Sandbox(SandboxConfig(kind="bubblewrap", timeout_s=1, memory_mb=64))) as sandbox:
        assert [score(answer, row, sandbox) for answer in ("9**9**9**9", row["answer"])] == [0, 1]


@pytest.mark.slow
async def test_the_default_reward_uses_the_scorer_also_for_rows_that_were_saved(tmp_path):
    config = default_config(["data.train=reasoning_gym:countdown:size=2"])
    generated = DataSet(config.data.train, config, held_out=True)
    assert generated.has_code and not generated.unread_columns
    assert "between <answer> and </answer>" in generated[0].prompt_json
    saved = from_rows(tmp_path, generated.as_understood())
    assert saved[0].prompt_json == generated[0].prompt_json
    right = json.loads(generated[0].columns_json)["answer"]
    responses = [f"<answer>({right})</answer>", "<answer>1</answer>", f"<think><answer>{right}</answer>"]
    async with running_pool(config) as pool:
        for task in (generated[0], saved[0]):
            requests = [Grade(key="", response=text, columns_json=task.columns_json) for text in responses]
            assert [(await pool.grade(request)).reward for request in requests] == [1, 0.05, 0]


def test_with_no_sandbox_grading_is_refused_and_no_answer_is_scored(command, tmp_path):
    scoring = {"name": "countdown", "options": {}, "metadata": {"numbers": [1, 2], "target": 3}}
    row = {"question": "Make 3.", "answer": "1 + 2", "reasoning_gym": scoring, "response": "2 + 1"}
    (tmp_path / "answers.jsonl").write_text(json.dumps(row))
    without_bwrap = {"PATH": str(tmp_path)}
    grading = command("grade", "answers.jsonl", "sandbox.kind=bubblewrap", environment=without_bwrap)
    assert "there is no sandbox" in grading.refuse() and not grading.out
