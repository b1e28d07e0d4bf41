"""Episodes against real OpenEnv servers."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys

import pytest

from areal_bus import UserError
from areal_bus.records import Task
from areal_bus.rollout.chat import load_tokenizer
from tests.environments.playing import config_for, playing, processes_of, python_of, saying, tasks_of
from tests.support.chats import ChatModel
from tests.support.data_files import from_rows
from tests.support.processes import alive
from tests.support.vision import image, processor_files

SERVER = """
import os
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Add(Action):
    amount: int

class Move(Add):
    times: int

class Total(Observation):
    total: int

class Counter(Environment):  # one session at a time, which is OpenEnv's default
    def reset(self, seed=0, start=0):
        self.total = seed + start
        return Total(total=self.total, metadata={"secret": 1})

    def step(self, action):
        if action.amount == 13:
            raise RuntimeError("unlucky")
        if action.amount == 99:
            os._exit(1)
        self.total += action.amount * getattr(action, "times", 1)
        return Total(total=self.total, reward=action.amount / 8, done=self.total >= 10)

    @property
    def state(self):
        return State(step_count=self.total)  # which fails before a reset

class View(Total):
    screen: str

class Screen(Counter):  # it shows the image that it was started with
    def reset(self, screen=""):
        self.screen, self.total = screen, 0
        return View(total=0, screen=screen)

    def step(self, action):
        return View(**super().step(action).model_dump(), screen=self.screen)

class Tools(MCPEnvironment):
    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def double(number: int) -> str:
            return f"twice is {2 * number}"

        super().__init__(server)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    state = State()

