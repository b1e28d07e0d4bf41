"""Whole runs: real processes on real sockets."""

import json
import shutil
import signal
import statistics
from collections import Counter

import pytest
from transformers import AutoTokenizer

from tests.support.models import END, OTHER_END, plain_model
from tests.support.processes import Call, sabotage, until
from tests.support.runs import VOWELS, WORKERS, Run, questions, succeed, write_rows

LONG_ANSWERS = ("rollout.max_new_tokens=150", "generator.max_concurrent=12")


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_every_logprob_of_an_interrupted_run_matches_the_version_it_names(run, engine):
    run.finish(
        f"generator.engine={engine}",
        "dtype=float32",
        "train.steps=10",
        "rollout.temperature=1.3",
        *LONG_ANSWERS,
    )
    metrics, rollouts = run.metrics(), run.rollouts()
    assert [row["step"] for row in metrics] == list(range(1, 11))
    assert sum(row["interrupted"] for row in metrics) > 0
    assert 0 < max(row["staleness_max"] for row in metrics) <= 2
    assert run.worst_logprob_gap(1.3) < 1e-3
    for row in metrics:
        batch = [answer for answer in rollouts if answer["step"] == row["step"]]
        assert row["samples"] == len(batch) == 8
        assert row["response_tokens"] == sum(len(answer["response_ids"]) for answer in batch)
        assert row["reward_mean"] == pytest.approx(statistics.mean(answer["reward"] for answer in batch))
        assert row["staleness_max"] == row["step"] - 1 - min(min(answer["versions"]) for answer in batch)
        assert row["interrupted"] == sum(len(set(answer["versions"])) > 1 for answer in batch)
    assert {answer["response_ids"][-1] for answer in rollouts if not answer["truncated"]} == {END, OTHER_END}
    assert set(Counter(answer["row"] for answer in rollouts).values()) == {4}


def test_reward_rises_and_old_versions_are_pruned(run):
    settings = ["train.steps=25", "train.lr=3e-3", "rollout.group_size=8", "keep={rollouts: 3, weights: 2}"]
    run.finish(*settings, run.eval_set(questions(16)), "eval.samples=2")
    evals = run.evals()
    assert [row["step"] for row in evals] == [0, 10, 20, 25]
    assert evals[-1]["accuracy"] > evals[0]["accuracy"] + 0.3
    kept = {kind: list(run.folder.numbered(kind)) for kind in ("weights", "rollouts", "checkpoints")}
    assert kept["rollouts"] == [23, 24, 25] and kept["checkpoints"] == [25]
    assert kept["weights"][-2:] == [24, 25] and kept["weights"][0] >= 20
    final, last = plain_model(run.folder.final), plain_model(run.folder.weights(25))
    assert all(ours.equal(theirs) for ours, theirs in zip(final.parameters(), last.parameters(), strict=True))
    assert AutoTokenizer.from_pretrained(run.folder.final).chat_template


@pytest.mark.parametrize("temperature", [0.6, 1.3])
def test_at_lag_0_the_trainer_agrees_with_the_generator_on_the_very_ids_it_sampled(
    run, tiny_model, temperature
):
    run.finish(
        "staleness.max=0",
        f"rollout.temperature={temperature}",
        "rollout.max_new_tokens=80",
        "rollout.group_size=16",
    )
    assert all(row["staleness_max"] == 0 and row["logprob_gap"] < 1e-5 for row in run.metrics())
    tokenizer, answers = (
        AutoTokenizer.from_pretrained(tiny_model),
        [row["response_ids"] for row in run.rollouts()],
    )
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in answers), (
        "no split was non-canonical"
    )


def test_seeds_come_from_the_run_the_task_and_the_answer(command, tmp_path, tiny_model):
    def answers(name, seed):
        run = Run(command, tmp_path / name, tiny_model)
        write_rows(run.data, questions(1))
        run.finish(f"seed={seed}", "train.steps=1")
        return [tuple(row["response_ids"]) for row in run.rollouts()]

    first, again, other = answers("first", 0), answers("again", 0), answers("other", 1)
    assert first == again and len({*first, *other}) == 16


def test_every_role_exits_0_after_the_final_evaluation(run):
    sets = run.eval_set(questions(3), "a"), run.eval_set([*questions(2), {"question": "x" * 2000}], "b")
    run.finish("train.steps=4", *sets, "eval={every: 2, samples: 3, temperature: 0}")
    rows = sorted((row["step"], row["set"], row["tasks"], row["skipped_tasks"]) for row in run.evals())
    assert rows == [(step, *counts) for step in (0, 2, 4) for counts in (("a", 3, 0), ("b", 2, 1))]
    assert run.status().state == "finished"


