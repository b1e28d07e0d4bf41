"""How busy each role is, the verdict, and the live view."""

import io
import re
import signal
import sys

import pytest
from rich.console import Console

from areal_bus.config.load import read_config, setting_names
from areal_bus.events import Status, WorkerStatus
from areal_bus.observe.dashboard import Dashboard
from areal_bus.schedule.bottleneck import verdict
from areal_bus.schedule.usage import RECENT_STEPS, Usage
from areal_bus.system.meter import Meter
from tests.support.processes import until
from tests.support.runs import WORKERS, read_rows, succeed
from tests.support.starving import start_starved_of


@pytest.mark.parametrize("role", ["generator", "trainer", "reward"])
def test_the_verdict_names_the_role_that_a_run_is_starved_of(run, command, role):
    roles = start_starved_of(run, role, "train.steps=10")
    watch = command("status", run.folder.info().address, "--watch", "--json")
    succeed([*roles, watch])
    seen = read_rows(watch.out)
    assert seen[0]["verdict"] is None and seen[-1]["state"] == "finished"
    assert {each["verdict"]["bottleneck"] for each in seen if each["version"] >= 6} == {role}
    assert seen[-1]["recent_rewards"] == [row["reward_mean"] for row in run.metrics()]
    advice = seen[-1]["verdict"]["advice"]
    assert advice in command("status", run.folder.path).succeed()
    assert advice in " ".join(command("status", run.folder.path, "--watch").succeed().split())


@pytest.mark.parametrize(
    ("generator", "grading", "trainer", "bottleneck", "words"),
    [
        ({"generating": 0.95}, 0.9, {"training": 0.95}, "none", "both busy"),
        ({"generating": 0.9, "swapping": 0.1}, 0.1, {"training": 0.4}, "generator", "trainer waits 60%"),
        ({"generating": 0.3}, 0.1, {"training": 0.8, "saving": 0.2}, "trainer", "generators wait 70%"),
        ({"generating": 0.3}, 0.1, {"training": 0.2, "saving": 0.8}, "trainer", "faster disk"),
        ({"generating": 1.0}, 1.0, {"training": 0.5}, "reward", "reward.processes"),
        ({"generating": 0.2, "awaiting_rewards": 0.7}, 0.2, {"training": 0.2}, "reward", "max_concurrent"),
        ({"generating": 0.3, "evaluating": 0.7}, 0.1, {"training": 0.3}, "evaluation", "eval.every"),
        ({"generating": 1.0}, 0.8, {"training": 0.5}, "generator", "add generators"),
        ({"generating": 0.3, "fetching": 0.6}, 0.1, {"training": 0.3}, "weights", "network"),
        ({"generating": 0.5}, 0.1, {"training": 0.5}, "staleness", "each for the other"),
    ],
)
def test_each_verdict_names_settings_that_exist(generator, grading, trainer, bottleneck, words):
    shares = {"generator": generator, "reward": {"grading": grading}, "trainer": trainer}
    shares = {role: each | {"idle": 1 - sum(each.values())} for role, each in shares.items()}
    found = verdict(shares, read_config("quickstart"))
    assert found.bottleneck == bottleneck and words in found.advice
    assert set(re.findall(r"[a-z]+\.[a-z_]+", found.advice)) <= set(setting_names())
    for setting, bound in {
        "staleness.max=null": "buffer.size",
        "buffer.size=4": "buffer.size",
        "buffer.size=8": "staleness.max and buffer.size",
        "buffer.size=9": "staleness.max",
    }.items():
        config = read_config("quickstart", ["staleness.max=1", "train.batch_size=4", setting])
        assert verdict(shares, config).advice == found.advice.replace("staleness.max", bound)


def test_a_short_run_with_no_staleness_bound_is_judged_by_its_backlog(run, command):
    watch = command("status", run.folder.path, "--watch", "--json")
    watch.wait_for_log("holds no run yet")
    succeed([*start_starved_of(run, "trainer", "train.steps=8", "staleness.max=null"), watch])
    assert read_rows(watch.out)[-1]["verdict"]["bottleneck"] == "trainer"


def test_a_meter_counts_each_second_once():
    now = 0
    meter = Meter(lambda: now)
    with meter.doing("awaiting_rewards"):
        now = 1
        with meter.doing("generating"), meter.doing("generating"):
            now = 3
    meter.concurrency = 4
    with meter.doing("grading"):
        now = 11
    assert meter.read() == {"awaiting_rewards": 1, "generating": 2, "grading": 2, "idle": 6}


def test_a_little_evaluating_takes_only_its_share_of_a_generators_time():
    now = 0
    meter = Meter(lambda: now)
    with meter.doing("evaluating"):
        with meter.doing("generating"), meter.doing("generating"), meter.doing("generating"):
            now = 8
        now = 9
    assert meter.read() == {"evaluating": 3, "generating": 6, "idle": 0}


def test_shares_follow_a_change_and_a_long_runs_timeline_stays_short_and_whole():
    usage, total = Usage(), {"training": 0, "idle": 0}
    for second in range(20_001):
        usage.hear("one", "trainer", dict(total), second, is_typical=True)
        total["idle" if second < 20_000 - 100 * (RECENT_STEPS + 1) else "training"] += 1
        if not second % 100:
            usage.next_step()
    usage.leave("one")
    rows = usage.take_rows()
    assert usage.recent_shares() == ({"trainer": {"training": 1}}, {"one": {"training": 1}})
    assert len(rows) < 1200 and sum(sum(row["seconds"].values()) for row in rows) == 20_000


@pytest.mark.programs("tmux")
def test_the_live_view_fits_a_terminal_and_outlasts_a_crash(run, command, tmux):
    controller, *_ = start_starved_of(run, "generator", "train.steps=9999")
    views = {"narrow": (80, ""), "wide": (160, ""), "plain": (80, "1")}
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
    controller.kill()
    showing("narrow", "crashed")
    assert re.search(
        r"crashed.*reward.*verdict: the", command("status", run.folder.path, "--watch").succeed(), re.S
    )
    run.controller("train.steps=9999", "generator.max_concurrent=8")
    command("stop", run.folder.path).succeed()
    showing("narrow", "stopped", "END 0")


def test_there_is_no_verdict_while_a_role_is_missing(run):
    _, *workers = start_starved_of(run, "generator", "train.steps=9999")
    run.wait_for_step(3)
    until(lambda: run.status().verdict)
    workers[WORKERS.index("reward")].signal(signal.SIGTERM)
    status = until(lambda: "a reward worker to join" in (found := run.status()).waiting_for and found)
    assert status.verdict is None and status.activities


def test_a_fleet_too_large_for_the_screen_shows_its_silent_worker():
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
