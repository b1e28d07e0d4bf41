"""The process that runs verifiers, with JSON lines in and out. Its Python need not have areal_bus.

It calls the environment itself, and never verifiers' commands, which are what uploads results.
"""

import asyncio
import copy
import hashlib
import json
import os
import signal
import statistics
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

Data = dict[str, Any]
_LONGEST_ERROR = 4000
_replies = sys.stdout


def send(reply: Data) -> None:
    print(json.dumps(reply), file=_replies, flush=True)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]


def load(taskset: str, settings: Data, options: Data) -> Any:
    """The environment, with every role on this machine unless the settings give it a runtime."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes import runtime_is_local
    from verifiers.v1.utils import loaders

    if "retries" in settings:
        raise ValueError(
            "retries would train an abandoned attempt as part of the answer. Remove that setting."
        )
    settings = copy.deepcopy(settings)
    settings["taskset"] = {**settings.get("taskset", {}), **options, "id": taskset}
    roles = agent_config_fields(loaders.resolve_env_config(copy.deepcopy(settings)))
    for name, role in roles.items():
        given = settings.setdefault(name, {})
        is_chosen = "runtime" in given
        if not (is_chosen or runtime_is_local(role.runtime)):
            given["runtime"] = {"type": "subprocess"}
        elif role.runtime.type != "subprocess":
            continue
        harness = role.harness.id if role.harness else loaders.default_harness_id(taskset)
        if not role.harness and harness == "bash":  # its default would give the model a shell here
            given["harness"] = {"id": "null"}
        elif loaders.harness_class(harness).EXECUTES_CODE and not is_chosen:
            choice = {name: {"runtime": {"type": "docker"}}}
            raise ValueError(
                f'the harness "{harness}" runs the model\'s code, so say where: settings={choice}, or '
                '"subprocess" to run it unconfined.'
            )
    if len(ours := [name for name, role in roles.items() if role.client is None]) != 1:
        raise ValueError(
            f"exactly one role can be trained, and {len(ours)} have no client of their own "
            f"({', '.join(ours)}). Give each of the others a client and a model in settings."
        )
    return loaders.load_environment(loaders.resolve_env_config(settings)), ours[0]


def use_this_python_for_chats() -> None:
    """Or verifiers would download uv, and then packages that we have, for its plain chat program."""
    from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    source = CHAT_PROGRAM_SOURCE.encode()
    script = Path(SubprocessRuntime.scripts_dir, f"{hashlib.sha256(source).hexdigest()}.py")
    script.parent.mkdir(parents=True, exist_ok=True)
    partial = script.with_suffix(f".{os.getpid()}")  # other generators may be running it
    partial.write_bytes(source)
    partial.replace(script)
    SubprocessRuntime._interpreters[str(script)] = sys.executable


def list_tasks(taskset: str, settings: Data, options: Data, size: int | None, skip: int) -> None:
    tasks = load(taskset, settings, options)[0].taskset.skip(skip)
    if not (size or tasks.bounded):
        raise ValueError("it has no end, so give a size, as in workflow:tasks:size=1000.")
    if lost := [name for name, field in tasks.task_type().data_type().model_fields.items() if field.exclude]:
        raise ValueError(f"its tasks are stored as JSON, which would lose {', '.join(lost)} (exclude=True).")
    for task in tasks.take(size) if size else tasks:
        send({"text": task.data.prompt_text, "json": task.data.model_dump_json()})
    send({"ready": True})


class Player:
    def __init__(self, taskset: str, settings: Data, stack: AsyncExitStack) -> None:
        self._taskset, self._settings, self._stack = taskset, settings, stack
        self._environments: dict[str, Any] = {}  # by the options of their tasks, such as a split
        self._starting = asyncio.Lock()

    async def play(self, request: Data) -> None:
        key = f"AREAL_BUS_API_KEY_{request['id']}"  # verifiers reads keys from variables only
        os.environ[key] = request["api_key"]
        try:
            reply = await self._play(request, key)
        except Exception as error:
            reply = {"error": describe(error)}
        finally:
            del os.environ[key]
        send(reply | {"id": request["id"]})

    async def _play(self, request: Data, key: str) -> Data:
        import verifiers.v1 as vf

        env, role = await self._environment(request["verifiers"])
        kind = env.taskset.task_type()
        task = kind(kind.data_type().model_validate_json(request["task_json"]), env.config.taskset.task)
        client = vf.EvalClientConfig(base_url=request["base_url"], api_key_var=key)
        context = vf.ModelContext(client=client, model="policy", sampling=vf.SamplingConfig())
        # Not `run_slot`, whose retries would add an abandoned attempt to the same answer.
        episode = await env.run_episode(task, context)
        rewards = [trace.reward for trace in episode.traces if trace.agent.name == role]
        reply: Data = {"reward": statistics.fmean(rewards)} if rewards else {}
        if not (rewards and env.complete(episode)):
            errors = [episode.last_error, *(trace.last_error for trace in episode.traces)]
            causes = [f"{error.type}: {error.message}" for error in errors if error]
            reply["error"] = (causes or [f"the role {role} did not finish"])[0][-_LONGEST_ERROR:]
        return reply

    async def _environment(self, options: Data) -> Any:
        async with self._starting:
            if (name := json.dumps(options)) not in self._environments:
                env, role = load(self._taskset, self._settings, options)
                await self._stack.enter_async_context(env.serving())
                env._interception = None  # a shared proxy would keep a client for each episode's key for ever
                self._environments[name] = env, role
            return self._environments[name]


async def serve(taskset: str, settings: Data) -> None:
    """Until our input ends, as it does when the generator dies."""
    from verifiers.v1.utils.loaders import taskset_class

    loop, requests = asyncio.get_running_loop(), asyncio.StreamReader(limit=1 << 30)
    pipe = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), pipe)
    loop.add_signal_handler(signal.SIGTERM, transport.close)
    taskset_class(taskset)
    use_this_python_for_chats()
    send({"ready": True})
    playing: dict[int, asyncio.Task[None]] = {}
    async with AsyncExitStack() as stack:
        player = Player(taskset, settings, stack)
        async for line in requests:
            request = json.loads(line)
            playing = {number: task for number, task in playing.items() if not task.done()}
            if "cancel" not in request:
                playing[request["id"]] = asyncio.create_task(player.play(request))
            elif task := playing.get(request["cancel"]):
                task.cancel()
        for task in playing.values():
            task.cancel()
        await asyncio.gather(*playing.values(), return_exceptions=True)


def main() -> None:
    global _replies
    _replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a taskset may print
    job = json.loads(sys.argv[1])
    try:
        if job["listing"]:
            list_tasks(job["taskset"], job["settings"], **job["listing"])
        else:
            asyncio.run(serve(job["taskset"], job["settings"]))
    except Exception as error:
        send({"id": None, "error": describe(error)})


if __name__ == "__main__":
    main()
