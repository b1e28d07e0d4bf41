"""Each paper's objective, written out for one answer at a time. Nothing here uses the product's parts."""

from statistics import mean, stdev
from types import SimpleNamespace

import torch

LONGEST = 21


def teacher_logprobs(ids):
    """A made-up teacher, whose logprob depends on the token alone."""
    return -torch.tensor(ids) / 8


@torch.no_grad()
def answers_of(batch, model, head, step):
    """What is known of each answer before the step."""
    answers, everyone = [], [reward for group in batch for reward in group.rewards]
    for group in batch:
        graded = [answer for answer in group.answers if answer.reward is not None]
        for answer in graded:
            proximal, _, old_value = read(model, head, group.prompt_ids, answer.ids)
            behaviour = torch.tensor(answer.logprobs)
            answers.append(
                SimpleNamespace(
                    prompt_ids=group.prompt_ids,
                    ids=answer.ids,
                    proximal=proximal,
                    behaviour=behaviour,
                    teacher=teacher_logprobs(answer.ids),
                    w=(proximal - behaviour).exp(),
                    old_value=old_value,
                    lag=step - 1 - torch.tensor(answer.versions),
                    n=len(proximal),
                    length=answer.ids.size,
                    reward=answer.reward,
                    peers=group.rewards,
                    peer_lengths=[peer.ids.size for peer in graded],
                    everyone=everyone,
                )
            )
    _add_gae(answers)
    return answers


def in_training(a, model, head):
    """One of those answers, with what the model and the value head that are being trained make of it."""
    logprobs, entropy, value = read(model, head, a.prompt_ids, a.ids)
    u = (logprobs - a.proximal).exp()
    return SimpleNamespace(**vars(a), logprobs=logprobs, u=u, entropy=entropy, value=value)


def read(model, head, prompt_ids, answer_ids):
    ids, start = torch.tensor([*prompt_ids, *answer_ids]).long(), prompt_ids.size
    hidden = model.model(ids[None]).last_hidden_state[0, start - 1 : -1]
    policy = torch.distributions.Categorical(logits=model.lm_head(hidden))
    return policy.log_prob(ids[start:]), policy.entropy(), hidden @ head[:-1] + head[-1]


def _add_gae(answers):
    for a in answers:
        v = [*a.old_value.tolist(), 0.0]
        delta = [(a.reward if t == a.n - 1 else 0) + v[t + 1] - v[t] for t in range(a.n)]
        a.gae = torch.tensor([sum(0.95**k * delta[t + k] for k in range(a.n - t)) for t in range(a.n)])
    add_whitened(answers)


def add_whitened(answers):
    pooled = torch.cat([a.gae for a in answers])
    for a in answers:
        a.white = (a.gae - pooled.mean()) / (pooled.std() + 1e-6)


def z(value, among):
    return (value - mean(among)) / (stdev(among) + 1e-6) if len(among) > 1 else 0.0


def clipped(u, advantage, low=0.2, high=0.2):
    return torch.min(u * advantage, u.clip(1 - low, 1 + high) * advantage)


def shared(ratio, logprobs):
    """GSPO's equation 14: the answer's ratio at each token, with that token's gradient."""
    return ratio.detach() * logprobs.exp() / logprobs.exp().detach()


def token_mean(terms):
    return torch.cat(list(terms)).mean()


def answer_mean(terms):
    return torch.stack([term.mean() for term in terms]).mean()


def areal(answers):
    def plus_or_minus_5(reward):
        return 10 * reward - 5

    return -token_mean(
        a.w * clipped(a.u, z(plus_or_minus_5(a.reward), list(map(plus_or_minus_5, a.everyone))))
        for a in answers
    )


def grpo(answers):
    return -answer_mean(a.w * clipped(a.u, z(a.reward, a.peers)) for a in answers)


def tapered(a, advantage):
    """TOPR's weight on PPO's objective: 1 for a positive advantage, or the answer's ratio up to 1."""
    weight = torch.where(torch.as_tensor(advantage) > 0, 1, a.w.prod().clip(max=1))
    return weight * clipped(a.u, advantage)


def tapered_grpo(answers):
    return -answer_mean(tapered(a, z(a.reward, a.peers)) for a in answers)


def dr_grpo(answers):
    return -sum((a.w * clipped(a.u, a.reward - mean(a.peers))).sum() / LONGEST for a in answers) / len(
        answers
    )


def dapo(answers):
    def shaped(reward, length, cache=0.2 * LONGEST):
        return reward if length <= LONGEST - cache else reward + max(((LONGEST - cache) - length) / cache, -1)

    return -token_mean(
        a.w
        * clipped(a.u, z(shaped(a.reward, a.length), list(map(shaped, a.peers, a.peer_lengths))), 0.2, 0.28)
        for a in answers
    )


def gspo(answers):
    return -answer_mean(
        a.w * clipped(shared(a.u.prod() ** (1 / a.n), a.logprobs), z(a.reward, a.peers), 3e-4, 4e-4)
        for a in answers
    )


def cispo(answers):
    return -token_mean(a.w * a.u.clip(max=5).detach() * z(a.reward, a.peers) * a.logprobs for a in answers)


def rloo(answers):
    def others(a):
        return (sum(a.peers) - a.reward) / (len(a.peers) - 1) if len(a.peers) > 1 else a.reward

    return -answer_mean(
        a.w
        * clipped(a.u.prod().detach() * (1 + a.n * (a.logprobs - a.logprobs.detach())), a.reward - others(a))
        for a in answers
    )


def ppo(answers, epsilon=lambda a: 0.2):
    def value_loss(a):
        target, near = a.gae + a.old_value, a.old_value + (a.value - a.old_value).clip(-0.2, 0.2)
        return torch.max((a.value - target) ** 2, (near - target) ** 2) / 2

    policy = token_mean(a.w * clipped(a.u, a.white, epsilon(a), epsilon(a)) for a in answers)
    return -policy + 0.5 * token_mean(map(value_loss, answers))


def staleness_ppo(answers):
    bonus = 0.01 * token_mean(a.entropy for a in answers)
    return ppo(answers, lambda a: 0.2 * (0.95**a.lag).clip(min=0.1)) - bonus


def distill(answers, reward_weight=0.0, teacher_weight=1.0):
    def advantage(a):
        return reward_weight * z(a.reward, a.peers) + teacher_weight * (a.teacher - a.proximal)

    return -token_mean(a.w * clipped(a.u, advantage(a)) for a in answers)


def sft(answers):
    return -token_mean(a.logprobs for a in answers)
