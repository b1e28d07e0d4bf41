"""A named array of one number for each token, on its way from an answer to the trainer's tensors."""

import msgpack
import pytest
import torch
import xxhash

from areal_bus.bus.codec import decode, encode
from areal_bus.events import GroupDone
from areal_bus.learning.tokens import Tokens, dummy_tokens
from areal_bus.records import NOT_SAMPLED, Answer, Group, Rollout, pack_ids
from areal_bus.store.rollouts import read_batch, write_rollouts
from tests.support.batches import samples_of

PLAIN = Answer.of([4, 5, 6, 7], [-1.0, 0.0, 0.0, -2.0], [0, NOT_SAMPLED, NOT_SAMPLED, 1], 1.0)
SCORED = PLAIN.with_array("teacher", [-0.5, -1.5, -2.5, -3.5])


def group_of(*answers, prompt=(3, 4)):
    return Group(raw_prompt_ids=pack_ids(prompt), answers=list(answers))


def test_an_array_is_added_to_a_copy_beside_the_arrays_that_were_there():
    assert {
        name: array.tolist() for name, array in SCORED.with_array("mask", [1, 0, 0, 1]).arrays.items()
    } == {
        "logprobs": [-1.0, 0.0, 0.0, -2.0],
        "versions": [0, NOT_SAMPLED, NOT_SAMPLED, 1],
        "teacher": [-0.5, -1.5, -2.5, -3.5],
        "mask": [1, 0, 0, 1],
    }
    assert set(PLAIN.arrays) == {"logprobs", "versions"} and "mask" not in SCORED.arrays


@pytest.mark.parametrize("length", [0, 2, 5])  # 2 is the number of sampled tokens
def test_an_array_of_another_length_than_the_ids_is_refused(length):
    with pytest.raises(ValueError, match="differ in length"):
        PLAIN.with_array("teacher", [0.0] * length)


def test_an_array_survives_the_bus():
    event = GroupDone(key="lease", group=group_of(SCORED, PLAIN))
    assert decode(encode("run", "generator", event)).event.group.answers == [SCORED, PLAIN]


def test_an_array_survives_a_rollouts_file(tmp_path):
    rollout = Rollout(lease="lease", row=0, epoch=0, fate="trained", group=group_of(SCORED, PLAIN))
    write_rollouts(tmp_path / "1.msgpack", [rollout])
    (group,) = read_batch(tmp_path / "1.msgpack")
    assert group.answers == [SCORED, PLAIN]


def test_an_answer_with_no_array_is_stored_as_the_first_release_stored_it(tmp_path):
    answer = {
        "raw_ids": b"\x04\0\0\0",
        "raw_logprobs": b"\0\0\x80\xbf",
        "raw_versions": b"\x02\0\0\0",
        "truncated": False,
        "reward": 1.0,
        "error": None,
        "parts": {},
    }
    place = {"lease": "lease", "row": 0, "epoch": 0, "fate": "trained"}
    group = group_of(Answer.of([4], [-1.0], [2], 1.0), prompt=[3])
    write_rollouts(tmp_path / "1.msgpack", [Rollout(**place, group=group)])
    stored = place | {"group": {"raw_prompt_ids": b"\x03\0\0\0", "answers": [answer]}}
    body = msgpack.packb(stored)
    header = {"format": 2, "groups": 1, "checksum": xxhash.xxh3_128_hexdigest(body)}  # only this is newer
    assert (tmp_path / "1.msgpack").read_bytes() == msgpack.packb(header) + body


def test_the_trainer_gets_each_sampled_tokens_own_number():
    def with_ids_as_an_array(ids, versions):
        return Answer.of(ids, [-1.0] * len(ids), versions, 1.0).with_array("teacher", ids)

    first, second, third = samples_of(
        [
            group_of(
                with_ids_as_an_array([4, 5, 6, 7], [0, NOT_SAMPLED, NOT_SAMPLED, 1]),
                with_ids_as_an_array([8], [0]),
            ),
            group_of(with_ids_as_an_array([9, 10, 11], [1, 1, NOT_SAMPLED]), prompt=[5] * 7),
        ]
    )
    tokens = Tokens([[third], [first, second]], torch.device("cpu"))
    assert tokens.array_N("teacher").tolist() == tokens.ids_N.tolist() == [9, 10, 4, 7, 8]


def test_an_array_is_never_overwritten_or_made_up_for_a_real_answer():
    plain, cpu = Answer.of([4], [-1.0], [0], 1.0), torch.device("cpu")
    with pytest.raises(ValueError, match="already has"):
        plain.with_array("logprobs", [0.0])
    both = samples_of([group_of(plain, plain.with_array("teacher", [-2.0]))])
    for answers in (both, both[::-1]):
        with pytest.raises(KeyError, match="teacher"):
            Tokens([answers], cpu).array_N("teacher")
    for dummy in (Tokens([], cpu), dummy_tokens(4, [5, 6], cpu)):
        assert dummy.array_N("teacher").tolist() == [0.0] * 4
