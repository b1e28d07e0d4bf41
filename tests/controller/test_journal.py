"""The real journal, which the simulated runs replace with one that they can step."""

import asyncio

import pytest

from areal_bus.controller.journal import Journal
from areal_bus.system.threads import SerialThread


async def test_what_rests_on_a_change_happens_after_its_commit_and_never_if_that_fails():
    happened = []

    def transact(changes):
        happened.append([change() for change in changes])

    journal = Journal(transact, SerialThread("ledger"))
    running = asyncio.create_task(journal.run())
    journal.write(lambda: "first", then=lambda: happened.append("first sent"))
    journal.write(lambda: "second", then=lambda: happened.append("second sent"))
    assert not happened
    await journal.flush()
    journal.write(lambda: 1 / 0, then=lambda: happened.append("third sent"))
    with pytest.raises(ZeroDivisionError):
        await running
    assert happened == [["first", "second"], "first sent", "second sent"]