counter = create_fastapi_app(Counter, Add, Total)
app = FastAPI()
app.mount("/add", counter)
app.mount("/move", create_fastapi_app(Counter, Move, Total))
app.mount("/screen", create_fastapi_app(Screen, Add, View))
app.mount("/tools", create_fastapi_app(Tools, CallToolAction, CallToolObservation))
"""
TASK = Task(row=0, prompt_json='"Reach 10."', columns_json='{"environment": {"start": 4}}')
pytestmark = pytest.mark.xdist_group("openenv")


@pytest.fixture(scope="module")
def server_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("openenv") / "counter_server.py"
    file.write_text(SERVER)
    return file


@pytest.fixture(scope="module")
def url(server_file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [
            python_of("openenv"),
            "-m",
            "uvicorn",
            "counter_server:app",
            "--fd",
            str(listener.fileno()),
        ]
        server = subprocess.Popen(
            [*command, "--log-level", "warning"],
            cwd=server_file.parent,
            env=os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"},
            pass_fds=[listener.fileno()],
        )
    yield address
    server.kill()
    server.wait()


@pytest.mark.openenv
async def test_rewards_add_up_and_a_bad_action_costs_a_turn(url, tmp_path):
    config = config_for(tmp_path, f"OpenEnv('{url}/add')", "rollout.max_turns=5")
    async with playing(config) as player:
        (answer,) = await player.play(TASK, saying("2", "two", '```json\n{"amount": 4}\n```'))
        assert (answer.reward, answer.error, answer.branches) == (0.75, None, [])
        assert 'Reach 10.\n\nReply with only your amount.\n\n{"total": 4}' in player.prompts[0]
        assert "not a valid action. Invalid message; amount: Input should be" in player.prompts[2]
        (answer,) = await player.play(TASK, lambda _: "1")
        assert (answer.reward, len(player.prompts)) == (5 / 8, 5)
        (answer,) = await player.play(TASK, saying("13"))
        assert answer.reward is None and "unlucky" in answer.error


@pytest.mark.openenv
async def test_an_observations_image_is_shown_to_a_model_that_reads_images(url, tmp_path):
    def seeing(folder):
        model = ChatModel(folder)
        processor_files("qwen3_vl", folder)
        model.tokenizer = load_tokenizer(folder)
        return model

    screen = base64.b64encode(image().data).decode()
    task = TASK.model_copy(update={"columns_json": json.dumps({"environment": {"screen": screen}})})
    config = config_for(tmp_path, f"OpenEnv('{url}/screen')")
    async with playing(config, seeing) as player:
        (answer,) = await player.play(task, saying("2", "8"))
        assert (answer.error, answer.branches) == (None, [])
        assert [span.digest for span in answer.images] == [image().digest]
        assert 'amount.\n\n{"total": 0, "screen": "<|vision_start|><|image_pad|>' in player.prompts[0]
    async with playing(config) as player:
        await player.play(task, saying("10"))
        assert screen in player.prompts[0]


@pytest.mark.openenv
async def test_two_generators_queue_for_a_server_with_one_session(url, tmp_path):
    configs = [config_for(tmp_path, f"OpenEnv('{url}/add')") for _ in range(2)]
    async with playing(configs[0]) as one, playing(configs[1]) as other:
        groups = await asyncio.gather(*(player.play(TASK, lambda _: "3", 5) for player in (one, other)))
    assert [(answer.reward, answer.error) for group in groups for answer in group] == [(0.75, None)] * 10


@pytest.mark.openenv
async def test_an_answer_that_runs_out_of_tokens_keeps_its_rewards(url, tmp_path):
    config = config_for(tmp_path, f"OpenEnv('{url}/add')", "rollout.max_new_tokens=4")
    async with playing(config) as player:
        (answer,) = await player.play(TASK, lambda _: "1")
    assert (answer.reward, answer.truncated, answer.error) == (1 / 8, True, None)


@pytest.mark.openenv
async def test_actions_of_several_fields_of_tools_and_of_the_users_own_form(url, tmp_path):
    async with playing(config_for(tmp_path, f"OpenEnv('{url}/move')")) as player:
        (answer,) = await player.play(TASK, saying("2", 'I say {"amount": 2, "times": 3}.'))
        assert answer.reward == 0.25 and '"required": ["amount", "times"]' in player.prompts[0]
        assert "Reply with a JSON object." in player.prompts[1]
    async with playing(config_for(tmp_path, f"OpenEnv('{url}/tools')")) as player:
        call = {"type": "call_tool", "tool_name": "double", "arguments": {"number": 21}}
        await player.play(TASK, lambda _: json.dumps(call))
        assert '"name": "double"' in player.prompts[0] and "twice is 42" in player.prompts[1]
    own = "show=lambda seen: 'at %d' % seen['total'], act=lambda text: {'amount': len(text), 'times': 2}"
    async with playing(config_for(tmp_path, f"OpenEnv('{url}/move', {own})")) as player:
        (answer,) = await player.play(TASK, saying("abc"))
        assert answer.reward == 3 / 8 and "Reach 10.\n\nat 4" in player.prompts[0]


@pytest.mark.openenv
async def test_our_own_server_is_started_again_and_ends_with_the_workflow(server_file, tmp_path):
    others = processes_of("openenv")
    async with playing(config_for(tmp_path, f"OpenEnv('{server_file}:counter')")) as player:
        (first,) = set(processes_of("openenv")) - set(others)
        (answer,) = await player.play(TASK, saying("99"))
        assert "closed the session" in answer.error
        (answer,) = await player.play(TASK, saying("8"))
        assert (answer.reward, answer.error) == (1, None)
        (second,) = set(processes_of("openenv")) - set(others)
    assert not alive([first, second])


@pytest.mark.openenv
async def test_a_server_that_does_not_start_is_refused(url, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    for server, error in [
        (f"{tmp_path}/broken.py:app", "did not start"),
        (f"{tmp_path}/absent.py:app", "no such file"),
        (f"{url}/nothing", "404.*Start it first"),
    ]:
        with pytest.raises(UserError, match=error):
            async with playing(config_for(tmp_path, f"OpenEnv({server!r})")):
                pass


@pytest.mark.parametrize(("library", "name"), [("openenv", "OpenEnv"), ("verifiers", "Verifiers")])
def test_a_missing_library_names_its_extra(library, name, tmp_path):
    with pytest.raises(UserError, match=rf"Install the \[{library}\] extra"):
        tasks_of(config_for(tmp_path, f"{name}('some:thing', python={sys.executable!r})"))


@pytest.mark.parametrize(
    ("server", "error"), [("localhost:8000", "should be http://"), ("absent.py:app", "no such file")]
)
def test_a_server_that_is_misnamed_is_refused_before_the_run(server, error, tmp_path):
    with pytest.raises(UserError, match=error):
        tasks_of(config_for(tmp_path, f"OpenEnv({server!r})"))


def test_tasks_are_seeds_and_need_no_prompt_or_reference(tmp_path):
    config = config_for(tmp_path, "OpenEnv('http://127.0.0.1:1')")  # which is not called

    def seeds(*arguments):
        tasks = tasks_of(config, *arguments)
        assert not tasks.repeats and not tasks.unread_columns
        return [json.loads(tasks[index].columns_json)["environment"]["seed"] for index in range(len(tasks))]

    assert seeds("workflow:tasks:size=3,seed=5") == [5, 6, 7]
    assert len(set(seeds("workflow:tasks", True)) - set(seeds())) == 100
    with pytest.raises(UserError, match="unexpected keyword argument 'count'"):
        seeds("workflow:tasks:count=3")


def test_a_row_without_a_reference_needs_an_environment_and_a_workflow_that_plays_it(tmp_path):
    rows = [{"prompt": "Go.", "environment": {"level": 1}}]
    plays, other = (
        f"rollout.workflow={config_for(tmp_path, workflow).rollout.workflow}"
        for workflow in ("OpenEnv('http://127.0.0.1:1')", "lambda episode: 0")
    )
    tasks = from_rows(tmp_path, rows, plays)
    assert json.loads(tasks[0].columns_json) == rows[0]
    assert next(tasks.as_understood())["environment"] == {"level": 1}
    for overrides in ([], [other]):
        with pytest.raises(UserError, match="1: no answer"):
            from_rows(tmp_path, rows, *overrides)
    with pytest.raises(UserError, match="2: no answer"):
        from_rows(tmp_path, [*rows, {"prompt": "Go.", "environment": "maze"}], plays)
    with pytest.raises(UserError, match="verifiers writes its own prompts"):
        rows = [{"environment": {"verifiers": {}, "task_json": "{}"}}]
        from_rows(tmp_path, rows, plays, "data.system_prompt=Hello.")


def test_elsewhere_a_column_called_environment_is_like_any_other(tmp_path):
    row = {"answer": "1", "environment": {"verifiers": ["a"]}}
    tasks = from_rows(tmp_path, [row | {"question": "One?"}], "data.system_prompt=Hello.")
    assert tasks.unread_columns == ["environment"]
    assert next(tasks.as_understood()).keys() == {"messages", "answer"}
    with pytest.raises(UserError, match="no prompt"):
        from_rows(tmp_path, [row | {"what_to_do": "One?"}])
