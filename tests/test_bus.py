import asyncio
import stat
from contextlib import asynccontextmanager

import pytest
import zmq

from areal_bus import UserError
from areal_bus.bus import events
from areal_bus.bus.door import ask
from areal_bus.bus.hub import Hub
from areal_bus.bus.keys import Key, ensure_key, key_file, read_key
from areal_bus.bus.sockets import Address, Sockets
from tests.support.processes import until
from tests.support.runs import WORKERS, succeed


@asynccontextmanager
async def serving_hub():
    with Sockets(ensure_key()) as sockets:
        hub = Hub(sockets, "run", Address("127.0.0.1", 0), {})
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(hub.serve(lambda *_: events.Ack(key="welcome"), lambda *_: None))
            yield hub
            serving.cancel()


def lose_every_fifth_message():
    import itertools

    from areal_bus.bus.sockets import Outlet

    post, numbers = Outlet.post, itertools.count(1)
    Outlet.post = lambda self, frame: next(numbers) % 5 and post(self, frame)


def test_the_key_is_made_once_and_only_its_owner_can_read_it():
    with pytest.raises(UserError, match="cannot read the bus key"):
        read_key()
    assert ensure_key() == ensure_key() == read_key()
    assert stat.S_IMODE(key_file().stat().st_mode) == 0o600
    key_file().chmod(0o644)
    with pytest.raises(UserError, match="chmod 600"):
        read_key()


async def test_only_a_client_with_the_key_gets_an_answer():
    async with serving_hub() as hub:
        with Sockets(read_key()) as sockets:
            assert (await ask(sockets, hub.address, events.AskStatus())).event == events.Ack(key="welcome")
        with (
            Sockets(Key(*zmq.curve_keypair())) as sockets,
            pytest.raises(UserError, match="does not accept the key"),
        ):
            await ask(sockets, hub.address, events.AskStatus())


def test_a_run_survives_a_bus_that_loses_messages(run):
    lossy = {"prepare": (lose_every_fifth_message,)}
    settings = "bus={heartbeat_s: 0.05, lease_s: 1}", "rollout.group_size=2"
    succeed([run.controller(*settings, **lossy), *(run.worker(role, **lossy) for role in WORKERS)])
    trained = [row["row"] for row in run.rollouts() if row["fate"] == "trained"]
    assert len(trained) == 2 * len(set(trained)) == 12


def test_a_worker_gives_up_when_its_controller_stays_away(run):
    controller = run.controller("bus.controller_timeout_s=1")
    worker = run.worker("reward")
    until(lambda: len(run.status().workers) == 2)
    controller.kill()
    assert worker.wait() == 1 and "no controller has answered" in worker.err