def test_an_evaluation_uses_one_version_while_training_goes_on(run, tmp_path):
    gate = tmp_path / "gate"
    roles = run.start(
        run.eval_set(questions(1, gate=str(gate))), "reward={processes: 2, timeout_s: 200}", "train.steps=5"
    )
    run.wait_for_step(3)
    status = until(lambda: (status := run.status()).version == 3 and status)
    assert [worker.version for worker in status.workers if worker.role == "generator"] == [0]
    assert "evaluation at step 0" in status.waiting_for
    gate.touch()
    succeed(roles.values())
    assert [row["step"] for row in run.evals()] == [0, 5]


ORDERS = [  # each role takes each place, and comes both before and after each other role
    ("controller", "generator", "reward", "trainer"),
    ("trainer", "reward", "generator", "controller"),
    ("generator", "controller", "trainer", "reward"),
    ("reward", "trainer", "controller", "generator"),
]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_roles_start_in_any_order_with_no_address(run, command, order):
    roles = []
    for role in order:
        arguments = (
            ["--config", run.config, "train.steps=2", "staleness.max=0"] if role == "controller" else []
        )
        roles.append(command("run", "--role", role, *arguments))
        until(lambda: roles[-1].err)
    succeed(roles)
    assert [row["logprob_gap"] < 1e-5 for row in run.metrics()] == [True, True]


def test_a_generator_that_joins_late_starts_from_the_current_version(run):
    """No tokens are saved, so that all the later ones are its own."""
    roles = run.start("train.steps=500", "staleness.max=null", "buffer.size=4", "generator.save_tokens=false")
    run.wait_for_step(3)
    roles["generator"].signal(signal.SIGTERM)
    assert roles.pop("generator").wait() == 128 + signal.SIGTERM
    status = until(
        lambda: (
            (status := run.status()).ready_groups < 2 and "generator to join" in status.waiting_for and status
        )
    )
    roles["late"] = run.worker("generator")
    run.wait_for_step(status.version + 6)
    Call("stop", run.folder.path).succeed()
    succeed(roles.values())
    late = [row for row in run.rollouts() if row["step"] > status.version + 2]
    assert late and min(min(row["versions"]) for row in late) >= status.version
    assert run.worst_logprob_gap() < 1e-3


def test_two_runs_started_at_once_stay_apart(command, tmp_path, tiny_model):
    runs = [Run(command, tmp_path / name, tiny_model) for name in ("one", "two")]
    controllers = [
        command("run", "--role", "controller", "--config", run.config, f"rollout.group_size={size}")
        for run, size in zip(runs, (2, 3), strict=True)
    ]
    for controller in controllers:
        controller.wait_for_log("join with")
    choices = Call("run", "--role", "reward").refuse()
    assert all(run.folder.info().address in choices and str(run.folder.path) in choices for run in runs)
    assert (
        "has a running controller" in Call("run", "--role", "controller", "--config", runs[0].config).refuse()
    )
    succeed([*controllers, *(run.worker(role) for run in runs for role in WORKERS)])
    assert [[row["samples"] for row in run.metrics()] for run in runs] == [[4] * 3, [6] * 3]


def test_dropped_groups_give_their_slots_back(run):
    write_rows(run.data, questions(2, grading="raise") + questions(2))
    run.finish("staleness.max=0", "train.steps=4")
    assert [row["samples"] for row in run.metrics()] == [8] * 4
    fates = {(row["row"] < 2, row["fate"]) for row in run.rollouts()}
    assert fates == {(True, "grading_failed"), (False, "trained")}


def test_a_reward_that_never_works_stops_every_role_soon_with_its_traceback(run):
    write_rows(run.data, questions(5, grading="raise"))
    for role in run.start().values():
        assert role.wait() == 1 and "16 groups in a row" in role.err
        assert ", in vowels" in role.err and "ValueError: this row cannot be graded" in role.err
    assert run.status().state == "failed"
    assert {(row["row"], row["fate"]) for row in run.rollouts()} == {
        (row, "grading_failed") for row in range(5)
    }


def test_failed_gradings_and_long_prompts_are_counted_and_left_out(run):
    write_rows(run.data, [{"question": "x" * 2000}, *questions(9, grading="raise_if_odd")])
    run.finish("data.shuffle=false", "rollout.group_size=8")
    rollouts, metrics = run.rollouts(), run.metrics()
    fates = Counter(row["fate"] for row in rollouts)
    assert fates["prompt_too_long"] == sum(row["dropped"].get("prompt_too_long", 0) for row in metrics) == 1
    assert fates["grading_failed"] == sum(row["grading_errors"] for row in metrics) > 0
    assert fates["trained"] == sum(row["samples"] for row in metrics)
    assert all((row["reward"] is None) == (row["fate"] != "trained") for row in rollouts)


