import asyncio
import random
import re
import stat
from contextlib import asynccontextmanager, suppress

import msgpack
import pytest
import zmq
import zmq.asyncio
from pydantic import ValidationError

from areal_bus import UserError, events
from areal_bus.bus.codec import MAX_EVENT_BYTES, decode, encode
from areal_bus.bus.hub import Hub
from areal_bus.bus.keys import Key, ensure_key, key_file, read_key
from areal_bus.bus.queries import ask
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.events import BadEvent
from areal_bus.records import Answer, Group, pack_ids
from tests.support.processes import until
from tests.support.runs import WORKERS, succeed


@asynccontextmanager
async def serving_hub(handle=lambda *_: None):
    with Sockets(ensure_key()) as sockets:
        hub = Hub(sockets, "run", Address("127.0.0.1", 0), {})
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(hub.serve(lambda *_: events.Ack(key="welcome"), handle))
            yield hub
            serving.cancel()


def lose_every_fifth_message():
    import itertools

    from areal_bus.bus.sockets import Outlet

    post, numbers = Outlet.post, itertools.count(1)
    Outlet.post = lambda self, frame: next(numbers) % 5 and post(self, frame)


def send_every_message_twice():
    from areal_bus.bus.sockets import Outlet

    post = Outlet.post
    Outlet.post = lambda self, frame: post(self, frame) or post(self, frame)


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


def examples(chance):
    text = "".join(chr(chance.choice([chance.randrange(128), chance.randrange(0xD000)])) for _ in range(9))
    size, number = chance.randrange(50), chance.choice([0, 1, 255, 1 << 31, (1 << 62) - 1])
    ids = [chance.randrange(1 << 31) for _ in range(size)]
    answer = Answer.of(
        ids, [-chance.random()] * size, [-1] * size, chance.choice([None, chance.gauss()]), error=text
    )
    policy = events.PolicyVersion(version=number, checksum=chance.choice([None, text]))
    return [
        policy,
        events.GroupDone(
            key=text, group=Group(raw_prompt_ids=pack_ids(ids), answers=[answer] * chance.randrange(3))
        ),
        events.Heartbeat(leases=[text] * size, progress=number),
        events.StepDone(
            key=text, step=number, checksum=text, metrics={text: chance.gauss(), "n": number, "none": None}
        ),
        events.ReadChunk(key=text, version=number, file="model.safetensors", offset=number, base=policy),
        events.Chunk(key=text, data=chance.randbytes(size)),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_events_survive_the_codec_and_damaged_frames_are_rejected_or_valid(seed):
    chance, rejected = random.Random(seed), 0
    for event in [each for _ in range(10) for each in examples(chance)]:
        frame = encode("run", "me", event)
        assert decode(frame, "run") == ("run", "me", event)
        with pytest.raises(BadEvent):
            decode(frame[: chance.randrange(len(frame))])
        for _ in range(30):
            damaged, at = bytearray(frame), chance.randrange(len(frame))
            damaged[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
            try:
                envelope = decode(bytes(damaged), "run")
                assert decode(encode(*envelope)).run == "run"
            except BadEvent:
                rejected += 1
    assert rejected > 900


def test_a_chunk_request_cannot_name_a_file_outside_its_version():
    for name in ("../key", "/etc/passwd", ".hidden", "a/b", "a\n"):
        with pytest.raises(ValidationError):
            events.ReadChunk(key="", version=1, file=name, offset=0, base=None)


@pytest.mark.parametrize(
    "client", ["no key", "a wrong key", "its own key and the server's public one", "the key"]
)
async def test_without_the_key_a_client_can_neither_read_nor_send(client):
    heard, ours, other = [], ensure_key(), Key(*zmq.curve_keypair())
    async with serving_hub(lambda sender, _: heard.append(sender)) as hub:
        with zmq.asyncio.Context() as context, Sockets(ours) as sockets:
            reader, writer = context.socket(zmq.SUB), context.socket(zmq.PUSH)
            for socket, port in ((reader, "broadcasts"), (writer, "signals")):
                socket.linger = 0
                if client != "no key":
                    own = ours if client == "the key" else other
                    socket.curve_publickey, socket.curve_secretkey = own.public, own.secret
                    socket.curve_serverkey = other.public if client == "a wrong key" else ours.public
                socket.connect(str(hub.address.at(hub.ports[port])))
            reader.subscribe(b"")
            # A rightful client, started later, shows that there was time enough.
            witness = sockets.connect(zmq.PUSH, hub.address.at(hub.ports["signals"]))
            while heard.count("witness") < 50:
                with suppress(zmq.Again):
                    await writer.send(encode("run", "client", events.Heartbeat()), zmq.NOBLOCK)
                await witness.send(encode("run", "witness", events.Heartbeat()))
                hub.broadcast(events.Ack(key="news"))
                await asyncio.sleep(0.01)
            assert bool(await reader.poll(0)) == ("client" in heard) == (client == "the key")
            reader.close()
            writer.close()


def test_a_worker_with_the_wrong_key_says_so(run, tmp_path):
    run.controller()
    (tmp_path / "wrong").write_bytes(zmq.curve_keypair()[1])
    (tmp_path / "wrong").chmod(0o600)
    worker = run.worker("generator", environment={"AREAL_BUS_KEY_FILE": str(tmp_path / "wrong")})
    assert "does not accept the key" in worker.refuse() and "waiting for the controller" not in worker.err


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
    assert all(each.running for each in roles.values())
