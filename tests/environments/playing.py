"""Episodes of a workflow file in this process, with a real endpoint and an engine that follows a script."""

import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from areal_bus.config.load import default_config
from areal_bus.data.dataset import DataSet
from areal_bus.engines.protocol import Completion
from areal_bus.events import Generate
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.services import open_rollout
from tests.support.chats import ChatModel

EXAMPLES = Path(__file__).parents[2] / "examples" / "environments"


class Player:
    """`policy` gets the text of each prompt, and returns the reply."""

    def __init__(self, model):
        self.model, self.tokenizer = model, model.tokenizer
        self.policy, self.prompts, self.services = None, [], None

    async def generate(self, prompt, sampling):
        self.prompts.append(self.tokenizer.decode(prompt.ids))
        ids = self.model.ids(self.policy(self.prompts[-1]) + "<|im_end|>")
        ids = ids[: sampling.max_new_tokens]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids))

    async def play(self, task, policy, count=1):
        self.policy, self.prompts = policy, []
        work = Generate(lease="g0.0", task=task, answers=count, evaluation=False)
        return (await roll_out(self.services, work)).group.answers


def config_for(folder, workflow, *overrides):
    """`workflow` is an expression."""
    file = folder / f"flow{len(list(folder.glob('flow*.py')))}.py"
    file.write_text(f"from areal_bus import OpenEnv, Verifiers\nplay = {workflow}\n")
    usual = ["data.train=workflow:tasks", "rollout.max_new_tokens=2000", "rollout.max_prompt_tokens=2000"]
    return default_config([f"rollout.workflow={file}:play", *usual, *overrides])


def tasks_of(config, source="workflow:tasks", held_out=False):
    return DataSet(source, config, held_out)


@asynccontextmanager
async def playing(config, make_model=ChatModel):
    with tempfile.TemporaryDirectory() as folder:
        player = Player(make_model(Path(folder)))
        async with open_rollout(config) as rollout:
            player.services = rollout.services(player, player.model.chat(), 4000, None)
            yield player


def saying(*replies):
    turns = iter(replies)
    return lambda _: next(turns)


def python_of(library):
    return str(Path(sys.prefix, library, "bin", "python"))


def processes_of(library, parent=None):
    """Those below `parent`, or below this process, that run the library's own Python."""
    children = psutil.Process(parent).children(recursive=True)
    living = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in living if child.cmdline()[:1] == [python_of(library)]]
