"""The tap, on live runs and on recordings."""

import gzip
import re
import signal
import sys

import pytest

from areal_bus import events
from areal_bus.bus.codec import EVENT_TYPES
from areal_bus.bus.summaries import summarise
from areal_bus.observe.tap_filters import Filter
from tests.support.processes import Call, until
from tests.support.runs import WORKERS, questions, read_rows, succeed, write_rows

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202eplain [bold]words"
GENERATOR = "generator-node-1-77-0a0b0c0d"
# Format 1, as it is stored.
RECORDING = [
    {"recording": "areal-bus tap", "format": 1},
    {"number": 0, "time": 1.5, "event": "Grade", "source": GENERATOR, "target": "controller",
     "fields": {"key": "g0.0/0/0/ab"}, "groups": ["g0.0"], "text": f"one\ntwo {HOSTILE}"},
    {"number": 1, "time": 2.0, "event": "Score", "source": "reward-node-1-5-0a0b0c0d", "target": "controller",
     "fields": {"error": HOSTILE}, "groups": ["g0.0"], "text": None},
    {"number": 2, "time": 2.5, "event": "StepDone", "source": "trainer-n-1234567-0a", "target": "controller",
     "fields": {f"figure_{n}": n / 7 for n in range(20)}, "groups": [], "text": None},
]  # fmt: skip


@pytest.fixture
def recording(tmp_path):
    return write_rows(tmp_path / "events.jsonl", RECORDING)


def test_the_tap_shows_every_kind_of_traffic_and_a_recording_shows_the_same(run, command, tmp_path):
    controller, file = run.controller(), tmp_path / "events.jsonl"
    as_json = command("tap", run.folder.path, "--json", "--answers", "--record", file)
    as_text = command("tap", run.folder.info().address)
    until(lambda: as_json.out and as_text.out)
    succeed([controller, as_json, as_text, *(run.worker(role) for role in WORKERS)])
    kinds = {"Join", "Heartbeat", "Generate", "Grade", "Score", "GroupDone", "BatchReady", "StepDone"}
    kinds |= {"PolicyVersion", "RunEnded"}
    assert {event["event"] for event in read_rows(as_json.out)} >= kinds
    assert all(kind in as_text.out for kind in kinds)
    assert {re.search("[<>]", line).start() for line in as_text.out.splitlines()} == {29}
    assert "no live events" in Call("tap", run.folder.path).refuse()

    def replay(*options):
        return read_rows(Call("tap", file, "--json", *options).succeed())

    assert replay("--answers") == read_rows(as_json.out)
    # A slow disk makes the trainer repeat itself, which --quiet hides.
    assert [event["step"] for event in replay("--event", "stepdone", "--quiet")] == [1, 2, 3]
    assert {event["event"] for event in replay("--role", "reward", "--event", "Grade,Generate")} == {"Grade"}
    quiet = replay("--quiet")
    assert [event["version"] for event in quiet if event["event"] == "PolicyVersion"] == [0, 1, 2, 3]
    assert "Heartbeat" not in {event["event"] for event in quiet}

    stored = [row for row in run.rollouts() if row["lease"] == "g3.0"]
    first, *between, done, batch, step = replay("--group", "g3", "--answers")
    assert (first["event"], first["text"]) == ("Generate", f"user: what is {stored[0]['row']}?")
    assert [event["event"] for event in (done, batch, step)] == ["GroupDone", "BatchReady", "StepDone"]
    assert step["step"] == stored[0]["step"]
    texts = [event["text"] for event in between if event["event"] == "Grade" and "text" in event]
    vowels = [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in texts]
    assert sorted(vowels) == pytest.approx(sorted(row["reward"] for row in stored))


def test_no_field_hides_the_envelope_in_json():
    envelope = {"time", "event", "source", "target", "groups", "text"}
    assert {name for name, kind in EVENT_TYPES.items() if envelope & kind.model_fields.keys()} == {"Summary"}


def test_a_group_is_followed_to_its_hosts_and_saved_tokens_are_counted_in_bytes():
    about_g1 = [
        events.Move(lease="g1.0", answer=2),
        events.Sampled(key="g1.0/2/ab", tokens=b"123"),
        events.Revoke(leases=["g1/2"]),
        events.HostLost(lease="g1.0", answer=2),
        events.ReadTokens(key="tokens/ab", group="g1", offset=0),
    ]
    saves = events.SaveTokens(key="tokens/cd", pieces={"g1": b"12", "g2": b"345"})
    others = [saves, events.Revoke(leases=["g12/2"]), events.Move(lease="g12.0", answer=1)]
    summaries = [summarise(0, event, GENERATOR, "controller") for event in (*about_g1, *others)]
    assert list(filter(Filter([], [], "g1", False).passes, summaries)) == summaries[:5]
    assert [summary.fields["bytes"] for summary in (summaries[1], summaries[5])] == [3, 5]
    assert not Filter([], [], None, True).passes(summaries[5])


def test_a_resent_request_is_a_repeat():
    grades = [events.Grade(key=f"g0.0/{answer}/0/ab", response="") for answer in (0, 1, 0)]
    for group, quiet, shown in ((None, False, 3), (None, True, 2), ("g0", False, 2)):
        wanted = Filter([], [], group, quiet)
        assert sum(wanted.passes(summarise(0, grade, GENERATOR, "controller")) for grade in grades) == shown


