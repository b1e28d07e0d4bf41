"""Random episodes as lists of calls, and what plain transformers makes of each call alone."""

import random
from types import SimpleNamespace
from typing import NamedTuple

import torch

from areal_bus.engines.protocol import Completion
from areal_bus.records import Group
from areal_bus.rollout.tree import EpisodeTree
from tests.support import formulas

STEP, VERSIONS = 61, (0, 45, 58, 60)
# Few, so that contexts also agree by chance. The model writes other tokens, so its own can be told apart.
GIVEN = range(3, 6)


class Call(NamedTuple):
    context: list[int]
    ids: list[int]


def random_calls(chance, system):
    """Each call extends an earlier one, repeats its context, or leaves it anywhere, even at token 0."""
    calls = []
    for number in range(chance.randint(1, 10)):
        earlier = chance.choice(calls) if calls else Call(system, [])
        whole = earlier.context + earlier.ids
        kept = chance.choice([len(whole), len(whole), len(earlier.context), chance.randint(0, len(whole)), 0])
        context = whole[:kept] + chance.choices(GIVEN, k=chance.randint(0 if kept else 1, 4))
        # A first token of its own makes a call's ancestors follow from the ids. Some calls get no reply.
        reply = [10 + number, *chance.choices(range(20, 40), k=chance.randint(0, 8))]
        calls.append(Call(context, [] if calls and chance.random() < 0.15 else reply))
    return calls


def random_groups(rewards_by_group, seed):
    """For each group, each episode's calls and reward. In the first group, two episodes are equal."""
    chance, groups = random.Random(seed), []
    for rewards in rewards_by_group:
        system = chance.choices(GIVEN, k=chance.randint(1, 12))
        groups.append([(random_calls(chance, system), reward) for reward in rewards])
    groups[0][1] = (groups[0][0][0], groups[0][1][1])
    return groups


def answer_of(calls, reward, logprobs=None, versions=None):
    """`logprobs` and `versions` have a list for each call."""
    tree = EpisodeTree()
    for index, (context, ids) in enumerate(calls):
        sampled = Completion(
            ids=ids,
            logprobs=logprobs[index] if logprobs else [-3.0] * len(ids),
            versions=versions[index] if versions else [0] * len(ids),
        )
        tree.add(context, sampled, len(calls[0].context))
    return tree.answer(reward, False, None)


def group_of(answers):
    """As it is stored: an answer holds its prompt only if that is not the group's."""
    prompt = answers[0].raw_prompt_ids
    return Group(
        raw_prompt_ids=prompt,
        answers=[
            a.model_copy(update={"raw_prompt_ids": b""}) if a.raw_prompt_ids == prompt else a for a in answers
        ],
    )


def _read(model, head, calls):
    alone = [formulas.read(model, head, torch.tensor(context).numpy(), ids) for context, ids in calls if ids]
    return [torch.cat(parts) for parts in zip(*alone, strict=True)]


@torch.no_grad()
def batch_and_episodes(groups, model, head):
    """The batch, and each episode as the formulas take it, with its tokens in the order of its calls."""
    chance, batch, episodes = random.Random(0), [], []
    everyone = [reward for group in groups for _, reward in group]
    for group in groups:
        answers = []
        lengths = [
            max(len(call.context + call.ids) for call in calls) - len(calls[0].context) for calls, _ in group
        ]
        for (calls, reward), length in zip(group, lengths, strict=True):
            proximal, _, old_value = _read(model, head, calls)
            behaviour = proximal + torch.tensor([chance.gauss(0, 0.3) for _ in proximal])
            versions = torch.tensor(chance.choices(VERSIONS, k=len(proximal)))
            sizes = [len(call.ids) for call in calls]
            by_call = ([part.tolist() for part in whole.split(sizes)] for whole in (behaviour, versions))
            answers.append(answer_of(calls, reward, *by_call))
            episodes.append(
                SimpleNamespace(
                    calls=calls,
                    proximal=proximal,
                    behaviour=behaviour,
                    teacher=formulas.teacher_logprobs([token for call in calls for token in call.ids]),
                    w=(proximal - behaviour).exp(),
                    old_value=old_value,
                    gae=_gae(calls, old_value.tolist(), reward),
                    lag=STEP - 1 - versions,
                    n=len(proximal),
                    length=length,
                    reward=reward,
                    peers=[peer for _, peer in group],
                    peer_lengths=lengths,
                    everyone=everyone,
                )
            )
        batch.append(group_of(answers))
    formulas.add_whitened(episodes)
    return batch, episodes


def in_training(a, model, head):
    logprobs, entropy, value = _read(model, head, a.calls)
    u = (logprobs - a.proximal).exp()
    return SimpleNamespace(**vars(a), logprobs=logprobs, u=u, entropy=entropy, value=value)


def _gae(calls, values, reward):
    """A sampled token is named by the sequence that it ends."""
    names = [(*context, *ids[: index + 1]) for context, ids in calls for index in range(len(ids))]
    value = dict(zip(names, values, strict=True))
    parent = {
        name: next((name[:n] for n in range(len(name) - 1, 0, -1) if name[:n] in value), None)
        for name in names
    }

    def advantage(name):
        outcomes = [value[child] + 0.95 * advantage(child) for child in names if parent[child] == name] or [
            reward
        ]
        return sum(outcomes) / len(outcomes) - value[name]

    return torch.tensor(list(map(advantage, names)))
