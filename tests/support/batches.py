"""Made-up batches, and equation 5 written out plainly: one answer at a time, nothing packed or skipped."""

import random
import statistics

import torch
from transformers import AutoModelForCausalLM

from areal_bus import Config
from areal_bus.config.algorithm import Algorithm
from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.learning.advantages import Advantages
from areal_bus.records import Answer, Group, pack_ids
from tests.support.formulas import teacher_logprobs
from tests.support.models import END, TOKENS, plain_logprobs, plain_model


def learner_config(model, temperature=1.0, algorithm=None, lora=None, **train):
    algorithm = algorithm or {"average": "token"}
    distils = algorithm.get("preset") == "distill"
    return Config(
        model=str(model),
        output="unused",
        data={"train": "unused"},
        rollout={"temperature": temperature, "max_new_tokens": 21},
        algorithm=algorithm,
        teacher={"model": "unused"} if distils else {},
        lora=lora or {},
        train=train,
    )


@torch.no_grad()
def make_batch(model, rewards_by_group, temperature=1.0, lag_noise=0.3, seed=0, versions=(0,)):
    chance, batch = random.Random(seed), []
    for rewards in rewards_by_group:
        prompt, answers = chance.choices(range(len(TOKENS)), k=chance.randint(1, 12)), []
        for reward in rewards:
            # The end token is also the padding token, and turns up in mid-answer too.
            ids = [*chance.choices(range(len(TOKENS)), k=chance.randint(0, 20)), END]
            fresh = plain_logprobs(plain_model(model), prompt, ids, temperature).tolist()
            stale = [logprob + chance.gauss(0, lag_noise) for logprob in fresh]
            its_versions = sorted(random.Random(len(ids)).choices(versions, k=len(ids)))
            answers.append(Answer.of(ids, stale, its_versions, reward))
        batch.append(Group(raw_prompt_ids=pack_ids(prompt), answers=answers))
    return batch


def with_a_teacher(batch):
    def scored(answer):
        return answer.with_array(TEACHER_LOGPROBS, teacher_logprobs(answer.ids).tolist())

    return [group.model_copy(update={"answers": list(map(scored, group.answers))}) for group in batch]


def trainable_copy(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def plain_samples(batch):
    samples = []
    for group in batch:
        graded = [answer for answer in group.answers if answer.reward is not None]
        rewards = [answer.reward for answer in graded]
        spread = statistics.stdev(rewards) if len(rewards) > 1 else 0
        for answer in graded:
            samples.append(
                (group.prompt_ids, answer, (answer.reward - statistics.mean(rewards)) / (spread + 1e-6))
            )
    return samples


def equation_5(model, proximal_model, samples, temperature=1.0, clip=0.2):
    terms = []
    for prompt, answer, advantage in samples:
        current = plain_logprobs(model, prompt, answer.ids, temperature).exp()
        proximal = plain_logprobs(proximal_model, prompt, answer.ids, temperature).exp().detach()
        behaviour = torch.tensor(answer.logprobs).exp()
        w, u = proximal / behaviour, current / proximal
        objective = w * torch.min(u * advantage, u.clip(1 - clip, 1 + clip) * advantage)
        terms.append(objective[torch.tensor(answer.versions) >= 0])
    return -torch.cat(terms).mean()


def samples_of(batch):
    return Advantages(Algorithm(), longest_answer=21)(batch)
