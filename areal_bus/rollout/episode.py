"""An episode: the model's turns, feedback and grading that make one answer."""

import asyncio
import copy
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import PIL.Image

from areal_bus.config.reward_names import MODEL_REWARDS, needs_the_prompt
from areal_bus.config.schema import Config
from areal_bus.data.prompts import Messages, Prompt, Tools
from areal_bus.engines.protocol import Completion, Engine, Sampling
from areal_bus.events import Grade, Reply, Score
from areal_bus.images import Image, ImageStore
from areal_bus.records import Activity, Progress, Task
from areal_bus.rollout.calls import (
    CallRefused,
    ChatReply,
    ChatRequest,
    ContextOverflow,
    EpisodeEnded,
    Message,
)
from areal_bus.rollout.chat import Chat, Passage
from areal_bus.rollout.chat_images import with_readable_images, with_shown_images
from areal_bus.rollout.conversation import Conversation
from areal_bus.rollout.grading import GradingFailed, Requests, Written, users_fields, written_in_chats
from areal_bus.rollout.sampler import Limits, Sampler
from areal_bus.rollout.stuck.watchdog import Watchdog
from areal_bus.rollout.tool_loop import run_tool_loop
from areal_bus.rollout.transcript import Transcript
from areal_bus.store.image_files import BadImage, pixels
from areal_bus.system.meter import Meter
from areal_bus.users_code import is_users

if TYPE_CHECKING:
    from areal_bus.rollout.endpoint.server import Endpoint

# A task whose turn became a branch goes on from that turn, as do the tasks that it starts.
# It holds only a key, because a shared client's connections keep the context in which they were opened.
_branch: ContextVar[object] = ContextVar("branch", default=None)


@dataclass(frozen=True)
class RolloutServices:
    """What all of a generator's episodes share."""

    config: Config
    engine: Engine
    chat: Chat
    workflow: "Workflow"
    context_tokens: int
    request: Callable[[Grade], Awaitable[Reply]]
    meter: Meter = field(default_factory=Meter)
    activity: Activity = "generating"  # what time in the engine counts as
    progress: Progress | None = None  # of the run, when this group was started
    watchdog: Watchdog | None = None
    endpoint: "Endpoint | None" = None
    images: ImageStore | None = None

    async def keep_images(self, images: Iterable[Image]) -> None:
        """Before a group that refers to them is delivered."""
        if self.images:
            await asyncio.gather(*map(self.images.put, set(images)))


