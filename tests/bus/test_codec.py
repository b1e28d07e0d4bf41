import random

import msgpack
import pytest
from pydantic import ValidationError

from areal_bus import events
from areal_bus.bus.codec import decode, decode_all, encode
from areal_bus.events import BadEvent
from areal_bus.records import Answer, Group, pack_ids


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
    for event in [example for _ in range(10) for example in examples(chance)]:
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


def test_events_that_travel_together_arrive_in_order_and_a_cut_is_noticed():
    sent = examples(random.Random(0))
    message = b"".join(encode("run", "me", event) for event in sent)
    assert [envelope.event for envelope in decode_all(message, "run")] == sent
    with pytest.raises(BadEvent):
        decode_all(message[:-1])


def group_done(versions):
    answer = Answer.of(range(len(versions)), [-1.0] * len(versions), versions, 1.0)
    return events.GroupDone(key="", group=Group(answers=[answer]))


@pytest.mark.parametrize("longest_run", [1, 20, 500])
def test_versions_survive_as_runs_and_never_take_more_room(longest_run):
    chance = random.Random(longest_run)
    for runs in range(30):
        versions = [
            v for _ in range(runs) for v in [chance.randrange(-1, 300)] * chance.randint(1, longest_run)
        ]
        frame = encode("run", "me", done := group_done(versions))
        assert decode(frame).event == done and len(frame) < 200 + 12 * len(versions)
    assert len(encode("run", "me", group_done([3] * 5000 + [4] * 3000))) < 200 + 8 * 8000


@pytest.mark.parametrize(
    "runs", [[[b"1234", 1 << 40]], [[b"1234", 31]], [["1234", 32]], [[b"1234", 32.0]], [5]]
)
def test_runs_that_do_not_fit_the_ids_are_rejected(runs):
    fields = msgpack.unpackb(encode("run", "me", group_done([0] * 32)))
    fields[-1]["group"]["answers"][0]["raw_versions"] = runs
    with pytest.raises(BadEvent):
        decode(msgpack.packb(fields))


def test_a_chunk_request_cannot_name_a_file_outside_its_version():
    for name in ("../key", "/etc/passwd", ".hidden", "a/b", "a\n"):
        with pytest.raises(ValidationError):
            events.ReadChunk(key="", version=1, file=name, offset=0, base=None)
