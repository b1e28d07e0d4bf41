"""From a row's own replies to a group, by tokenising them in place of sampling."""

from collections.abc import Iterable
from typing import NamedTuple

from jinja2 import TemplateError

from areal_bus.config.schema import Config
from areal_bus.data.prompts import Messages, Prompt
from areal_bus.engines.protocol import Completion, ModelInput
from areal_bus.events import Generate, GroupDone
from areal_bus.images import Image
from areal_bus.records import Answer, Fate, Group, Task
from areal_bus.rollout.calls import CallRefused, ChatRequest
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.chat_images import with_shown_images
from areal_bus.rollout.control_tokens import unescaped
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.history import Call, History, usable_id
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.requests.chats import from_workflow
from areal_bus.rollout.template import ASKED
from areal_bus.rollout.tree import EpisodeTree


class Turn(NamedTuple):
    context: list[int]  # as an episode that had come this far would give it to the engine
    ids: list[int]  # with the token that ends the turn


def has_replies(task: Task) -> bool:
    return bool(Prompt.from_json(task.prompt_json).replies)


async def demonstrate(services: RolloutServices, work: Generate) -> GroupDone:
    """A group of one answer. In an evaluation the engine scores it, which gives the held-out loss."""
    chat, engine, config, context = services.chat, services.engine, services.config, services.context_tokens
    with services.meter.doing(services.activity):
        try:
            shown = await chat.fetch_images(work.task, services.images)
            turns = await chat.thread(encode_turns, chat, work.task, [one.image for one in shown])
        except TemplateError as error:
            return _left_out(work, "prompt_refused", f"the chat template refuses it: {error}.")
        if fate := too_long(turns, config, context, work.evaluation):
            return _left_out(work, fate, f"its {excess(fate, [lengths(turns)], config, context)}.")
        logprobs = [
            await engine.score(ModelInput.of(turn.context), turn.ids)
            if work.evaluation
            else [0.0] * len(turn.ids)
            for turn in turns
        ]
    await services.keep_images(one.image for one in shown)
    answer = _answer(turns, logprobs, engine.version)
    update: dict[str, object] = {"raw_prompt_ids": b"", "prompt_images": [], "ungraded": True}
    if work.evaluation:
        update["logged"] = {"loss": -float(answer.logprobs.sum()) / answer.sampled_versions.size}
    answers = [answer.model_copy(update=update)]
    group = Group(raw_prompt_ids=answer.raw_prompt_ids, prompt_images=answer.prompt_images, answers=answers)
    return GroupDone(key=work.lease, group=group, discarded=None)


def _left_out(work: Generate, fate: Fate, why: str) -> GroupDone:
    """`train` does not tokenise the rows before it starts, so this may be the first that its user hears."""
    rows = "held-out rows" if work.evaluation else "rows"
    kind = f"{rows} of {work.task.source}" if work.task.source else rows
    detail = f"the first was task {work.task.row + 1}, because {why} `areal-bus check` counts them."
    warn_once(f"{kind} are left out as {fate}", detail, most=1, about="some")
    return GroupDone(key=work.lease, group=Group(), discarded=fate)


def encode_turns(chat: Chat, task: Task, images: Iterable[Image] = ()) -> list[Turn]:
    """Each of the assistant's turns that is trained. `images` are the task's. Raises TemplateError."""
    first = chat.encode(task, images)
    prompt = Prompt.from_json(prompt_json := with_shown_images(task.prompt_json, first.images))
    if any(one["role"] == "assistant" and chat.images.within(one["content"]) for one in prompt.replies):
        raise TemplateError("a reply of the assistant's has an image, and the model writes only text")
    replies, tools = _tidied(chat, list(prompt.replies)), prompt.tools or []
    if first.prefill or not (tools or replies[1:] or replies[0].get("tool_calls")):
        text, end = chat.written(replies[0], first, first.text, tools)
        return [Turn(first.ids, chat.format.encode_rest(text + end))]
    history, turns = History(chat.format, prompt_json), []
    for index, (given, reply) in enumerate(zip(prompt.replies, replies, strict=True)):
        if reply["role"] != "assistant" or not given.get("weight", 1):
            continue
        context = history.context(ChatRequest(prompt.messages + replies[:index], tools, continues_last=False))
        text, end = chat.written(reply, first, context.rendered.escaped, tools)
        turns.append(Turn(context.ids, chat.format.encode_rest(text + end)))
        path, messages = context.ids + turns[-1].ids, [*context.messages, reply]
        history.add(
            str(index), Call.of(context.rendered, messages, path, len(path) - 1, unescaped(text), end)
        )
    return turns


def lengths(turns: list[Turn]) -> tuple[int, int]:
    """The tokens of the prompt, and those by which the longest path exceeds it."""
    prompt = len(turns[0].context)
    return prompt, max(len(turn.context) + len(turn.ids) for turn in turns) - prompt


def too_long(turns: list[Turn], config: Config, context_tokens: int, evaluation: bool) -> Fate | None:
    """A row is left out whole, because one that is cut would teach the model never to stop."""
    prompt, response = lengths(turns)
    if prompt > min(config.rollout.max_prompt_tokens, context_tokens - 1):
        return "prompt_too_long"
    longest = config.longest_answer if evaluation else config.rollout.max_new_tokens
    return "response_too_long" if response > min(longest, context_tokens - prompt) else None


def excess(fate: Fate, sizes: list[tuple[int, int]], config: Config, context_tokens: int) -> str:
    """For rows of these `lengths` that are `too_long`, the longest and the limit."""
    rollout = config.rollout
    if fate == "prompt_too_long":
        part, longest = "prompt", max(prompt for prompt, _ in sizes)
        limit = f"rollout.max_prompt_tokens is {rollout.max_prompt_tokens}"
    else:
        part, longest = "response", max(response for _, response in sizes)
        limit = f"rollout.max_new_tokens is {rollout.max_new_tokens}"
    is_the_models = context_tokens < rollout.max_prompt_tokens + config.longest_answer
    if is_the_models and max(map(sum, sizes)) > context_tokens:
        limit += f". The model holds {context_tokens} tokens in all"
    return f"{part} has {longest} tokens, and {limit}"


def _answer(turns: list[Turn], logprobs: list[list[float]], version: int) -> Answer:
    tree = EpisodeTree()
    for turn, scores in zip(turns, logprobs, strict=True):
        tree.add(turn.context, Completion(turn.ids, scores, [version] * len(turn.ids)), len(turns[0].context))
    return tree.answer(0.0, False, None)


def _tidied(chat: Chat, replies: Messages) -> Messages:
    """As an agent's request would be, with an id for each call that the template takes."""
    try:
        tidied = from_workflow(ChatRequest([*replies, ASKED])).messages[:-1]  # which may not end with a call
    except CallRefused as error:
        raise TemplateError(f"of the messages after the prompt, {error}") from None
    for message in tidied:
        for holder, key in [
            (message, "tool_call_id"),
            *((call, "id") for call in message.get("tool_calls", ())),
        ]:
            if key in holder and not chat.format.takes_any_call_id:
                holder[key] = usable_id(holder[key])
    return tidied
