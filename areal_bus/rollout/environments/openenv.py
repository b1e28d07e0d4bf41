"""Playing an OpenEnv environment: the model sees each observation, and each reply is an action."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from areal_bus.data.own_scoring import ENVIRONMENT, environment_of
from areal_bus.errors import UserError
from areal_bus.rollout.calls import ContextOverflow
from areal_bus.rollout.environments.processes import Restarted, python_with, running, search_path
from areal_bus.rollout.episode import Episode
from areal_bus.rollout.function_tool import Content
from areal_bus.rollout.grading import AnswerFailed
from areal_bus.store.image_files import BadImage

if TYPE_CHECKING:
    from areal_bus.rollout.environments.openenv_sessions import Session

Data = dict[str, Any]
_FIRST_HELD_OUT_SEED = 1_000_000_000
_NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
_FENCED = re.compile(r"```(?:[a-z]*\n)?(.*?)```", re.DOTALL)


class OpenEnv:
    """A workflow whose reward is the sum of the rewards of an OpenEnv environment's steps.

    `server` is the URL of a running server. Or it is an app, as FILE.py:NAME or module:NAME, which each
    generator serves for itself with `python`. `show` turns an observation into text or images for the model,
    and `act` turns a reply into an action. If `act` raises ValueError, the model is shown the error.
    """

    def __init__(
        self,
        server: str,
        *,
        python: str | Path | None = None,
        show: Callable[[Data], Any] | None = None,
        act: Callable[[str], Data] | None = None,
    ) -> None:
        self._is_url = "://" in server
        if not (self._is_url or re.fullmatch(r".+:[^\W\d][\w.]*", server)):
            raise ValueError(f'"{server}" should be http://HOST:PORT, FILE.py:NAME or module:NAME')
        if self._is_url and python:
            raise ValueError("python= is for an app that we serve, and this server is a URL")
        self._server, self._python, self._show, self._act = server, python, show, act

    def tasks(self, held_out: bool, size: int | None = None, seed: int = 0) -> Iterator[Data]:
        """For `workflow:tasks`: a row for each of `size` seeds of `reset`, from `seed` on."""
        if not self._is_url:
            self._command()  # so that a run is refused before it starts
        first = seed + (_FIRST_HELD_OUT_SEED if held_out else 0)
        return (
            {ENVIRONMENT: {"seed": first + index}} for index in range(size or (100 if held_out else 1000))
        )

    async def __aenter__(self) -> Self:
        import aiohttp  # takes a while, and every command imports this file

        from areal_bus.rollout.environments.openenv_sessions import Sessions

        async with AsyncExitStack() as stack:
            connector: aiohttp.BaseConnector
            if self._is_url:
                self._url = re.sub("^ws", "http", self._server.rstrip("/"))
                connector = aiohttp.TCPConnector(limit=0)
            else:
                self._url = "http://localhost"
                path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"  # in a private folder
                # We hold it open, so that requests wait there while the server starts.
                self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                self._listener.bind(path)
                self._listener.listen(socket.SOMAXCONN)
                connector = aiohttp.UnixConnector(path, limit=0)
            self._http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            self._sessions = Sessions(self._http, self._url)
            self._process = None if self._is_url else await stack.enter_async_context(Restarted(self._serve))
            if self._is_url:
                await self._read_schema("Start it first.")
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stack.aclose()

    async def __call__(self, episode: Episode) -> float:
        if self._process:
            await self._process.ready()
        async with self._sessions.one(episode._sampler.waiting) as session:
            result = await session.ask("reset", environment_of(episode.row) or {})
            messages, total = episode.messages, 0.0
            asking = next((message for message in messages[::-1] if message["role"] == "user"), messages[-1])
            shown = await self._shown(episode, result["observation"])
            asking["content"] = _joined(asking["content"], await self._how_to_act(session), shown)
            for turn in range(episode.max_turns):
                if result["done"]:
                    break
                try:
                    reply = await episode.chat(messages)
                except ContextOverflow:
                    if not turn:
                        raise
                    break
                result, shown = await self._step(episode, session, reply["content"] or "")
                total += result["reward"] or 0.0
                messages += [reply, {"role": "user", "content": shown}]
            return total

    async def _step(self, episode: Episode, session: "Session", reply: str) -> tuple[Data, Content]:
        """An action that is not valid uses up its turn, and the model is told why."""
        from areal_bus.rollout.environments.openenv_sessions import OpenEnvError

        try:
            result = await session.ask("step", self._act(reply) if self._act else self._action(reply))
        except (ValueError, OpenEnvError) as error:
            if isinstance(error, OpenEnvError) and error.code != "VALIDATION_ERROR":
                raise
            return {"reward": None, "done": False}, f"That is not a valid action. {error}"
        return result, await self._shown(episode, result["observation"])

    async def _shown(self, episode: Episode, observation: Data) -> Content:
        shown: Any = (self._show or _without_metadata)(observation)
        if self._show or episode._services.chat.images.are_read:
            try:
                if content := await episode._conversation.images.as_content(shown, from_json=not self._show):
                    return content
            except BadImage as error:
                raise AnswerFailed(f"an image that the environment shows {error}.") from None
        return shown if self._show or isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)

    @property
    def _only_field(self) -> str | None:
        fields = self._schema.get("properties", {}).keys() - {"metadata"}
        return next(iter(fields)) if len(fields) == 1 else None

    async def _how_to_act(self, session: "Session") -> str:
        if self._act:
            return ""
        if field := self._only_field:
            return f"Reply with only your {field}."
        if "tool_name" in self._schema.get("properties", ()) or self._schema.get("title") == "Action":
            tools = (await session.ask("step", {"type": "list_tools"}))["observation"]["tools"]
            form = '{"type": "call_tool", "tool_name": NAME, "arguments": {...}}'
            return f"Reply with only a JSON object {form}. The tools are: {json.dumps(tools)}"
        fields = {name: field for name, field in self._schema["properties"].items() if name != "metadata"}
        schema = {key: value for key, value in self._schema.items() if key in ("$defs", "required")}
        return f"Reply with only a JSON object of this schema: {json.dumps(schema | {'properties': fields})}"

    def _action(self, reply: str) -> Data:
        text, field = (_FENCED.findall(reply) or [reply])[-1].strip(), self._only_field
        with suppress(ValueError, RecursionError):
            action = json.loads(text[text.index("{") : text.rindex("}") + 1])
            if not field or field in action:
                return dict(action)
        if not field:
            raise ValueError("Reply with a JSON object.")
        if self._schema["properties"][field].get("type") != "string":
            with suppress(ValueError, RecursionError):
                return {field: json.loads(text)}
        return {field: text}

    async def _read_schema(self, advice: str) -> None:
        try:
            async with self._http.get(f"{self._url}/schema", raise_for_status=True) as reply:
                self._schema: Data = (await reply.json())["action"]
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"{self._server}: no OpenEnv server answers ({cause}). {advice}") from None

    def _command(self) -> tuple[list[str], dict[str, str]]:
        """What serves the app, and its variables."""
        place, _, name = self._server.rpartition(":")
        folder = Path.cwd()
        if place.endswith(".py"):
            if not Path(place).is_file():
                raise UserError(f"{place}: no such file.")
            folder, place = Path(place).resolve().parent, Path(place).stem
        command = [python_with("openenv", self._python), "-m", "uvicorn", f"{place}:{name}"]
        return command, search_path(folder) | _NO_TELEMETRY

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        command, variables = await asyncio.to_thread(self._command)
        listener = self._listener.fileno()
        async with running(
            [*command, "--fd", str(listener), "--log-level", "warning"],
            variables,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            pass_fds=[listener],
        ) as server:
            starting = asyncio.create_task(self._read_schema("Name an app that OpenEnv's create_app made."))
            ending = asyncio.create_task(server.wait())
            try:
                await asyncio.wait([starting, ending], return_when=asyncio.FIRST_COMPLETED)
                if not starting.done():
                    raise UserError(f"{self._server}: the OpenEnv server did not start. Its error is above.")
                await starting
                on_ready()
                await ending
            finally:
                starting.cancel()


def _joined(*contents: Content) -> Content:
    parts: list[Data] = []
    for content in filter(None, contents):
        first, *others = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts and "text" in parts[-1] and "text" in first:
            first = first | {"text": f"{parts.pop()['text']}\n\n{first['text']}"}
        parts += [first, *others]
    return parts if any("text" not in part for part in parts) else "\n".join(part["text"] for part in parts)


def _without_metadata(observation: Data) -> str | Data:
    """Metadata is left out, because it is for the trainer and may give the task away."""
    shown = {name: value for name, value in observation.items() if name != "metadata"}
    only = next(iter(shown.values())) if len(shown) == 1 else None
    return only if isinstance(only, str) else shown
