"""An episode's tree of ids, and where a stop string ends a turn."""

import random
from itertools import pairwise

import numpy as np
import pytest
from pydantic import ValidationError

from areal_bus.engines.protocol import Completion
from areal_bus.records import NOT_SAMPLED, Answer, Group
from areal_bus.rollout.stop_strings import cut_at_stop, ends_with_stop, ids_within
from areal_bus.rollout.tree import EpisodeTree


def paths_of(tree):
    answer = Answer.model_validate(tree.answer(1.0, False, None).model_dump())
    return answer, answer.paths(Group().prompt_of(answer))


def test_a_call_extends_the_path_that_it_repeats_and_branches_where_it_differs():
    tree = EpisodeTree()
    for context, reply in [(b"P", b"a"), (b"PS", b"c"), (b"PaT", b"b")]:
        tree.add(list(context), Completion(list(reply), [-1.0], [0]), len(context))
    answer, paths = paths_of(tree)
    assert [bytes(path.ids.tolist()) for path in paths] == [b"PaTb", b"PSc"]
    assert (bytes(answer.ids.tolist()), answer.versions.tolist()) == (b"aTbSc", [0, -1, 0, -1, 0])
    assert (answer.length(1), [path.shared for path in paths]) == (3, [1, 1])


@pytest.mark.parametrize("seed", range(200))
def test_each_sampled_token_is_stored_once_after_its_own_context_and_no_given_token_twice(seed, monkeypatch):
    monkeypatch.setattr("areal_bus.rollout.tree._CHUNK", 1 + seed % 4)
    rng, tree, seen, sampled = random.Random(seed), EpisodeTree(), [[]], []

    def tokens(least):
        return rng.choices(range(2), k=rng.randint(least, 4))  # so few that equal replies are common

    for call in range(rng.randint(1, 12)):
        earlier = rng.choice(seen)
        context = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])] + tokens(0) or [0]
        reply = tokens(1)
        logprobs = [-float(len(sampled) + index) for index in range(len(reply))]
        tree.add(context, Completion(reply, logprobs, [call] * len(reply)), len(context))
        sampled += [(context + reply[: index + 1], logprobs[index], call) for index in range(len(reply))]
        seen.append(context + reply)

    answer, paths = paths_of(tree)
    stored = [
        (path.ids[: path.shared + offset + 1].tolist(), answer.logprobs[index], answer.versions[index])
        for path in paths
        for offset, index in enumerate(range(path.own.start, path.own.stop))
    ]
    assert sorted(token for token in stored if token[2] != NOT_SAMPLED) == sorted(sampled)
    given = [tuple(ids) for ids, _, version in stored if version == NOT_SAMPLED]
    assert len(given) == len(set(given)) and tree.tokens == len(stored)
    assert answer.length(paths[0].shared) == max(map(len, seen)) - paths[0].shared


@pytest.mark.parametrize(
    ("branch", "error"),
    [
        ((0, 1, 0), "no token of its own"),
        ((0, 1, 3), "no token of its own"),
        ((1, 1, 1), "before its parent"),
    ],
)
def test_an_answer_that_is_no_tree_is_refused(branch, error):
    fields = Answer.of([1, 2, 3], [0.0] * 3, [0] * 3, 1.0).model_dump()
    with pytest.raises(ValidationError, match=error):
        Answer.model_validate(
            fields | {"branches": [dict(zip(["parent", "shared", "start"], branch, strict=True))]}
        )


def test_an_answer_with_one_path_and_its_groups_prompt_is_stored_without_the_fields_of_a_tree():
    answer = Answer.of([1, 2], [0.0] * 2, [0] * 2, 1.0)
    assert not answer.model_dump().keys() & {"branches", "raw_prompt_ids"}
    assert [path.ids.tolist() for path in answer.paths(np.array([7], np.int32))] == [[7, 1, 2]]


@pytest.mark.parametrize("seed", range(100))
def test_a_turn_ends_at_the_token_that_completes_its_first_stop_string(seed):
    rng = random.Random(seed)
    stop = ["".join(rng.choices("aé ", k=rng.randint(1, 4))) for _ in range(2)]
    written = ("".join(rng.choices("aé b", k=30)) + stop[0]).encode()
    cuts = sorted({0, len(written), *rng.sample(range(len(written)), rng.randint(8, 30))})
    pieces = [written[start:end] for start, end in pairwise(cuts)]  # some end inside a character

    def decode(ids):
        return b"".join(pieces[token] for token in ids).decode(errors="replace")

    prefixes = [list(range(count + 1)) for count in range(len(pieces))]
    ids = next(ids for ids in prefixes if ends_with_stop(decode, stop, ids))
    assert ids == next(ids for ids in prefixes if any(string in decode(ids) for string in stop))
    text, found = cut_at_stop(decode(ids), stop)
    assert written.decode().startswith(text + found) and not any(string in text for string in stop)
    within = [[], *(ids for ids in prefixes if text.startswith(decode(ids)))]
    assert ids_within(decode, ids, text) == within[-1]
