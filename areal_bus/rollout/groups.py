"""From a task to its group of answers, for training and evaluation alike."""

import asyncio
from dataclasses import replace
from itertools import chain
from typing import cast

from areal_bus.config.schema import MAX_GROUP_BYTES
from areal_bus.engines.protocol import Engine, Sampling
from areal_bus.engines.routing import bytes_recorded
from areal_bus.events import Generate, GroupDone
from areal_bus.images import image_spans, images_in
from areal_bus.records import Answer, Fate, Group, all_equal, pack_ids
from areal_bus.rollout.answers import grade_together, run_episode
from areal_bus.rollout.chat import Passage
from areal_bus.rollout.episode import Episode, RolloutServices
from areal_bus.rollout.moving.owned import OwnedGroup
from areal_bus.rollout.sampler import Limits
from areal_bus.rollout.supervised import demonstrate, has_replies


async def roll_out(services: RolloutServices, work: Generate, owned: OwnedGroup | None = None) -> GroupDone:
    """With `owned`, the answers can be saved, continued and moved."""
    is_given = services.config.algorithm.resolved.is_supervised and has_replies(work.task)
    done = await (demonstrate(services, work) if is_given else _sample(services, work, owned))
    return done.model_copy(update={"group": done.group.model_copy(update={"source": work.task.source})})


async def _sample(services: RolloutServices, work: Generate, owned: OwnedGroup | None) -> GroupDone:
    config, context = services.config, services.context_tokens
    prompt = await services.chat.prompt(work.task, services.images)
    if not prompt or not prompt.ids:
        return GroupDone(key=work.lease, group=Group(), discarded="prompt_refused")
    if len(prompt.ids) > min(config.rollout.max_prompt_tokens, context - 1):
        return GroupDone(key=work.lease, group=Group(), discarded="prompt_too_long")
    routing_bytes = 0 if work.evaluation else bytes_recorded(services.engine, config)
    sampling = replace(_sampling(services, work.evaluation, prompt), records_routing=bool(routing_bytes))
    masks = config.reward.truncated == "mask" and not work.evaluation  # there it would flatter the accuracy
    services = replace(services, progress=work.progress)
    share = MAX_GROUP_BYTES // (config.bytes_per_token + routing_bytes) // work.answers
    own_prompt = config.rollout.max_prompt_tokens // 3  # an answer may hold one, as ids alone
    limits = Limits(context, max(sampling.max_new_tokens, share - own_prompt))
    engines = (
        [cast(Engine, answer) for answer in owned.answers] if owned else [services.engine] * work.answers
    )
    episodes = [
        Episode(replace(services, engine=engine), f"{work.lease}/{n}", work.task, prompt, sampling, limits)
        for n, engine in enumerate(engines)
    ]

    async def play(number: int) -> Answer:
        answer = await run_episode(episodes[number], masks)
        if owned:
            owned.end(number)
        return answer

    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(play(number)) for number in range(work.answers)]
    answers = await grade_together(services, work.lease, episodes, [task.result() for task in running])
    group = _group(prompt, answers)
    shown = [images_in(prompt.ids), *(episode._sampler.tree.images() for episode in episodes)]
    await services.keep_images(chain.from_iterable(shown))
    discarded: Fate | None = None
    if not group.rewards:
        discarded = "grading_failed" if any(answer.error for answer in answers) else "masked"
    elif config.algorithm.resolved.refill and not work.evaluation and all_equal(group.rewards):
        discarded = "no_signal"
    return GroupDone(key=work.lease, group=group, discarded=discarded)


def _group(prompt: Passage, answers: list[Answer]) -> Group:
    """The first answer's prompt is the group's, so an agent's prompt is stored once unless it varies."""
    prompts = [(answer.raw_prompt_ids, answer.prompt_images) for answer in answers]
    shared = next((own for own in prompts if own[0]), (pack_ids(prompt.ids), image_spans(prompt.ids)))
    answers = [
        answer.model_copy(update={"raw_prompt_ids": b"", "prompt_images": []}) if own == shared else answer
        for answer, own in zip(answers, prompts, strict=True)
    ]
    return Group(raw_prompt_ids=shared[0], prompt_images=shared[1], answers=answers)


def _sampling(services: RolloutServices, evaluation: bool, prompt: Passage) -> Sampling:
    """Each episode derives its own seed."""
    config = services.config
    if evaluation:
        longest, temperature, top_p = config.eval_max_new_tokens, config.eval_temperature, config.eval.top_p
    else:
        rollout = config.rollout
        longest, temperature, top_p = rollout.max_new_tokens, rollout.temperature, rollout.top_p
    return Sampling(longest, temperature, services.chat.stop_ids_for(prompt), config.seed, top_p)
