import asyncio
import json
from collections import namedtuple
from contextlib import asynccontextmanager

import pytest

from areal_bus.config.load import default_config
from areal_bus.events import Grade
from areal_bus.records import pack_ids
from areal_bus.rewards.math import math_reward
from areal_bus.rewards.pool import GraderPool
from tests.support.runs import VOWELS, questions, read_rows, write_rows

Verdict = namedtuple("Verdict", "reward error")
THEIRS = """
import asyncio

def ours(response, answer, Level): return len(response) + Level
async def later(response, **row): await asyncio.sleep(0); return len(row)
def areal(prompt, completions, prompt_ids, completion_ids, answer, **row):
    return (prompt, completions, prompt_ids, completion_ids, answer) == ("q:why", "abc", [1], [2, 3], "7")
def verl(data_source, solution_str, ground_truth, extra_info=None):
    given = data_source, solution_str, ground_truth, extra_info["index"]
    return {"score": given == ("mine", "abc", "7", 1)}
def trl(prompts, completions, level, **columns):
    return level if (prompts[0][0]["role"], completions[0][0]["content"]) == ("user", "abc") else [0]
def not_for_this_row(completions, **_): return [None]
"""
ROW = {
    "prompt": [{"role": "user", "content": "why"}],
    "answer": "7",
    "level": 4,
    "data_source": "mine",
    "extra_info": {"index": 1},
}


