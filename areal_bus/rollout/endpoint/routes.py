"""Answering one HTTP request of an episode."""

from dataclasses import dataclass, field

import structlog
from aiohttp import web
from pydantic_core import to_json

from areal_bus.rollout.calls import CallRefused, ContextOverflow, EpisodeEnded
from areal_bus.rollout.conversation import Conversation
from areal_bus.rollout.endpoint.chat_completions import ChatCompletions
from areal_bus.rollout.endpoint.errors import HttpRefusal, anthropic_error, openai_error
from areal_bus.rollout.endpoint.exchange import Exchange, Json, Stored
from areal_bus.rollout.endpoint.messages import Messages
from areal_bus.rollout.endpoint.responses import Responses
from areal_bus.rollout.notices import warn_once
from areal_bus.rollout.requests.fields import Fields
from areal_bus.rollout.sampler import EngineFailed
from areal_bus.system.threads import in_thread

log = structlog.get_logger()

MOST_BYTES = 8 << 20  # and more for a model that reads images
_READ_IN_A_THREAD = 1 << 20
MODEL_NAME = "policy"
_APIS: dict[str, type[Exchange]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/messages": Messages,
}
_COUNTS: dict[str, type[Exchange]] = {
    "/responses/input_tokens": Responses,
    "/messages/count_tokens": Messages,
}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_FAILURES = (Exception, EngineFailed)


@dataclass
class Caller:
    """The episode that a key opens."""

    conversation: Conversation
    stored: Stored = field(default_factory=Stored)


async def respond(request: web.Request, caller: Caller | None) -> web.StreamResponse:
    try:
        if caller is None:
            raise HttpRefusal(
                401, "The API key is not that of a running episode. A key ends with its episode."
            )
        return await _route(request, caller)
    except _FAILURES as error:
        status, body = _error(request, caller, error)
        # The same request would fail in the same way, even for a status that the SDKs retry.
        return web.json_response(body, status=status, headers={"x-should-retry": "false"})


async def _route(request: web.Request, caller: Caller) -> web.StreamResponse:
    route = _route_name(request)
    if request.method == "POST" and route in _APIS:
        return await _complete(request, caller, _APIS[route](await _body(request, caller), caller.stored))
    if request.method == "POST" and route in _COUNTS:
        exchange = _COUNTS[route](await _body(request, caller), caller.stored)
        tokens = await caller.conversation.count(exchange.request)
        kind = {"object": "response.input_tokens"} if _COUNTS[route] is Responses else {}
        return web.json_response(kind | {"input_tokens": tokens})
    if request.method == "GET" and route == "/models":
        page = {"has_more": False, "first_id": MODEL_NAME, "last_id": MODEL_NAME}
        return web.json_response({"object": "list", "data": [_model(MODEL_NAME)], **page})
    if request.method == "GET" and route.startswith("/models/"):
        return web.json_response(_model(route.removeprefix("/models/")))
    routes = ", ".join(f"/v1{name}" for name in _APIS)
    raise HttpRefusal(
        404, f"There is no {request.method} {request.path!a:.100} here. POST to one of {routes}."
    )


def _route_name(request: web.Request) -> str:
    """Anthropic's SDK adds /v1 to its base URL, and OpenAI's does not. Both may be given either URL."""
    return request.path.removeprefix("/v1").removeprefix("/v1").removesuffix("/")


async def _body(request: web.Request, caller: Caller) -> Fields:
    """With markers in place of its images."""
    images = caller.conversation.images
    data = await _read(request, images.request_bytes)
    is_large = len(data) > _READ_IN_A_THREAD
    body = await in_thread(Fields.of_a_request, data) if is_large else Fields.of_a_request(data)
    for key in body.values.keys() & {"messages", "input"}:
        body.values[key] = await images.in_messages(body.values[key], key)
    if len(data) > MOST_BYTES and len(await in_thread(to_json, body.values)) > MOST_BYTES:
        raise HttpRefusal(
            413, f"Even without its images, the request is larger than the limit of {MOST_BYTES >> 20} MiB."
        )
    return body


async def _read(request: web.Request, for_images: int) -> bytes:
    most, setting = MOST_BYTES + for_images, ", which grows with images.max_mb" * bool(for_images)
    too_large = HttpRefusal(413, f"The request is larger than the limit of {most >> 20} MiB{setting}.")
    if (request.content_length or 0) > most:
        raise too_large
    try:
        return await (request.clone(client_max_size=most) if for_images else request).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise CallRefused(f"The request's body cannot be read: {error}") from None


async def _complete(request: web.Request, caller: Caller, exchange: Exchange) -> web.StreamResponse:
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    if not exchange.streams:
        return web.json_response(
            exchange.response(await caller.conversation.serve(exchange.request, is_retry))
        )
    stream = web.StreamResponse(headers=_STREAM_HEADERS)

    async def send(text: str) -> None:
        await stream.prepare(request)  # as late as it can be, so that a refusal has its own status
        await stream.write(text.encode())

    try:
        try:
            replies = await caller.conversation.serve(
                exchange.request, is_retry, lambda: send(exchange.KEEP_ALIVE)
            )
            await send("".join(exchange.events(exchange.response(replies))))
        except _FAILURES as error:
            if not stream.prepared or isinstance(error, ConnectionError):
                raise
            await send(exchange.error_event(_error(request, caller, error)[1]))
    except ConnectionError:  # the client has gone
        pass
    return stream


def _error(request: web.Request, caller: Caller | None, error: BaseException) -> tuple[int, Json]:
    if isinstance(error, EngineFailed):  # the generator hears of it when the episode ends
        error = HttpRefusal(500, f"The engine has failed: {error.__cause__}")
    elif isinstance(error, EpisodeEnded):
        error = HttpRefusal(401, "The episode has ended, and its API key with it.")
    elif not isinstance(error, CallRefused | HttpRefusal):
        log.error("the endpoint failed on a request", path=request.path, exc_info=error)
        error = HttpRefusal(500, f"The endpoint failed: {error!r:.500}")
    elif isinstance(error, ContextOverflow):  # it is normal, and its numbers differ every time
        warn_once("request had no room", str(error), most=1)
    else:
        warn_once("request was refused", str(error))
        if caller:
            caller.conversation.refusal = str(error)
    is_anthropic = _route_name(request).startswith("/messages") or "anthropic-version" in request.headers
    return (anthropic_error if is_anthropic else openai_error)(error)


def _model(name: str) -> Json:
    """With the fields of both OpenAI and Anthropic."""
    anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }
    return {"id": name, "object": "model", "created": 0, "owned_by": "areal-bus", **anthropic}
