"""Episodes in this process, with a real tokenizer and real graders, and an engine that follows a script."""

import asyncio
import contextvars
import gc
import json
import shutil
import weakref
from collections import defaultdict

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from areal_bus.bus import codec
from areal_bus.config.load import default_config
from areal_bus.engines.protocol import Completion
from areal_bus.events import Generate, Score
from areal_bus.records import Task
from areal_bus.rollout import notices
from areal_bus.rollout.calls import ContextOverflow
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.workflows.single_turn import single_turn
from tests.support.graders import running_pool
from tests.support.runs import questions, read_rows, write_rows

REWARDS = """
def ours(response):
    return {"score": 1 / (response != "bad"), "saw": response}
def trl(completions, log_extra, **_):
    log_extra("saw", [repr(completion) for completion in completions])
    return [len(completions)] * len(completions)
def verl(solution_str, extra_info):
    return {"score": 0, "saw": solution_str, "turns": extra_info["num_turns"]}
def areal(p, c, p_ids, c_ids):
    return {"score": 0, "saw": c}

def stateful(completions, trainer_state, log_metric, **_):
    log_metric("size", len(completions))
    log_metric("steps", trainer_state.max_steps)
    log_metric("epoch", trainer_state.epoch)
    return [trainer_state.global_step + rank / 10 for rank in range(len(completions))]
def signed(data_source, solution_str, ground_truth, extra_info):
    return {"score": 1 if ground_truth < 2 else -1, "acc": ground_truth < 2}
"""


class ScriptedEngine:
    """Says each of its texts in turn. It waits at `gate`, if that is shut."""

    def __init__(self, tokenizer, texts):
        self.turns = iter([tokenizer.encode(text) for text in texts])
        self.gate, self.started, self.running = asyncio.Event(), asyncio.Event(), 0
        self.gate.set()

    async def generate(self, prompt, sampling):
        ids = next(self.turns)
        self.running += 1
        self.started.set()
        try:
            await self.gate.wait()
        finally:
            self.running -= 1
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids))


class Scripted:
    def __init__(self, folder, tiny_model):
        self.model = shutil.copytree(tiny_model, folder / "model")
        self.tokenizer = AutoTokenizer.from_pretrained(self.model)
        self.tokenizer.add_tokens([AddedToken("<answer>", special=True)], special_tokens=True)
        self.tokenizer.save_pretrained(self.model)
        self.file = folder / "theirs.py"
        self.file.write_text(REWARDS)

    def config(self, *names, workflow="single_turn"):
        rewards = json.dumps([f"{self.file}:{name}" for name in names] or "math")
        return default_config([f"reward.function={rewards}", f"rollout.workflow={workflow}"])

    def services(self, config, texts, workflow=single_turn, grade=None):
        self.engine = ScriptedEngine(self.tokenizer, texts)
        return RolloutServices(config, self.engine, Chat(self.model, config.data), workflow, 999, grade)

    async def answers(self, services, count=1, evaluation=False, prompt="why"):
        task = Task(row=0, prompt_json='"why"', columns_json=json.dumps({"prompt": prompt}))
        work = Generate(lease="g0.0", task=task, answers=count, evaluation=evaluation)
        return (await roll_out(services, work)).group.answers

    async def play(self, workflow, *texts):
        """The text of the answer that a workflow leaves, and its error."""
        (answer,) = await self.answers(self.services(self.config(workflow="my.py:own"), texts, workflow))
        return self.tokenizer.decode(answer.ids), answer.error


@pytest.fixture
def scripted(tmp_path, tiny_model):
    return Scripted(tmp_path, tiny_model)


@pytest.mark.slow
async def test_each_reward_gets_the_text_that_its_framework_gives(scripted):
    async def two_turns(episode):
        await episode.generate()
        await asyncio.gather(episode.tell("x", "tool"), episode.tell("y", "tool"))
        return await episode.grade(await episode.generate())

    config = scripted.config("ours", "trl", "verl", "areal", workflow="my.py:own")
    async with running_pool(config) as pool:
        services = scripted.services(config, ["x<end>"] * 2 + ["<answer>7<end>"] * 2, two_turns, pool.grade)
        answers = await scripted.answers(services, 2)
    assert [answer.parts["trl"] for answer in answers] == [1, 1]  # outside single_turn, a list of one
    assert answers[0].logged == {
        "ours/saw": "<answer>7",
        "trl/saw": "'7'",
        "verl/saw": "7",
        "verl/turns": 4,
        "areal/saw": "<answer>7<end>",
    }


@pytest.mark.slow
async def test_a_trl_reward_sees_the_whole_group_whatever_becomes_of_its_answers(scripted, monkeypatch):
    texts, config = ["a<end>", "cut off", "bad<end>", "b<end>"], scripted.config("trl", "ours")

    async def through_the_codec(request):
        return await pool.grade(codec.decode(codec.encode("run", "generator", request)).event)

    async with running_pool(config) as pool:
        for policy, evaluation, cut_off in (
            ("grade", 0, 5),
            ("wrong", 0, 0),
            ("mask", 0, None),
            ("mask", 1, 0),
        ):
            changed = config.model_copy(
                update={"reward": config.reward.model_copy(update={"truncated": policy})}
            )
            services = scripted.services(changed, texts, grade=through_the_codec)
            answers = await scripted.answers(services, 4, bool(evaluation))
            assert [answer.reward for answer in answers] == [5, cut_off, None, 5]
            assert [bool(answer.error) for answer in answers] == [False, False, True, False]
            assert list(answers[3].parts.items()) == [("trl", 4), ("ours", 1)]
            assert answers[3].logged["trl/saw"] == "'b'"

        monkeypatch.setattr(codec, "MAX_EVENT_BYTES", 2000)
        services = scripted.services(config, ["x" * 100 + "<end>"] * 4, grade=through_the_codec)
        errors = [answer.error for answer in await scripted.answers(services, 4)]
    assert all("the bus's limit" in error and "rollout.group_size" in error for error in errors)


