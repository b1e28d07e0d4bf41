"""How busy each role is, the verdict, and the live view."""

import io
import re
import signal
import sys

import pytest
from rich.console import Console

from areal_bus.events import Status, WorkerStatus
from areal_bus.observe.dashboard import Dashboard
from tests.support.processes import Call, until
from tests.support.runs import WORKERS, read_rows, succeed
from tests.support.starving import start_starved_of


@pytest.mark.parametrize("role", ["generator", "trainer", "reward"])
def test_the_verdict_names_the_role_that_a_run_is_starved_of(run, command, role):
    roles = start_starved_of(run, role, "train.steps=10")
    watch = command("status", run.folder.info().address, "--watch", "--json")
    succeed([*roles, watch])
    seen = read_rows(watch.out)
    assert seen[0]["verdict"] is None and seen[-1]["state"] == "finished"
    assert {status["verdict"]["bottleneck"] for status in seen if status["version"] >= 6} == {role}
    assert seen[-1]["recent_rewards"] == [row["reward_mean"] for row in run.metrics()]
    advice = seen[-1]["verdict"]["advice"]
    assert advice in Call("status", run.folder.path).succeed()
    assert advice in " ".join(Call("status", run.folder.path, "--watch").succeed().split())


def test_a_short_run_with_no_staleness_bound_is_judged_by_its_backlog(run, command):
    watch = command("status", run.folder.path, "--watch", "--json")
    watch.wait_for_log("holds no run yet")
    succeed([*start_starved_of(run, "trainer", "train.steps=8", "staleness.max=null"), watch])
    assert read_rows(watch.out)[-1]["verdict"]["bottleneck"] == "trainer"


@pytest.mark.programs("tmux")
def test_the_live_view_fits_a_terminal_and_outlasts_a_crash(run, tmux):
    controller, *_ = start_starved_of(run, "generator", "train.steps=9999")
    views = {"narrow": (80, ""), "wide": (160, "1")}
    for name, (columns, no_colour) in views.items():
        script = f'NO_COLOR={no_colour} {sys.executable} -m areal_bus status "$0" --watch; echo END $?; cat'
        size = "-x", str(columns), "-y", "24"
        tmux("new-session", "-d", "-s", name, *size, "sh", "-c", script, str(run.folder.path))

    def showing(name, *parts):
        def look():
            screen = tmux("capture-pane", "-pe", "-t", name)
            return all(re.search(part, re.sub(r"\x1b\[[\d;]*m", "", screen)) for part in parts) and screen

        return until(look)

    workers = [rf"\n{role} .* \d+% +[\d.]+ s ago *\n" for role in ("generator", "reward", "trainer")]
    for name, (_, no_colour) in views.items():
        screen = showing(
            name, "running", "\nreward  +[▁-█]", "\nlag ", "\nbuffer ", "add generators", *workers
        )
        assert bool(re.search(r"\x1b\[3[0-7]m", screen)) != bool(no_colour)
    # The verdict is saved a heartbeat after it is shown.
    until(lambda: Status.model_validate_json(run.folder.status.read_text()).verdict)
    controller.kill()
    showing("narrow", "crashed")
    assert re.search(
        r"crashed.*reward.*verdict: the", Call("status", run.folder.path, "--watch").succeed(), re.S
    )
    run.controller("train.steps=9999", "generator.max_concurrent=8")
    Call("stop", run.folder.path).succeed()
    showing("narrow", "stopped", "END 0")


def test_there_is_no_verdict_while_a_role_is_missing(run):
    _, *workers = start_starved_of(run, "generator", "train.steps=9999")
    run.wait_for_step(3)
    until(lambda: run.status().verdict)
    workers[WORKERS.index("reward")].signal(signal.SIGTERM)
    status = until(lambda: "a reward worker to join" in (found := run.status()).waiting_for and found)
    assert status.verdict is None and status.activities


def test_with_more_workers_than_fit_the_screen_the_silent_one_is_shown():
    def worker(pid):
        host, silent_s = f"a-very-long-host-name.example-{pid}", 40.0 * (pid == 200)
        return WorkerStatus(name="", role="generator", host=host, pid=pid, version=7, silent_s=silent_s)

    counts = "version steps running_groups ready_groups rejected_events given_up ranks ranks_joined"
    status = Status(
        **dict.fromkeys(counts.split(), 7),
        output="runs/large",
        state="running",
        waiting_for=None,
        error="\x1b[2J",
        workers=list(map(worker, range(256))),
        ports={},
    )
    screen = Console(file=io.StringIO(), width=80, height=24)
    screen.print(Dashboard(status, fitted=True))
    shown = screen.file.getvalue()
    assert len(shown.splitlines()) == 24 and "\x1b" not in shown
    assert re.search(r"-200 +200 .* 40.0 s ago", shown) and re.search(r"and 2\d\d more", shown)
