"""Runs on a bus that loses, repeats or garbles messages."""

import asyncio
import re

import msgpack
import zmq
import zmq.asyncio

from areal_bus import events
from areal_bus.bus.codec import MAX_EVENT_BYTES, encode
from areal_bus.bus.keys import read_key
from areal_bus.bus.sockets import Address, Sockets
from tests.support.processes import until
from tests.support.runs import WORKERS, announce_the_end_briefly, succeed


def lose_every_fifth_message():
    import itertools

    from areal_bus.bus.queues import SendQueue

    post, numbers = SendQueue.post, itertools.count(1)
    SendQueue.post = lambda self, frame: next(numbers) % 5 and post(self, frame)
    announce_the_end_briefly()


def send_every_message_twice():
    from areal_bus.bus.queues import SendQueue

    post = SendQueue.post
    SendQueue.post = lambda self, frame: post(self, frame) or post(self, frame)


def test_a_run_survives_a_bus_that_loses_messages(run):
    lossy = {"prepare": (lose_every_fifth_message,)}
    settings = "bus={heartbeat_s: 0.05, lease_s: 1}", "rollout.group_size=2"
    succeed([run.controller(*settings, **lossy), *(run.worker(role, **lossy) for role in WORKERS)])
    trained = [row["row"] for row in run.rollouts() if row["fate"] == "trained"]
    assert len(trained) == 2 * len(set(trained)) == 12


def test_a_step_that_is_reported_twice_counts_once(run):
    controller = run.controller()
    succeed([controller, *(run.worker(role, prepare=(send_every_message_twice,)) for role in WORKERS)])
    assert [row["step"] for row in run.metrics()] == [1, 2, 3]
    assert re.findall(r"version committed +version=(\d+)", controller.err) == ["1", "2", "3"]


def test_a_worker_gives_up_when_its_controller_stays_away(run):
    controller = run.controller("bus.controller_timeout_s=1")
    worker = run.worker("reward")
    until(lambda: len(run.status().workers) == 2)
    controller.kill()
    assert worker.wait() == 1 and "no controller has answered" in worker.err


def test_bad_messages_are_counted_and_dropped_while_the_run_goes_on(run):
    roles, info = run.start("train.steps=9999"), run.folder.info()
    frames = [
        b"\xc1 not msgpack",
        msgpack.packb([events.PROTOCOL + 1, info.id, "me", "Heartbeat", {}]),
        msgpack.packb([events.PROTOCOL, info.id, "me", "Heartbeat", {"ready": "perhaps"}]),
        msgpack.packb([events.PROTOCOL, info.id, "me", "NoSuchEvent", {}]),
        encode("another run", "me", events.Heartbeat()),
        msgpack.packb(
            [events.PROTOCOL, info.id, "me", "Goodbye", {"error": "x" * (MAX_EVENT_BYTES + 99999)}]
        ),
    ]

    async def send():
        with Sockets(read_key()) as sockets:
            socket = sockets.connect(zmq.PUSH, Address("127.0.0.1", info.ports["results"]))
            for frame in frames:
                await socket.send(frame)
            await asyncio.to_thread(until, lambda: run.status().rejected_events == len(frames), 60)

    asyncio.run(send())
    run.wait_for_step(len(run.metrics()) + 2)
    assert all(role.running for role in roles.values())
