import random

import pytest
from pydantic import ValidationError

from areal_bus import events
from areal_bus.bus.codec import decode, encode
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


def test_a_chunk_request_cannot_name_a_file_outside_its_version():
    for name in ("../key", "/etc/passwd", ".hidden", "a/b", "a\n"):
        with pytest.raises(ValidationError):
            events.ReadChunk(key="", version=1, file=name, offset=0, base=None)
