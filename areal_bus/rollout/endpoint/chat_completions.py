"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import ClassVar

from areal_bus.rollout.calls import ChatReply, ChatRequest
from areal_bus.rollout.endpoint.exchange import Json, Stored, arguments_text, event
from areal_bus.rollout.requests.chats import checked, read_messages, read_openai_tools, read_stop
from areal_bus.rollout.requests.fields import Fields, OtherFields
from areal_bus.rollout.requests.json_output import read_output_schema

MOST_CHOICES = 128
OPENAI_HARMLESS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}
_OTHERS = OtherFields(
    harmless={*OPENAI_HARMLESS, "prediction"},
    overridden={"seed", "top_k", "min_p", "reasoning_effort", "reasoning", "verbosity"},
    neutral={
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
        "logit_bias": {},
        "logprobs": False,
        "top_logprobs": 0,
        "modalities": ["text"],
    },
)
_FINISH = {"end": "stop", "stop_string": "stop", "tool_calls": "tool_calls", "length": "length"}


class ChatCompletions:
    KEEP_ALIVE: ClassVar[str] = ": keep-alive\n\n"

    def __init__(self, body: Fields, stored: Stored) -> None:
        limits = body.count("max_completion_tokens"), body.count("max_tokens")
        request = ChatRequest(
            read_messages(body),
            **read_openai_tools(body),
            max_tokens=min(filter(None, limits), default=None),
            stop=read_stop(body, "stop"),
            model=body.get("model", str) or "",
            temperature=body.get("temperature", float),
            top_p=body.get("top_p", float),
            continues_last=bool(body.get("continue_final_message", bool)),  # vLLM's name
            choices=body.count("n", MOST_CHOICES) or 1,
            output_schema=read_output_schema(body.child("response_format")),
        )
        self.streams = bool(body.get("stream", bool))
        self._streams_usage = body.child("stream_options").get("include_usage", bool)
        body.check_the_rest(_OTHERS)
        self.request = checked(request)

    def response(self, replies: list[ChatReply]) -> Json:
        first, sampled = replies[0], sum(reply.sampled_tokens for reply in replies)
        return {
            "id": f"chatcmpl-{first.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.request.model,
            "choices": [
                {"index": index, "message": _message(reply), "finish_reason": _FINISH[reply.finish]}
                for index, reply in enumerate(replies)
            ],
            "usage": {
                "prompt_tokens": first.prompt_tokens,
                "completion_tokens": sampled,
                "total_tokens": first.prompt_tokens + sampled,
                "prompt_tokens_details": {"cached_tokens": first.reused_tokens},
                "completion_tokens_details": {
                    "reasoning_tokens": sum(one.reasoning_tokens for one in replies)
                },
            },
        }

    def events(self, response: Json) -> Iterator[str]:
        chunk = {key: response[key] for key in ("id", "created", "model")} | {
            "object": "chat.completion.chunk"
        }
        for choice in response["choices"]:
            delta = dict(choice["message"])
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
            for part, finish in ((delta, None), ({}, choice["finish_reason"])):
                yield event(
                    chunk | {"choices": [{"index": choice["index"], "delta": part, "finish_reason": finish}]}
                )
        if self._streams_usage:
            yield event(chunk | {"choices": [], "usage": response["usage"]})
        yield "data: [DONE]\n\n"

    def error_event(self, error: Json) -> str:
        return event(error)


def _message(reply: ChatReply) -> Json:
    message = {"role": "assistant", "content": reply.message["content"]}
    if reasoning := reply.message.get("reasoning_content"):
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # clients know one or the other
    if calls := reply.message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            call
            | {
                "function": {
                    "name": call["function"]["name"],
                    "arguments": arguments_text(call["function"]["arguments"]),
                }
            }
            for call in calls
        ]
    return message
