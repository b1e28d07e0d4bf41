"""Figures and reasons beside a score, on their way to answers, metrics and evaluations."""

import json
import statistics
from pathlib import Path

import pytest

from areal_bus import Config
from areal_bus.events import Generate, Score
from areal_bus.records import Answer, Group, Task
from areal_bus.rewards.marks import mark_of
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.schedule.evaluation import EvalTask, Evaluations
from areal_bus.schedule.metrics import GroupFigures, batch_metrics
from tests.support.chats import ChatModel
from tests.support.endpoints import ScriptedEngine
from tests.support.runs import VOWELS, questions, write_rows

EXAMPLE = Path(__file__).parents[2] / "examples/explain/reward.py"


def answer(reward, length=1, **fields):
    return Answer.of([4] * length, [-1.0] * length, [0] * length, reward).model_copy(update=fields)


async def played(tmp_path, workflow, **task):
    async def grade(request):
        requests.append(request)
        return Score(key=request.key, reward=0.25, logged={"judge/reason": "Too short.", "judge/words": 1.0})

    model, requests = ChatModel(tmp_path), []
    config = Config(model="m", output="o", data={"train": "t"}, rollout={"workflow": "mine.py:play"})
    services = RolloutServices(config, ScriptedEngine(model, ["Hi."]), model.chat(), workflow, 4000, grade)
    task = Task(row=0, prompt_json=json.dumps([{"role": "user", "content": "Hi"}]), columns_json="{}", **task)
    done = await roll_out(services, Generate(lease="g0", task=task, answers=1, evaluation=False))
    return done.group, requests


async def graded(episode):
    return await episode.grade(await episode.generate())


async def test_a_workflows_figures_and_reason_join_those_of_its_reward(tmp_path):
    async def workflow(episode):
        return {"score": 2 * await graded(episode), "turns": 1, "acc": True, "reason": "One turn."}

    group, (request,) = await played(tmp_path, workflow, source="chat")
    (only,) = group.answers
    assert (only.reward, only.score, group.source, request.task_source) == (0.5, 1.0, "chat", "chat")
    assert only.figures == {"judge/words": 1, "workflow/turns": 1, "workflow/acc": 1}
    assert only.reason == "judge: Too short.\nworkflow: One turn."


@pytest.mark.parametrize("result", [{"reason": "no score"}, {"score": "1"}, {"score": float("nan")}, None])
async def test_a_workflow_that_returns_no_score_costs_its_answer(tmp_path, result):
    async def workflow(episode):
        await episode.generate()
        return result

    (only,) = (await played(tmp_path, workflow))[0].answers
    assert only.reward is None and "not a finite number" in only.error


async def test_an_ungraded_task_asks_no_grader_and_has_no_score(tmp_path):
    group, requests = await played(tmp_path, graded, ungraded=True)
    (only,) = group.answers
    assert (requests, only.trainable, only.score) == ([], True, None)
    metrics = batch_metrics(1, [("trained", GroupFigures.from_json(GroupFigures.of(group).as_json()))])
    assert metrics["reward_mean"] is metrics["reward_unfiltered"] is metrics["no_signal_share"] is None
    assert metrics["samples"] == 1


def test_a_long_reason_shows_where_it_was_cut():
    assert mark_of({"score": 1, "reason": "a" * 4000}, {}, False).logged == {"reason": "a" * 4000}
    assert mark_of({"score": 1, "reason": "a" * 4001}, {}, False).logged == {"reason": "a" * 3997 + "..."}


def test_an_evaluation_averages_each_figure_over_the_tasks_that_have_it():
    evaluations = Evaluations({"held": range(3)}, samples=2)
    evaluations.open([(0, "held")])
    by_task = [
        [answer(1.0, parts={"a": 1.0, "b": 0.0}, logged={"a/n": 4.0}), answer(None, logged={"a/n": 99.0})],
        [answer(0.5, parts={"a": 0.0, "b": 0.5}, logged={"a/n": 1.0, "a/reason": "Why."})] * 2,
        [answer(0.0, parts={"a": 0.0}), answer(1.0, parts={"a": 1.0})],
    ]
    *_, line = (evaluations.record_answers(EvalTask(0, "held", n), given) for n, given in enumerate(by_task))
    rewards = {name: value for name, value in line.items() if name.startswith("reward")}
    assert rewards == {"reward_mean": 2 / 3, "reward/a": 0.5, "reward/b": 0.25, "reward/a/n": 2.5}


def test_metrics_come_by_source_and_a_source_with_only_dropped_groups_shows_that():
    groups = [
        ("trained", Group(source="math", answers=[answer(1.0, 2), answer(0.0, 4, truncated=True)])),
        ("trained", Group(source="math", answers=[answer(1.0, 3), answer(None, error="late")])),
        ("trained", Group(source="chat", answers=[answer(0.25, logged={"judge/words": 7.0})])),
        ("prompt_too_long", Group(source="code")),
    ]
    stored = [(fate, GroupFigures.of(group).as_json()) for fate, group in groups]
    metrics = batch_metrics(1, [(fate, GroupFigures.from_json(text)) for fate, text in stored])
    names = "share", "reward_mean", "length_mean", "truncated_share", "grading_errors", "dropped"
    assert {of: [metrics[f"source/{of}/{name}"] for name in names] for of in ("math", "chat", "code")} == {
        "math": [2 / 3, 2 / 3, 3, 0.25, 1, 0],
        "chat": [1 / 3, 0.25, 1, 0, 0, 0],
        "code": [0, None, None, None, 0, 1],
    }
    assert metrics["source/chat/reward/judge/words"] == 7 and "source/math/reward/judge/words" not in metrics


@pytest.mark.slow
def test_the_example_explains_itself_in_training_and_in_evaluations(run):
    rows = questions(4, answer="1", unit="a")
    write_rows(run.data, rows)
    run.finish(f"reward.function=[{EXAMPLE}:quantity, {VOWELS}]", run.eval_set(rows), "train.steps=1")
    answers, (metrics,) = run.rollouts(), run.metrics()
    assert len(answers) == 8 and all(row["reason"].endswith("the reference is '1 a'.") for row in answers)
    units = statistics.fmean(row["logged"]["quantity/right_unit"] for row in answers)
    assert metrics["reward/quantity/right_unit"] == units
    for line in run.evals():
        assert line["reward_mean"] == pytest.approx(line["reward/quantity"] + line["reward/vowels"])
        assert line["reward/vowels"] > 0 and 0 <= line["reward/quantity/right_number"] <= 1