@asynccontextmanager
async def pool_of(**settings):
    pool = GraderPool(default_config([f"reward={json.dumps(settings)}"]), needs_sandbox=False)

    async def grade(response, **row):
        ids = {"raw_prompt_ids": pack_ids([1]), "raw_response_ids": pack_ids([2, 3])}
        score = await pool.grade(
            Grade(key="", response=response, columns_json=json.dumps(row), prompt="q:why", **ids)
        )
        return Verdict(score.reward, score.error)

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(pool.run())
        yield grade
        running.cancel()


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("9 times 6 is 54.", "54", 1),
        ("It is 54, not 55", "54", 0),
        ("So 23-4", "-4", 0),
        ("It falls to -4.", -4, 1),
        ("She earns $1,200.50 a week.", "1200.5", 1),
        ("#### 72\nCheck: 48 + 24", "48+24 = <<48+24=72>>72\n#### 72", 1),
        ("#### 1000", "So.\n#### 1,000", 1),
        ("\\boxed{25} in 3 ways", "025", 1),
        ("\\boxed{3}, no: \\boxed{4}", "4", 1),
        ("\\boxed{3}, no: \\boxed{4}", "3", 0),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("It is $\\frac{1}{2}$", 0.5, 1),
        ("\\boxed{0.00001}", 1e-5, 1),
        ("\\boxed{\\{2, 1\\}}", "\\{1,2\\}", 1),
        ("It is $2\\sqrt{2}$", "\\sqrt{8}", 1),
        ("\\boxed{7}" + "\\boxed{}" * 500, "7", 1),
        ("#### 2. Compute\n6*7=42. The answer is 42", "42", 1),
        ("#### 18 eggs, in 2 boxes\n", "18", 1),
        ("It is \N{MINUS SIGN}5", "-5", 1),
        ("It is \N{MINUS SIGN}5", "5", 0),
        ("It is 1{,}000", "1000", 1),
        ("It is 10\\,080", "10,\\!080", 1),
        ("\\boxed{silent}", "listen", 0),
        ("\\boxed{\\text{Even}}", "\\text{even}", 1),
        ("I do not know.", "0", 0),
        ("", "0", 0),
        ("Answer: 12\nI checked it 3 times.", "12", 1),
        ("**Answer:** $\\frac{3}{4}$", "0.75", 1),
        ("Answer: 3 + 4 = 7", "7", 1),
        ("Answer: x^2 + 1", "1+x^2", 1),
        ("<answer>5</answer> in 2 steps", "5", 1),
        ("So, yes.", "Yes", 1),
        ("\\boxed{2}", ["\\boxed{1}", "\\boxed{2}"], 1),
        ("\\boxed{2} and \\boxed{1}", "1, 2", 1),
        ("<think>\\boxed{4}</think>It is 5.", "5", 1),
        ("<think>\\boxed{4}</think>Done.", "4", 0),
        ("<think>It is \\boxed{4}", "4", 0),
        ("<think>a</think>4<think>or", "4", 0),
        ("\\boxed{3} or \\boxed{4}", "4", 0),
        ("\\boxed{3}\\boxed{4}", "3", 0),
        ("Try \\boxed{2}. Try \\boxed{3}. Try \\boxed{4}.", "4", 0),
        ("\\boxed{2, 3, 4}", "4", 0),
        ("It is 2, 3, or 4.", "4", 0),
        ("1 2 3 4", "4", 0),
        ("Answer: 4 or 5", "4", 0),
        ("#### 3, 4", "3", 0),
        ("#### 2\n#### 3\n#### 4", "4", 0),
        ("Even or odd", "odd", 0),
        ("\\boxed{0}", "$(-\\infty, 0) \\cup\\{1\\}$.", 0),
        ("\\boxed{(x+1)^2}", "x^2+2x+1", 1),
        ("\\boxed{10\\%}", "10", 1),
        ("**Final Answer:**\n\\[\n18\n\\]", "18", 1),
        ("**Answer:** After selling 9 eggs, she makes **$18**.", "18", 1),
        ("**Answer:** After selling 9 eggs, she makes **$18**.", "9", 0),
        ("Answer: She makes $18 in 2 days.", "18", 1),
        ("Answer: 18 (since 9 x 2 = 18 and 16 - 7 = 9)", "18", 1),
        ("Answer: 2^10", "2", 0),
        ("Answer: 2^10", "1024", 1),
        ("Answer: 3π", "3", 0),
        ("The area is 50 m^2.", "50", 1),
        ("x = \\boxed{-2} or x = \\boxed{3}", "3", 0),
        ("x = \\boxed{-2} or x = \\boxed{3}", "-2, 3", 1),
        ("\\boxed{1, 2}", "$x=\\boxed{1}$ or $x=\\boxed{2}$", 1),
        ("Answer: 3 apples or 4 apples", "3", 0),
        ("It is either 3 apples or 4 apples.", "4", 0),
        ("It takes 2 hours or 120 minutes.", "120", 1),
        ("\\boxed{\\text{not even}}", "even", 0),
        ("Answer: Yes, it is.", "Yes", 1),
        ("The correct answer is **C**.", "C", 1),
        ("Answer: B) 42", "B", 1),
        ("The answer is B or C.", "B", 0),
        ("\\boxed{x = 5}\n\n\\boxed{5}", "5", 1),
        ("\\boxed{18}\n\n$$\\boxed{18 \\text{ dollars}}$$", "18", 1),
        ("\\boxed{18 dollars}", "18", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_math_reward_grades_the_final_answer(response, answer, reward):
    assert math_reward(response, answer=answer) == reward


@pytest.mark.parametrize(("name", "least"), [("gsm8k_style", 0.995), ("latex_style", 0.96)])
def test_the_math_reward_agrees_with_published_labels(shared_data, name, least):
    rows = read_rows((shared_data / "graded" / f"{name}.jsonl").read_text())
    assert (
        sum(math_reward(row["response"], row["answer"]) == row["correct"] for row in rows) / len(rows)
        >= least
    )


def test_an_error_inside_math_verify_is_not_taken_for_a_wrong_answer(monkeypatch):
    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        math_reward("\\boxed{x}", answer="4")


async def test_a_right_answer_scores_through_the_real_pool_and_an_error_is_not_wrong():
    async with pool_of(function="math", processes=1) as grade:
        assert await grade("\\boxed{\\frac{2}{4}}", answer="0.5") == (1.0, None)
        assert await grade("\\boxed{3}", answer="0.5") == (0.0, None)
        reward, error = await grade("\\boxed{3}")
        assert reward is None and "answer" in error


async def test_an_answer_that_hangs_math_verify_is_an_error_and_not_wrong():
    async with pool_of(function="math", processes=1, timeout_s=2) as grade:
        reward, error = await grade("\\boxed{9^{9^{9^{9}}}}", answer="3")
        assert reward is None and "timeout_s" in error


@pytest.mark.parametrize(
    ("grading", "words"), [("raise", "cannot be graded"), ("die", "died"), ("nan", "not a finite")]
)
async def test_a_failing_grader_costs_only_its_own_answer(grading, words):
    async with pool_of(function=VOWELS, processes=1) as grade:
        failed, next_one = await asyncio.gather(grade("ab", grading=grading), grade("ab", grading="print"))
    assert failed.reward is None and words in failed.error
    assert next_one == (0.5, None)


async def test_right_answers_still_score_after_many_hangs_and_in_a_burst():
    async with pool_of(function=VOWELS, processes=2, timeout_s=0.5) as grade:
        hangs = [grade("a", grading="hang") for _ in range(6)]
        # Together they take far longer than the limit on one.
        burst = [grade("a", grading="slow") for _ in range(20)] + [grade("a") for _ in range(300)]
        verdicts = await asyncio.gather(*hangs, *burst)
    assert [verdict.reward for verdict in verdicts] == [None] * 6 + [1.0] * 320


def test_a_block_that_the_prompt_opened_must_be_closed():
    assert math_reward("\\boxed{4}", "4", reasoning_opened=True) == 0
    assert math_reward("3?</think>\\boxed{4}", "4", reasoning_opened=True) == 1


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ("\\boxed{" + "{" * 99 + "}" * 100, "32 levels"),
        ("\\boxed{" + "1+" * 9999 + "}", "2000 char"),
        ("a" * (3 << 20), "2097152 char"),
    ],
    ids=["deep", "long answer", "long response"],
)
async def test_an_answer_past_a_limit_is_refused(response, words):
    async with pool_of(function="math", processes=1) as grade:
        assert words in (await grade(response, answer="3")).error


