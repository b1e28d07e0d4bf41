"""Real agents on a real engine, whose weights are swapped between their calls and in the middle of them.

The agents call in rounds. Even versions stall within each reply, so a call that one of them begins cannot end
before the next swap, however the processes are scheduled.

    round 0:        version 0, swap, version 1
    round 1:        version 1, whose caches the engine may still have
    round 2:  swap, version 2, swap, version 3
"""

import asyncio
import json
from dataclasses import dataclass, field, replace
from itertools import count

from areal_bus.engines.protocol import Completion, ModelInput, Sampling
from areal_bus.events import Generate
from areal_bus.models.source import context_tokens
from areal_bus.observe.rollouts import token_fields
from areal_bus.records import Task
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.services import open_rollout
from tests.support.engines import running_engine
from tests.support.graders import running_pool

_TOKENS_BEFORE_A_SWAP = 6


@dataclass
class Call:
    prompt: ModelInput
    sampling: Sampling
    completion: Completion | None = None
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, engine):
        loop, should_stop = asyncio.get_running_loop(), self.sampling.should_stop

        def on_token(ids):
            if len(ids) == _TOKENS_BEFORE_A_SWAP:
                loop.call_soon_threadsafe(self.begun.set)
            return bool(should_stop and should_stop(ids))

        self.completion = await engine.generate(self.prompt, replace(self.sampling, should_stop=on_token))
        self.ended.set()

    @property
    def ids(self):
        return [*self.prompt.ids, *self.completion.ids]


class Agent:
    """One episode of a command. It stands between that episode and the engine, and keeps what passes."""

    def __init__(self, config, row):
        self.config, self._row = config, row
        self.calls, self.waiting = [], asyncio.Queue()
        self.answer = self.sequences = self.response = self.origin = None

    async def generate(self, prompt, sampling):
        self.calls.append(call := Call(replace(prompt, ids=list(prompt.ids)), sampling))
        self.waiting.put_nowait(call)
        await call.ended.wait()
        return call.completion

    async def play(self, chat, context, graders):
        async def grade(request):
            self.response = request.response
            return await graders.grade(request)

        task = Task(row=0, prompt_json=json.dumps(self._row["question"]), columns_json=json.dumps(self._row))
        async with open_rollout(self.config) as rollout:
            services, self.origin = rollout.services(self, chat, context, grade), rollout.endpoint.origin
            work = Generate(lease="g0.0", task=task, answers=1, evaluation=False)
            group = (await roll_out(services, work)).group
        (self.answer,) = group.answers
        self.sequences = token_fields(self.answer, group.prompt_of(self.answer))["sequences"]
        self.waiting.put_nowait(None)

    @property
    def continuations(self):
        """For each call after the first, whether it goes on from the very tokens of the one before."""
        pairs = zip(self.calls, self.calls[1:], strict=False)
        return [later.prompt.ids[: len(call.ids)] == call.ids for call, later in pairs]


async def play_across_swaps(agents, weights):
    """`weights(version)` is a folder. Returns how many tokens the engine sampled."""
    config = agents[0].config
    chat, context = Chat(weights(0), config.data), context_tokens(config, weights(0))
    async with (
        running_engine(config) as engine,
        running_pool(config) as graders,
        asyncio.TaskGroup() as tasks,
    ):
        for agent in agents:
            tasks.create_task(agent.play(chat, context, graders))
        await _serve_in_rounds(engine, agents, weights)
    return engine.sampled_tokens


async def _serve_in_rounds(engine, agents, weights):
    async def swap():
        await engine.swap(weights(engine.version + 1), engine.version + 1)

    for number in count():
        calls = {agent: call for agent in agents if (call := await agent.waiting.get())}
        if not (agents := list(calls)):
            return
        if number and number % 2 == 0:
            await swap()
        async with asyncio.TaskGroup() as tasks:
            for call in calls.values():
                tasks.create_task(call.run(engine))
            if number % 2 == 0:
                for call in calls.values():
                    await call.begun.wait()
                await swap()