class Episode:
    """What a workflow acts on."""

    def __init__(
        self,
        services: RolloutServices,
        name: str,
        task: Task,
        prompt: Passage,
        sampling: Sampling,
        limits: Limits,
    ) -> None:
        self._services, self._name, self._task, self._prompt = services, name, task, prompt
        config = services.config.rollout
        watchdog = services.watchdog if is_users(config.workflow) else None
        watch = watchdog.episode(name, task.row) if watchdog else None
        self._sampler = Sampler(
            name,
            services.engine,
            services.chat,
            config,
            sampling,
            limits,
            services.meter,
            services.activity,
            watch,
        )
        self._first_transcript = Transcript(prompt)
        self._transcripts: dict[object, Transcript] = {}
        self._conversation = Conversation(self._sampler, task.prompt_json, prompt.images)
        self._key: str | None = None
        self._is_closed = False
        self._ids_by_turn: dict[str, list[int]] = {}
        self._requests = Requests(name, services.request, services.meter)
        self._graded: tuple[Grade, Score] | None = None  # the latest

    @property
    def row(self) -> dict[str, Any]:
        """The task's columns. An image of its prompt is a data: URL."""
        text = self._task.columns_json
        if self._prompt.images:
            text = json.dumps(json.loads(text))  # so that markers are written as below
        for shown in self._prompt.images:
            text = text.replace(json.dumps(shown.image.marker), f'"{shown.url}"')
        return dict(json.loads(text))

    @property
    def images(self) -> list[PIL.Image.Image]:
        """Those of the task's prompt, each once and in order. They are decoded anew each time."""
        return [pixels(shown.image) for shown in self._prompt.images]

    @property
    def messages(self) -> Messages:
        """The task's prompt as a new list of chat messages. One with images has content parts."""
        prompt = Prompt.from_json(with_shown_images(self._task.prompt_json, self._prompt.images))
        content = self._services.chat.images.content
        return [message | {"content": content(message["content"])} for message in prompt.messages]

    @property
    def tools(self) -> Tools:
        """The tools that the task's row describes."""
        return Prompt.from_json(self._task.prompt_json).tools or []

    @property
    def max_turns(self) -> int:
        return self._services.config.rollout.max_turns

    @property
    def room(self) -> int:
        """The tokens that are left of the answer's limit, for `generate`."""
        return self._room(self._transcript)

    @property
    def base_url(self) -> str:
        """For an OpenAI or Anthropic client."""
        return self._endpoint.base_url

    @property
    def api_key(self) -> str:
        """It opens this episode alone, and only until the workflow returns."""
        if self._key is None:
            self._sampler.require_open("episode.api_key")
            self._key = self._endpoint.new_key(self._conversation)
        return self._key

    async def generate(self, max_new_tokens: int | None = None) -> str:
        """The model's next turn. Empty if there is no room for one. If cancelled, it adds nothing."""
        await self._require_open("generate")
        sampler, prompt = self._sampler, self._prompt.ids
        async with self._transcript.generating() as transcript:
            _branch.set(transcript.key)
            self._transcripts[transcript.key] = transcript
            limits = self._room(transcript), sampler.config.max_turn_tokens, max_new_tokens
            if (longest := min(limit for limit in limits if limit is not None)) <= 0:
                sampler.mark_truncated()
                await asyncio.sleep(0)  # or a loop that waits for more would block every other episode
                return ""
            sampler.begin(len(prompt))
            turn = await sampler.sample(prompt + transcript.ids, longest)
            try:
                sampler.record(turn, len(prompt), turn.is_cut_off)
            except ContextOverflow:
                return ""
            transcript.ids += turn.completion.ids
            transcript.begin_reply()
            self._ids_by_turn[turn.text] = turn.completion.ids
            sampler.latest_text = turn.text
            return turn.text

    async def tell(self, text: object, role: str = "user") -> bool:
        """End the model's turn, and add a message. False if that would leave it no room to reply.

        The message may be or hold images, as a tool's result may.
        """
        await self._require_open("tell")
        transcript, chat = self._transcript, self._services.chat
        async with transcript.extending("tell"):
            try:
                # A tool's result may be a number, and `str` is how a template would write it.
                text = await self._conversation.images.in_result(text) or str(text)
            except BadImage as error:
                raise CallRefused(f"episode.tell(): the image {error}.") from None
            # Messages in a row are rendered together, or an empty turn of the model's would lie between them.
            start = len(transcript.ids) - (len(transcript.last_passage.ids) if transcript.told else 0)
            last_id = transcript.ids[start - 1] if start else None
            stopped = last_id in self._sampler.sampling.stop_ids
            with self._sampler.waiting():
                passage = await chat.next_turn(text, role, stopped, earlier=transcript.told, last_id=last_id)
            if added := self._add(transcript, passage, start):
                transcript.turns += not transcript.told
                transcript.told.append((text, role))
            return added

    async def append(self, text: str) -> bool:
        """Add text within the model's turn, with no template around it. False if there is no room."""
        await self._require_open("append")
        transcript = self._transcript
        async with transcript.extending("append"):
            with self._sampler.waiting():
                passage = await self._services.chat.passage(text)
            if added := self._add(transcript, passage, len(transcript.ids)):
                transcript.begin_reply()
            return added

    async def chat(
        self, messages: Messages, tools: Tools | None = None, max_new_tokens: int | None = None
    ) -> Message:
        """The model's reply to a whole chat. `tools` default to the row's. Raises ContextOverflow."""
        return (await self._reply(messages, self.tools if tools is None else tools, max_new_tokens)).message

    async def use_tools(
        self, functions: Sequence[Callable[..., Any]], messages: Messages | None = None
    ) -> str:
        """Let the model call these functions until it answers, and return that answer.

        The chat starts from the task's prompt, or from `messages`, to which it is then appended.
        """

        async def chat(messages: Messages, tools: Tools) -> Message:
            return (await self._reply(messages, tools)).whole_message

        messages = self.messages if messages is None else messages
        with_images = self._conversation.images.as_content
        return await run_tool_loop(chat, messages, functions, self.tools, self.max_turns, with_images)

    async def grade(self, response: str, columns: Mapping[str, Any] | None = None) -> float:
        """The reward of a response. The reward gets `columns` as if they were the row's."""
        if self._task.ungraded:
            return 0.0
        counts_as_0 = self._sampler.truncated and self._services.config.reward.truncated != "grade"
        with self._sampler.waiting():
            request = await self._grade_request(response, columns)
            score = Score(key=request.key, reward=0.0) if counts_as_0 else await self._requests.ask(request)
        if not score.error or request.in_group:
            self._graded = request, score
        if score.error:
            raise GradingFailed(score.error)
        return score.reward or 0.0  # there is none yet if a reward waits for the group

    async def python(self, program: str) -> str:
        """Run a program in a reward worker's sandbox, and return what it printed."""
        with self._sampler.waiting():
            score = await self._requests.ask(self._requests.make(program, run_as_python=True))
        if score.error:
            raise GradingFailed(score.error)
        return score.output or ""

    @property
    def _transcript(self) -> Transcript:
        return self._transcripts.get(_branch.get(), self._first_transcript)

    @property
    def _endpoint(self) -> "Endpoint":
        assert self._services.endpoint, "this process has no endpoint"
        return self._services.endpoint

    async def _reply(self, messages: Messages, tools: Tools, max_tokens: int | None = None) -> ChatReply:
        """A copy, which the workflow may change."""
        await self._require_open("chat")
        request = ChatRequest(messages, tools, max_tokens=max_tokens)
        return copy.deepcopy(await self._conversation.complete(request))

    async def _require_open(self, method: str) -> None:
        try:
            self._sampler.require_open(f"episode.{method}()")
        except EpisodeEnded:
            await asyncio.sleep(0)  # or a loop that swallows the error would block every other episode
            raise

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._sampler.close()
        if self._key:
            self._endpoint.revoke(self._key)
        if ids := self._first_transcript.ids:  # which may end with a message that got no reply
            self._sampler.tree.add(self._prompt.ids + ids, Completion(), len(self._prompt.ids))

    def _room(self, transcript: Transcript) -> int:
        if transcript.is_out_of_room or self._sampler.overflow:
            return 0
        prompt_tokens = len(self._prompt.ids)
        return max(self._sampler.longest_path(prompt_tokens) - prompt_tokens - len(transcript.ids), 0)

    def _add(self, transcript: Transcript, passage: Passage, start: int) -> bool:
        replaced = len(transcript.ids) - start
        if transcript.is_out_of_room or len(passage.ids) - replaced >= self._room(transcript):
            transcript.is_out_of_room = True
            return False
        transcript.last_passage = passage
        transcript.ids[start:] = passage.ids
        return True

    async def _grade_request(self, response: str, columns: Mapping[str, Any] | None) -> Grade:
        services, transcript = self._services, self._transcript
        # A chat's replies come with their reasoning taken out.
        replies = 0 if response in self._ids_by_turn else self._conversation.replies
        fields: dict[str, Any] = {"reasoning_opened": transcript.last_passage.in_reasoning and not replies}
        if needs_the_prompt(reward := services.config.reward):
            written = Written(self._prompt, transcript.ids, self._ids_by_turn.get(response), transcript.turns)
            if replies:
                written = written_in_chats(self._prompt, self._sampler.tree, replies)
            fields |= await users_fields(services.chat, response, written, services.progress)
            if reward.weights.keys() & MODEL_REWARDS:
                chat = {"prompt_json": with_readable_images(self._task.prompt_json, self._task.images)}
                fields["details"] = fields["details"].model_copy(update=chat)
            fields["in_group"] = services.config.rollout.is_single_turn
        row = self._task.columns_json
        if columns:
            row = json.dumps(json.loads(row) | dict(columns))
            for shown in self._prompt.images if '"data:' in row else ():  # taken from `self.row`
                row = row.replace(f'"{shown.url}"', json.dumps(shown.image.marker))
        return self._requests.make(response, columns_json=row, task_source=self._task.source, **fields)


Workflow = Callable[[Episode], Awaitable[float | Mapping[str, Any]]]