@pytest.mark.parametrize(
    ("name", "reward"), [("ours", 7), ("later", 5), ("areal", 1), ("verl", 1), ("trl", 4)]
)
async def test_a_reward_written_for_any_framework_works_as_it_is(tmp_path, name, reward):
    (tmp_path / "math.py").write_text(THEIRS)
    async with pool_of(function=f"{tmp_path}/math.py:{name}", processes=1) as grade:
        assert await grade("abc", **ROW) == (reward, None)


def test_grade_keeps_the_order_and_weighs_rewards_from_files_and_modules(command, tmp_path):
    (package := tmp_path / "my_rewards").mkdir()
    for name, text in {"__init__.py": "", "all.py": THEIRS, "chosen.py": "from .all import *"}.items():
        (package / name).write_text(text)
    rows = [ROW | {"response": "x" * number + str(number)} for number in range(20)]
    mix = "{math: 2, my_rewards.chosen:ours: 0.5, my_rewards/all.py:not_for_this_row: 9}"
    graded = read_rows(command("grade", write_rows(tmp_path / "a.jsonl", rows), "--reward", mix).succeed())
    for row, out in zip(rows, graded, strict=True):
        parts = {"math": float(row["response"] == "x" * 7 + "7"), "ours": len(row["response"]) + 4}
        assert out == row | {"reward": 2 * parts["math"] + 0.5 * parts["ours"], "rewards": parts}


def test_each_of_several_rewards_is_logged_and_the_first_is_evaluated(run):
    (run.home / "more.py").write_text("def always(response): return 10")
    run.finish(
        f"reward.function={json.dumps({VOWELS: 1, f'{run.home}/more.py:always': 0.5})}",
        run.eval_set(questions(2)),
    )
    for row in run.metrics():
        assert row["reward/always"] == 10 and row["reward_mean"] == pytest.approx(row["reward/vowels"] + 5)
    assert run.evals()[0]["accuracy"] < 1


def test_a_reward_that_never_works_stops_the_run_soon_with_its_traceback(run):
    write_rows(run.data, questions(5, grading="raise"))
    controller = run.start()["controller"]
    assert (
        controller.wait() == 1 and "16 groups in a row" in controller.err and ", in vowels" in controller.err
    )


async def test_a_reward_that_cannot_be_called_is_told_how_it_was_read(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def both(prompt, response, answer): return (prompt, response, answer) == ('q:why', 'abc', '7')\n"
        "def stateful(completions, trainer_state, **_): return [1]"
    )
    async with pool_of(function=f"{tmp_path}/mine.py:both") as grade:
        assert (await grade("abc", **ROW)).reward == 1
    async with pool_of(function=f"{tmp_path}/mine.py:stateful") as grade:
        error = (await grade("abc", **ROW)).error
    assert "TRL's signature" in error and "trainer_state" in error and "Traceback" not in error
