import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from areal_bus.config.schema import RewardConfig
from areal_bus.rewards.math import math_reward
from areal_bus.rewards.pool import GraderPool
from tests.support.runs import VOWELS, read_rows


@asynccontextmanager
async def pool_of(**settings):
    pool = GraderPool(RewardConfig(**settings))
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(pool.run())
        yield lambda response, **row: pool.grade(response, json.dumps(row))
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
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_math_reward_grades_the_final_answer(response, answer, reward):
    assert math_reward(response, answer=answer) == reward


@pytest.mark.parametrize(("name", "least"), [("gsm8k_style", 0.995), ("latex_style", 0.96)])
def test_the_math_reward_agrees_with_published_labels(shared_data, name, least):
    rows = read_rows((shared_data / "graded" / f"{name}.jsonl").read_text())
    assert sum(math_reward(**row) == row["correct"] for row in rows) / len(rows) >= least


def test_an_error_inside_math_verify_is_not_taken_for_a_wrong_answer(monkeypatch):
    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        math_reward("\\boxed{3}", answer="4")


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