async def test_a_context_that_outlives_its_episode_does_not_keep_it_in_memory(scripted):
    kept = []

    async def opens_a_connection(episode):
        await episode.generate()
        kept.extend([contextvars.copy_context(), weakref.ref(episode)])
        return 0

    assert await scripted.play(opens_a_connection, "a<end>") == ("a<end>", None)
    await asyncio.sleep(0)
    gc.collect()
    assert kept[1]() is None


async def test_a_crash_after_an_overflow_is_named_and_the_last_turn_is_graded(scripted, monkeypatch):
    async def crashes(episode):
        await episode.generate()
        with pytest.raises(ContextOverflow):
            await episode.chat([{"role": "user", "content": "x" * 999}])
        return 1 / 0

    async def grade(request):
        return Score(key=request.key, reward=len(request.response))

    monkeypatch.setattr(notices, "_said", defaultdict(dict))
    services = scripted.services(scripted.config(workflow="my.py:own"), ["xyz<end>"], crashes, grade)
    (answer,) = await scripted.answers(services)
    assert (answer.reward, answer.truncated) == (3, True)
    assert notices.recent_warnings()[0].endswith("ZeroDivisionError")


@pytest.mark.parametrize("method", ["tell", "append"])
async def test_a_call_during_a_turn_is_an_error_and_the_turn_is_ended(scripted, method):
    async def at_once(episode):
        scripted.engine.gate.clear()
        await asyncio.gather(episode.generate(), getattr(episode, method)("x"))

    text, error = await scripted.play(at_once, "a<end>", "b<end>")
    assert text == "" and f"episode.{method}() was called while episode.generate()" in error
    await asyncio.sleep(0)
    assert scripted.engine.running == 0


async def test_turns_at_once_become_branches_and_each_task_goes_on_from_its_own(scripted):
    async def two_turns(episode):
        await episode.append(await episode.generate())
        await episode.generate()

    async def twice(episode):
        await asyncio.gather(episode.append("p"), two_turns(episode), two_turns(episode))
        await episode.append("z")
        return 1

    config = scripted.config(workflow="my.py:own")
    (answer,) = await scripted.answers(scripted.services(config, ["a<end>", "b<end>", "c", "d"], twice))
    paths = answer.paths(np.array(scripted.tokenizer.encode("why"), np.int32))
    assert [scripted.tokenizer.decode(path.ids) for path in paths] == ["whypa<end>acz", "whypb<end>bd"]
    assert scripted.tokenizer.decode(answer.ids[answer.versions == 0]) == "a<end>cb<end>d"


async def test_calls_made_before_a_turn_take_effect_in_order_and_are_in_its_context(scripted):
    async def in_order(episode):
        await asyncio.gather(episode.append("x"), episode.append("y"), episode.generate())
        return 1

    assert await scripted.play(in_order, "a<end>") == ("xya<end>", None)


@pytest.mark.parametrize("while_decoding", [False, True])
async def test_a_cancelled_turn_adds_nothing_and_the_episode_goes_on(scripted, while_decoding):
    async def impatient(episode):
        if not while_decoding:
            scripted.engine.gate.clear()
        turn = asyncio.create_task(episode.generate())
        await asyncio.sleep(0)  # it has reached the gate, or else the tokenizer's thread
        turn.cancel()
        scripted.engine.gate.set()
        return await episode.generate() == "b"

    assert await scripted.play(impatient, "a<end>", "b<end>") == ("b<end>", None)


def test_a_run_gives_a_trl_reward_its_groups_and_the_true_step(run, tmp_path):
    (file := tmp_path / "theirs.py").write_text(REWARDS)
    settings = f"reward.function={file}:stateful", "staleness.max=0", "eval.samples=3"
    run.finish(*settings, run.eval_set(questions(2)))
    for step, row in enumerate(run.metrics()):
        logged = [row[f"reward/stateful/{name}"] for name in ("size", "steps", "epoch")]
        assert [row["reward_mean"], *logged] == pytest.approx([step + 0.15, 4, 3, step * 2 / 40])
    assert [row["accuracy"] for row in run.evals()] == pytest.approx([0.1, 3.1])


def test_eval_counts_a_rewards_acc_and_not_its_score(command, tmp_path, tiny_model):
    (file := tmp_path / "theirs.py").write_text(REWARDS)
    rows = [row | {"answer": number} for number, row in enumerate(questions(8))]
    data = write_rows(tmp_path / "held.jsonl", rows)
    evaluation = command(
        "eval", tiny_model, "--data", data, f"reward.function={file}:signed", "eval.max_new_tokens=2"
    )
    (result,) = read_rows(evaluation.succeed())
    assert (result["accuracy"], result["pass_at_k"]) == (0.25, 0.25)
