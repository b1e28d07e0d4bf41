"""The controller's store of unfinished groups' tokens."""

import random
from collections import Counter, defaultdict
from functools import partial

from structlog.testing import capture_logs

from areal_bus.controller import saved_tokens
from areal_bus.controller.branching import branch
from areal_bus.controller.journal import one_by_one
from areal_bus.controller.resuming import prepare_resume
from areal_bus.controller.saved_tokens import TokenStore
from areal_bus.events import ReadTokens
from areal_bus.store.folder import RunFolder
from tests.controller.damaged_runs import audit_accounts, repair, simulation
from tests.controller.simulation import MOVING, Faults, SteppedJournal

MAX_BYTES = 200


def flush(journal):
    while journal.queued or journal.committed:
        journal.step()


def read_pages(store, journal, group):
    replies = []
    while not replies or sum(len(reply.data) for reply in replies) < replies[-1].size:
        offset = sum(len(reply.data) for reply in replies)
        store.read(ReadTokens(key="read", group=group, offset=offset), replies.append)
        flush(journal)
    return [reply.data for reply in replies]


def test_what_was_added_is_read_back_in_pages_from_memory_and_disk_until_its_group_ends(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(saved_tokens, "_REPLY_BYTES", 64)
    chance, journal, seen = random.Random(0), SteppedJournal(one_by_one), Counter()
    store, expected, names = (
        TokenStore(tmp_path, journal, MAX_BYTES),
        defaultdict(bytes),
        ["g1", "g2", "e0.a/b.1"],
    )
    for _ in range(600):
        group, draw = chance.choice(names), chance.random()
        if draw < 0.7:
            data, acks = chance.randbytes(chance.randint(1, 30)), []
            store.add({group: data}, partial(acks.append, True))
            seen["held back"] += not acks
            expected[group] += data
            journal.step()
        elif draw < 0.9:
            pages = read_pages(store, journal, group)  # with writes and deletions still under way
            assert b"".join(pages) == expected[group] and max(map(len, pages)) <= 64
            seen["paged"] += len(pages) > 2
        else:
            seen["deleted"] += len(expected.pop(group, b"")) > MAX_BYTES
            store.keep_only(expected)
    store.keep_only(())
    flush(journal)
    assert not list(tmp_path.iterdir()) and min(seen[case] for case in ("held back", "paged", "deleted")) > 3


def test_a_disk_that_stands_still_does_not_fill_the_memory(tmp_path):
    journal, acked = SteppedJournal(one_by_one), []
    store = TokenStore(tmp_path, journal, MAX_BYTES)
    for number in range(100):
        store.add({"g0": bytes([number]) * 10}, partial(acked.append, number))
    assert len(acked) == MAX_BYTES // 2 // 10
    flush(journal)
    assert acked == list(range(MAX_BYTES // 10 + 1))
    while len(acked) < 100:  # their generators repeat the others
        store.add({"g0": bytes([len(acked)]) * 10}, partial(acked.append, len(acked)))
        flush(journal)
    assert b"".join(read_pages(store, journal, "g0")) == b"".join(bytes([n]) * 10 for n in range(100))


def test_the_tokens_that_a_killed_run_leaves_trouble_neither_repair_nor_branch_nor_a_resume(tmp_path):
    settings = *MOVING, "train.steps=6"
    with simulation(0, Faults(), *settings) as run:
        run.run_until_killed(3)
        run.folder.saved_tokens.mkdir(exist_ok=True)
        (run.folder.saved_tokens / ("0" * 32)).write_bytes(b"half a piece")
        left = list(run.folder.saved_tokens.iterdir())
        assert "is sound" in repair(run.folder)
        branch(run.folder, run.config.model_copy(update={"output": str(tmp_path / "branch")}), None)
        assert not RunFolder(tmp_path / "branch").saved_tokens.exists()
        with capture_logs() as logs:
            prepare_resume(run.config)
        run.restart(*settings)
        run.tick()
        assert not logs and not any(path.exists() for path in left)
        audit_accounts(run.run_to_the_end())
