import asyncio
import stat
from contextlib import asynccontextmanager, suppress

import pytest
import zmq
import zmq.asyncio

from areal_bus import UserError, events
from areal_bus.bus.codec import encode
from areal_bus.bus.hub import Hub
from areal_bus.bus.keys import Key, ensure_key, key_file, read_key
from areal_bus.bus.queries import ask
from areal_bus.bus.sockets import Address, Sockets


@asynccontextmanager
async def serving_hub(handle=lambda *_: None):
    with Sockets(ensure_key()) as sockets:
        hub = Hub(sockets, "run", Address("127.0.0.1", 0), {})
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(hub.serve(lambda *_: events.Ack(key="welcome"), handle))
            yield hub
            serving.cancel()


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


@pytest.mark.parametrize(
    "client", ["no key", "a wrong key", "its own key and the server's public one", "the key"]
)
@pytest.mark.parametrize(("inlet", "kind"), [("signals", zmq.DEALER), ("results", zmq.PUSH)])
async def test_without_the_key_a_client_can_neither_read_nor_send(client, inlet, kind):
    heard, ours, other = [], ensure_key(), Key(*zmq.curve_keypair())
    async with serving_hub(lambda sender, _: heard.append(sender)) as hub:
        with zmq.asyncio.Context() as context, Sockets(ours) as sockets:
            reader, writer = context.socket(zmq.SUB), context.socket(kind)
            for socket, port in ((reader, "broadcasts"), (writer, inlet)):
                socket.linger = 0
                if client != "no key":
                    own = ours if client == "the key" else other
                    socket.curve_publickey, socket.curve_secretkey = own.public, own.secret
                    socket.curve_serverkey = other.public if client == "a wrong key" else ours.public
                socket.connect(str(hub.address.at(hub.ports[port])))
            reader.subscribe(b"")
            # A rightful client, started later, shows that there was time enough.
            witness = sockets.connect(kind, hub.address.at(hub.ports[inlet]))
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
