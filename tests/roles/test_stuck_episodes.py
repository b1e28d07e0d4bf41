"""Runs whose workflows hang, exit, block or are edited, and a generator whose weights are broken."""

import re
import signal

from tests.support import stuck_workflows
from tests.support.audit import attempts
from tests.support.processes import until
from tests.support.runs import WORKERS, questions, read_rows, succeed, write_rows
from tests.support.stuck_workflows import WAYS, line_of

SETTINGS = f"rollout.workflow={stuck_workflows.__file__}:as_its_row_says", "data.shuffle=false"


def rows_that_take(*ways, first=0, **columns):
    rows = questions(40, way="", **columns)
    for number, way in enumerate(ways, first):
        rows[number]["way"] = way
    return rows


def warning_with(run, words):
    return until(lambda: next((warning for warning in run.status().warnings if words in warning), None))


def test_each_mishap_costs_one_answer_in_training_and_in_evaluations(run):
    ways = "awaits_a_cancelled_task", "exits_in_a_task", "swallows_everything", "matches_a_runaway_pattern"
    write_rows(run.data, rows_that_take(*ways))
    held_out = run.eval_set(rows_that_take("exits", first=1)[:2])
    roles = run.finish(*SETTINGS, held_out, "eval.samples=2", "rollout.episode_timeout_s=1")
    lost = {row["row"]: row["error"] for row in run.rollouts() if row["error"]}
    assert sum(row["reward"] is None for row in run.rollouts()) == len(lost) == len(ways)
    assert all(WAYS[way] in lost[row] and line_of(way) in lost[row] for row, way in enumerate(ways))
    assert list(attempts(run).values()) == [["trained"]] * 6 and len(run.evals()) == 2
    assert re.search(r"episode e0\.held\.1\.0/0 \(row 1\) was given up", roles["generator"].err)


def stall_after(seconds):
    """For this worker alone: so short a bus.stall_s would fail the other roles on a busy machine."""
    from areal_bus.bus.link import Link

    join = Link.join

    async def join_and_shorten(*arguments):
        link = await join(*arguments)
        bus = link.config.bus.model_copy(update={"stall_s": seconds})
        link.config = link.config.model_copy(update={"bus": bus})
        return link

    Link.join = join_and_shorten


def test_a_long_blocking_call_is_named_and_costs_no_lease(run, tmp_path):
    write_rows(run.data, rows_that_take("blocks_until_the_gate_opens", gate=str(tmp_path / "gate")))
    controller = run.controller(*SETTINGS, "bus.lease_s=3", "recovery.report_stall_s=1")
    generator = run.worker("generator", prepare=(stall_after, 2))
    warning = warning_with(run, "has blocked the event loop")
    assert f"/{generator.pid}: episode g0.0/0 (row 0)" in warning
    assert line_of("blocks_until_the_gate_opens") in warning
    until(lambda: re.search(r"other episode, for ([5-9]|\d\d+) s", str(run.status().warnings)))
    (tmp_path / "gate").touch()
    succeed([controller, generator, run.worker("reward"), run.worker("trainer")])
    assert list(attempts(run).values()) == [["trained"]] * 6
    assert not any(row["error"] for row in run.rollouts())


def test_status_names_a_stuck_episode_and_does_not_advise_more_staleness(run):
    write_rows(run.data, rows_that_take("awaits_for_ever", first=8))
    roles = run.start(*SETTINGS, "train.steps=9999", "staleness.max=0", "rollout.episode_timeout_s=4")
    stuck = "episode g8.0/0 (row 8) has made no progress"
    status = until(lambda: (status := run.status()) and stuck in str(status.warnings) and status)
    assert stuck in status.waiting_for and line_of("awaits_for_ever") in status.warnings[0]
    warning_with(run, "episode g8.0/0 (row 8) was given up")
    run.wait_for_step(6)
    assert "staleness.max" not in run.status().verdict.advice
    assert "episode g8.0/0 (row 8) was given up" in run.command("status", run.folder.path).succeed()
    roles["controller"].signal(signal.SIGTERM)
    assert roles["generator"].wait() == 0


def test_a_blocked_generator_ends_with_the_run(run):
    write_rows(run.data, rows_that_take("reads_a_silent_socket"))
    roles = run.start(*SETTINGS, "recovery.report_stall_s=0.5")
    warning_with(run, "has blocked the event loop")
    roles["controller"].signal(signal.SIGTERM)
    assert roles["generator"].wait() == 0


def test_a_call_that_cannot_be_interrupted_ends_the_generator_with_its_line(run):
    write_rows(run.data, rows_that_take("cannot_be_interrupted"))
    run.controller(*SETTINGS, "rollout.episode_timeout_s=0.5", "bus.stall_s=3")
    generator = run.worker("generator")
    assert generator.wait() == 1
    assert f"(row 0) cannot be interrupted at {line_of('cannot_be_interrupted')}".strip() in generator.err


def test_eval_loses_only_the_answer_too(command, tmp_path, tiny_model):
    data = write_rows(tmp_path / "held.jsonl", rows_that_take("exits", "sleeps", answer=1)[:3])
    settings = SETTINGS[0], "rollout.episode_timeout_s=1", "eval={max_new_tokens: 4, samples: 2}"
    evaluation = command("eval", tiny_model, "--data", data, *settings)
    (result,) = read_rows(evaluation.succeed())
    assert result["tasks"] == 3 and line_of("exits") in evaluation.err and line_of("sleeps") in evaluation.err


def break_version_1():
    from areal_bus.engines.torch_engine import TorchEngine

    swap = TorchEngine.swap

    async def swap_and_break(self, weights, version):
        await swap(self, weights, version)
        if version:
            await self.overwrite_weights(float("nan"))

    TorchEngine.swap = swap_and_break


def test_weights_that_are_not_finite_end_the_run_and_no_task_is_blamed(run):
    controller = run.controller(*SETTINGS, "staleness.max=0")
    generator, *_ = (run.worker(role, prepare=(break_version_1,)) for role in WORKERS)
    assert controller.wait() == 1 and "version 1 give logprobs that are not finite" in controller.err
    assert generator.wait() == 1 and "Traceback" not in generator.err
    assert {(row["fate"], row["error"]) for row in run.rollouts()} == {("trained", None)}


EDITED = """
import asyncio, os
async def flow(episode):
    await episode.generate()
    while episode.row["way"] and not os.path.exists(episode.row["gate"]):
        await asyncio.sleep(0.02)
    return 0.25
"""


def test_a_workflow_edited_in_mid_run_has_no_effect_and_a_new_generator_refuses_it(run, tmp_path):
    (file := tmp_path / "flow.py").write_text(EDITED)
    write_rows(run.data, rows_that_take("waits", first=2, gate=str(tmp_path / "gate")))
    roles = run.start(f"rollout.workflow={file}:flow", "data.shuffle=false", "staleness.max=0")
    run.wait_for_step(1)
    file.write_text(EDITED.replace("0.25", "0.75"))
    assert "your own code" in run.worker("generator").refuse()
    (tmp_path / "gate").touch()
    succeed(roles.values())
    assert {row["reward"] for row in run.rollouts()} == {0.25}
