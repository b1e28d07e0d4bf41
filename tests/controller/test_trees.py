"""Trees of tokens on the bus, in the ledger and in the run folder."""

import json

import msgpack
import pytest

from areal_bus import events
from areal_bus.bus.codec import decode, encode
from areal_bus.observe.rollouts import answer_rows
from areal_bus.records import Answer, Branch, Group, pack_ids
from areal_bus.schedule.metrics import GroupFigures
from areal_bus.store.lines import stored_rows
from areal_bus.store.waiting import pack_group
from tests.controller import workers
from tests.controller.simulation import Faults, Simulation

TOOL = [5] * 100  # so long that the versions travel as runs


def tree(row, version, reward):
    """The paths are `P a T b`, `P S c` and `P a d`, where the agent wrote the prompt P."""
    ids = [1, *TOOL, 2, 6, 3, 4]
    versions = [version, *[-1] * len(TOOL), version, -1, version, version]
    answer = Answer.of(
        ids, [0.0 if v < 0 else -token for token, v in zip(ids, versions, strict=True)], versions, reward
    )
    branches = [Branch(parent=0, shared=2, start=102), Branch(parent=0, shared=3, start=104)]
    return answer.model_copy(update={"branches": branches, "raw_prompt_ids": pack_ids([9, row])})


def sequences(row, v):
    given = [-1] * len(TOOL)
    return [
        {
            "ids": [9, row, 1, *TOOL, 2],
            "logprobs": [0, 0, -1, *[0] * len(TOOL), -2],
            "versions": [-1, -1, v, *given, v],
        },
        {"ids": [9, row, 6, 3], "logprobs": [0, 0, 0, -3], "versions": [-1, -1, -1, v]},
        {"ids": [9, row, 1, 4], "logprobs": [0, 0, 0, -4], "versions": [-1, -1, -1, v]},
    ]


def tree_from_the_bus(raw_prompt_ids, answers):
    (row,), (answer,) = Group(raw_prompt_ids=raw_prompt_ids).prompt_ids, answers
    group = Group(raw_prompt_ids=raw_prompt_ids, answers=[tree(row, int(answer.versions[0]), answer.reward)])
    return decode(encode("run", "me", events.GroupDone(key="", group=group))).event.group


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_survives_the_codec_a_restart_and_the_rollouts_file(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(workers, "Group", tree_from_the_bus)
    run = Simulation(tmp_path / "run", seed, Faults(), ["staleness.max=3", "train.steps=6"])
    while not (waiting := run.ledger.held_groups("state = 'ready'")):
        run.tick()
    run.start_controller()
    run.run_to_the_end().close()

    rows = list(answer_rows(run.folder))
    assert len(rows) == 12 and {group.slot.lease for group in waiting} <= {row["lease"] for row in rows}
    for row in rows:
        first, *_ = expected = sequences(row["row"], row["versions"][0])
        assert row["sequences"] == expected
        assert (row["prompt_ids"], row["response_ids"]) == (first["ids"][:2], first["ids"][2:])
        assert (row["logprobs"], row["versions"]) == (first["logprobs"][2:], first["versions"][2:])
    names = "paths_mean", "path_length_max", "length_max", "response_tokens", "entropy"
    assert [[row[name] for name in names] for row in stored_rows(run.folder.metrics)] == [
        [3, 102, 4, 8, 2.5]
    ] * 6


def test_groups_that_wait_for_the_disk_count_their_answers_own_prompts(tmp_path):
    run = Simulation(tmp_path / "run", 0, Faults())
    answer = tree(0, 0, 1.0).model_copy(update={"raw_prompt_ids": pack_ids([7] * 5000)})
    run.storage.store_group(group := Group(answers=[answer] * 3), lambda *_: None)
    assert run.storage._unwritten_bytes == pytest.approx(len(pack_group(group)), rel=0.02)
    run.close()


def test_a_linear_answer_is_stored_as_it_was_before_there_were_trees():
    group = Group(raw_prompt_ids=pack_ids([7]), answers=[Answer.of([1, 2], [-1, -1], [0, 0], 1.0)])
    (stored,) = msgpack.unpackb(pack_group(group))["answers"]
    assert list(stored) == [
        "raw_ids",
        "raw_logprobs",
        "raw_versions",
        "truncated",
        "reward",
        "error",
        "parts",
    ]
    counts = {"answers": 1, "truncated": 0, "errors": 0, "rewards": [1.0], "parts": {}}
    tokens = {"tokens_by_version": [[0, 2]], "longest": 2, "interrupted": 0, "logprob_sum": -2.0}
    assert GroupFigures.of(group).as_json() == json.dumps(counts | tokens)
