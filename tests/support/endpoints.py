"""An episode behind the real endpoint, with a real tokenizer and an engine that follows a script."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import anthropic
import openai

from areal_bus.config.rollout import RolloutConfig
from areal_bus.engines.protocol import Completion, Sampling
from areal_bus.records import NOT_SAMPLED
from areal_bus.rollout.conversation import Conversation
from areal_bus.rollout.endpoint.server import open_endpoint
from areal_bus.rollout.sampler import Limits, Sampler
from areal_bus.system.meter import Meter

END = "<|im_end|>"


class ScriptedEngine:
    """Says each text in turn, and waits at `gate` if that is shut. An exception in the script is raised."""

    def __init__(self, model, texts):
        self._model, self._texts = model, iter(texts)
        self.calls, self.gate, self.started = [], asyncio.Event(), asyncio.Semaphore(0)
        self.gate.set()

    async def generate(self, prompt, sampling):
        text = next(self._texts)
        self.calls.append((list(prompt.ids), sampling))
        self.started.release()
        await self.gate.wait()
        if isinstance(text, Exception):
            raise text
        ids = []
        for token in self._ids(text + END)[: sampling.max_new_tokens]:
            ids.append(token)
            if sampling.should_stop and sampling.should_stop(ids):
                break
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids))

    def _ids(self, text):
        """A letter at a time, which is not how the tokenizer would encode the same text again."""
        tokenizer = self._model.tokenizer
        return [
            piece
            for token in self._model.ids(text)
            for piece in (
                [token]
                if token in tokenizer.added_tokens_decoder
                else tokenizer.convert_tokens_to_ids(list(tokenizer.convert_ids_to_tokens(token)))
            )
        ]


class Served:
    """One episode."""

    def __init__(self, endpoint, model, texts, context=4000, name="g0/0", **settings):
        config, chat = (
            RolloutConfig(**{"max_new_tokens": 2000, "max_prompt_tokens": 2000} | settings),
            model.chat(),
        )
        sampling = Sampling(config.max_new_tokens, stop_ids=chat.stop_ids)
        self.endpoint, self.model, self.engine = endpoint, model, ScriptedEngine(model, texts)
        limits = Limits(context, 1 << 20)
        self.sampler = Sampler(name, self.engine, chat, config, sampling, limits, Meter(), "generating", None)
        self.conversation = Conversation(self.sampler)
        self.key = endpoint.new_key(self.conversation)

    def end(self):
        self.sampler.close()
        self.endpoint.revoke(self.key)

    @property
    def prompts(self):
        return [self.model.tokenizer.decode(ids) for ids, _ in self.engine.calls]

    @property
    def answer(self):
        return self.sampler.tree.answer(0.0, self.sampler.truncated, None)

    @property
    def paths(self):
        return len(self.answer.branches) + self.sampler.tree.has_sampled

    @property
    def trained(self):
        """The text of each turn that would be trained on."""
        answer = self.answer
        ids = [
            token
            for token, version in zip(answer.ids, answer.versions, strict=True)
            if version != NOT_SAMPLED
        ]
        return self.model.tokenizer.decode(ids).removesuffix(END).split(END) if ids else []

    async def post(self, route, body, headers=None):
        """Returns the status and the JSON. `body` is sent as it is, unless it is a mapping."""
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        payload = {"json" if isinstance(body, dict) else "data": body}
        async with (
            aiohttp.ClientSession(headers=headers) as session,
            session.post(self.endpoint.base_url + route, **payload) as response,
        ):
            return response.status, await response.json()


@asynccontextmanager
async def serving(model, *texts, **settings):
    """Gives an episode that has the real clients as `openai` and `anthropic`."""
    async with open_endpoint() as endpoint:
        served = Served(endpoint, model, texts, **settings)
        options = {"base_url": endpoint.base_url, "api_key": served.key}
        plain = {"verify": False, "trust_env": False}  # loading certificates takes longer than a test
        async with (
            openai.AsyncOpenAI(
                **options, http_client=openai.DefaultAsyncHttpxClient(**plain)
            ) as served.openai,
            anthropic.AsyncAnthropic(
                **options, http_client=anthropic.DefaultAsyncHttpxClient(**plain)
            ) as served.anthropic,
        ):
            yield served