def flood_the_tap_at_step_1():
    from areal_bus.controller.coordinator import Coordinator

    commit = Coordinator._on_committed

    def commit_after_a_flood(self, metrics):
        Coordinator._on_committed = commit
        for _ in range(10_000):  # more than ZeroMQ and the kernel will hold
            self.bus._publish_summary(events.Grade(key="flood", response="x" * 4000), "any", "controller")
        commit(self, metrics)

    Coordinator._on_committed = commit_after_a_flood


def test_a_frozen_tap_misses_events_and_neither_it_nor_a_killed_one_holds_up_the_run(run, command):
    controller = run.controller("train.steps=9999", prepare=(flood_the_tap_at_step_1,))
    frozen, killed = (command("tap", run.folder.path, "--event", "PolicyVersion") for _ in range(2))
    until(lambda: frozen.out and killed.out)
    frozen.signal(signal.SIGSTOP)
    killed.kill()
    workers = [run.worker(role) for role in WORKERS]
    run.wait_for_step(4)
    frozen.signal(signal.SIGCONT)
    frozen.wait_for_log("fell behind, and missed")
    succeed([command("stop", run.folder.path), controller, frozen, *workers])


@pytest.mark.parametrize(
    ("ending", "last"),
    [
        (events.GroupDone(key="g1.1", group=events.Group(), discarded="masked"), "GroupDone"),
        (events.BatchReady(key="", step=1, replay=False, leases=["g11.0"], overdue=["g1.1"]), "BatchReady"),
        (events.BatchReady(key="", step=1, replay=False, leases=["g1.1"]), "StepDone"),
    ],
)
def test_a_group_is_followed_through_a_retry_to_whatever_becomes_of_it(ending, last):
    wanted, shown = Filter([], [], "g1.0", quiet=False), []
    stream = [events.Revoke(leases=[lease]) for lease in ("g11.0", "g1.0")]
    stream += [ending, *(events.StepDone(key="", step=step, checksum="", metrics={}) for step in (1, 2))]
    for event in stream:
        if not wanted.is_exhausted and wanted.passes(summary := summarise(0, event, "controller", "any")):
            shown.append(summary.event)
    assert wanted.is_exhausted and shown.count("Revoke") == 1 and shown[-1] == last


@pytest.mark.parametrize("environment", [{}, {"FORCE_COLOR": "1", "TERM": "xterm"}])
def test_control_characters_never_reach_the_terminal(command, recording, environment):
    shown = command("tap", recording, "--answers", environment=environment).succeed()
    assert ("\x1b[" in shown) == bool(environment)
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert plain.replace("\n", "").isprintable() and plain.count("\\x1b[2J") == 2 and "[bold]words" in plain


@pytest.mark.programs("tmux")
@pytest.mark.parametrize(("columns", "no_colour"), [(80, ""), (160, "1")])
def test_in_a_terminal_lines_fit_and_are_coloured_unless_told_not_to(tmux, recording, columns, no_colour):
    script = f'NO_COLOR={no_colour} {sys.executable} -m areal_bus tap "$0"; echo END; cat'
    tmux("new-session", "-d", "-x", str(columns), "-y", "40", "sh", "-c", script, str(recording))
    until(lambda: "END" in tmux("capture-pane", "-p"))
    lines = tmux("capture-pane", "-pJ").splitlines()
    assert columns - 20 < max(len(line.rstrip()) for line in lines) <= columns
    assert "< generator/77" in lines[0] and "figure_19=2.714" in " ".join(lines)
    assert bool(re.search(r"\x1b\[3[0-7]m", tmux("capture-pane", "-pe"))) != bool(no_colour)


def test_a_recording_reads_after_it_was_packed_resaved_or_cut_short(recording):
    text, whole = recording.read_text(), Call("tap", recording).succeed()
    recording.write_bytes(gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig")))
    assert Call("tap", recording, "--speed", "100").succeed() == whole
    recording.write_text(text[:-20])
    cut = Call("tap", recording)
    assert cut.succeed().splitlines() == whole.splitlines()[:2] and "middle of an event" in cut.err


def test_the_taps_mistakes_are_named_and_lose_nothing(recording, tmp_path):
    before = recording.read_text()
    newer = write_rows(tmp_path / "newer", [RECORDING[0] | {"format": 2}])
    damaged = write_rows(tmp_path / "damaged", [RECORDING[0], {"time": "noon"}, RECORDING[1]])
    for arguments, cause in (
        ([recording, "--record", recording], "exists already"),
        ([recording, "--record", tmp_path / "no" / "folder"], "cannot write"),
        ([recording, "--event", "StepDon"], "Did you mean StepDone?"),
        ([recording, "--role", "cook"], "Choose from controller"),
        ([recording, "--group", "12"], "such as g12.0"),
        ([tmp_path, "--speed", "2"], "is for a recording"),
        ([write_rows(tmp_path / "tasks", questions(2))], "not a recording"),
        ([newer], "Upgrade"),
        ([damaged], "line 2"),
    ):
        assert cause in Call("tap", *arguments).refuse()
    assert recording.read_text() == before
    absent = Call("tap", recording, "--group", "g9")
    assert not absent.succeed() and "no event" in absent.err