@pytest.mark.parametrize("stragglers", ["wait", "keep"])
def test_a_slow_group_is_waited_for_or_trained_late(run, tmp_path, stragglers):
    gate = tmp_path / "gate"
    write_rows(run.data, [*questions(1, gate=str(gate)), *questions(2000)])
    settings = [
        "data.shuffle=false",
        "rollout.group_size=2",
        "reward={processes: 3, timeout_s: 200}",
        "staleness.max=1",
    ]
    roles = run.start(*settings, f"staleness.stragglers={stragglers}", "train.steps=6")
    if stragglers == "wait":
        until(lambda: "slow group" in run.status().waiting_for)
        assert len(run.metrics()) == 1
    else:
        run.wait_for_step(4)
    gate.touch()
    succeed(roles.values())
    slow = next(row for row in run.rollouts() if row["row"] == 0)
    assert slow["fate"] == "trained"
    assert (max(row["staleness_max"] for row in run.metrics()) > 1) == (stragglers == "keep")


@pytest.mark.parametrize(
    ("role", "owner", "method", "workers"),
    [
        ("controller", "areal_bus.bus.sockets:Sockets", "authenticate", ""),
        ("controller", "areal_bus_roles.controller:Controller", "reply_to_query", "reward"),
        ("controller", "areal_bus.controller.coordinator:Coordinator", "handle", "reward"),
        ("controller", "areal_bus.controller.coordinator:Coordinator", "tick", ""),
        ("controller", "areal_bus.controller.ledger:Ledger", "release", "generator reward trainer"),
        ("reward", "areal_bus.bus.link:Link", "_listen", "reward"),
        ("reward", "areal_bus.bus.link:Link", "_send_heartbeats", "reward"),
        ("reward", "areal_bus.rewards.pool:GraderPool", "_work_until_broken", "reward"),
        ("reward", "areal_bus.rewards.pool:GraderPool", "grade", "generator reward"),
        ("generator", "areal_bus.engines.torch_engine:TorchEngine", "_step", "generator reward"),
        ("generator", "areal_bus.engines.torch_engine:TorchEngine", "_load", "generator reward trainer"),
        ("generator", "areal_bus.rollout.episode:Episode", "grade", "generator reward"),
        ("trainer", "areal_bus.learning.learner:Learner", "step", "generator reward trainer"),
    ],
    ids=lambda value: value.rpartition(":")[2],
)
def test_an_exception_in_any_loop_ends_its_process(run, role, owner, method, workers):
    """`workers` are those that it takes to reach the method."""
    broken = {role: {"prepare": (sabotage, owner, method)}}
    roles = {"controller": run.controller("staleness.max=0", **broken.get("controller", {}))}
    roles |= {worker: run.worker(worker, **broken.get(worker, {})) for worker in workers.split()}
    assert roles[role].wait() == 1
    assert "RuntimeError: sabotaged" in roles[role].err


def test_a_worker_with_other_code_or_weights_than_the_controller_says_so(run, tmp_path, tiny_model):
    reward = tmp_path / "mine.py"
    reward.write_text("def reward(response, **row): return 0\n")
    model = tmp_path / "model"
    plain_model(tiny_model).save_pretrained(model)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(model)
    run.controller(f"reward.function={reward}:reward", f"model={model}")
    reward.write_text("def reward(response, **row): return 1\n")
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-8192, 2)
        file.write(bytes(8192))
    for role in WORKERS:
        assert "from the controller's" in run.worker(role).refuse()


def test_rows_that_the_chat_template_refuses_are_named_or_dropped(run, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' or '7' in m.content %}"
        "{{ raise_exception('not for me') }}{% endif %}{{ m.content }}{% endfor %}"
    )
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    write_rows(run.data, [*questions(2), {"messages": chat}])
    assert (
        "task 3: the model's chat template refuses it: not for me"
        in Call("train", run.config, f"model={model}").refuse()
    )
    write_rows(run.data, questions(8))
    run.finish(f"model={model}", "train.steps=4")
    assert {row["row"] for row in run.rollouts() if row["fate"] == "prompt_refused"} == {7}


def test_each_of_several_rewards_is_logged_and_the_first_is_evaluated(run):
    (run.home / "more.py").write_text("def always(response): return 10")
    run.finish(
        f"reward.function={json.dumps({VOWELS: 1, f'{run.home}/more.py:always': 0.5})}",
        run.eval_set(questions(2)),
    )
    for row in run.metrics():
        assert row["reward/always"] == 10 and row["reward_mean"] == pytest.approx(row["reward/vowels"] + 5)
    assert run.evals()[0]["accuracy"] < 1
