"""Supervised rows, through a file and the generator's own code."""

from types import SimpleNamespace

from areal_bus import Config
from areal_bus.data.dataset import DataSet
from areal_bus.events import Generate
from areal_bus.records import NOT_SAMPLED
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from tests.support.runs import write_rows

VERSION = 3


def supervised_config(model, rows, data=None, **settings):
    data = {"train": str(write_rows(model.folder / "rows.jsonl", rows)), **(data or {})}
    settings = {"rollout": {"max_prompt_tokens": 4000, "max_new_tokens": 2000}} | settings
    return Config(
        model=str(model.folder), output="unused", data=data, algorithm={"preset": "sft"}, **settings
    )


async def delivered(model, rows, data=None, engine=None, context=6000, **settings):
    """Each row's GroupDone. With an engine they are held out."""
    config = supervised_config(model, rows, data, **settings)
    tasks, chat = DataSet(config.data.train, config, held_out=bool(engine)), model.chat(**data or {})
    services = RolloutServices(config, engine or SimpleNamespace(version=VERSION), chat, None, context, None)
    return [
        await roll_out(services, Generate(lease="g0", task=tasks[n], answers=8, evaluation=bool(engine)))
        for n in range(len(tasks))
    ]


def trained_turns(group):
    """The ids before each run of trained tokens, and those tokens."""
    (answer,), turns = group.answers, []
    for path in answer.paths(group.prompt_of(answer)):
        ids, was_trained = path.ids.tolist(), False
        for index, version in enumerate(answer.versions[path.own], path.shared):
            if version != NOT_SAMPLED:
                turns += [] if was_trained else [(ids[:index], [])]
                turns[-1][1].append(ids[index])
            was_trained = version != NOT_SAMPLED
    return turns
