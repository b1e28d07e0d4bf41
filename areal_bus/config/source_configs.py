"""The config that a source's tasks run under: the run's own, with the source's settings in their places."""

from typing import Any, Self, TypeVar

from pydantic import ValidationError, model_validator

from areal_bus.config.base import Section
from areal_bus.config.data import DataConfig
from areal_bus.config.mix import OF_ROLLOUT, REWARD_SECTIONS, unknown_setting
from areal_bus.errors import UserError

S = TypeVar("S", bound=Section)
_SECTIONS = ("reward", *REWARD_SECTIONS)
_OF_THE_WORKER = ("workers", "processes", "concurrency", "memory_mb")  # which all sources share


class WithSources(Section):
    """The base of `Config`, which has the sections `data`, `reward` and `rollout`."""

    def for_source(self, name: str) -> Self:
        """The config for tasks whose `source` is `name`. It has that one source as its `data.train`."""
        if not name:
            return self
        data: DataConfig = dict(self)["data"]
        if name not in data.source_names:
            raise UserError(
                f'there is no source "{name}". Sources: {", ".join(data.source_names) or "none"}.'
            )
        sections = {"data": data.model_copy(update={"train": data.path_of(name), "eval": None})}
        sections |= {"reward": dict(self)["reward"], "rollout": dict(self)["rollout"]}
        for place, source in data.settings_of(name).items():
            for section, own in by_section(source).items():
                sections[section] = _updated(sections[section], own, place, section)
        return self.model_copy(update=sections)

    @property
    def source_configs(self) -> dict[str, Self]:
        """By each value that `Task.source` may have, and always "" first. It is not cached, so keep it."""
        return {name: self.for_source(name) for name in ("", *dict(self)["data"].source_names)}

    @property
    def configs_in_use(self) -> dict[str, Self]:
        """`source_configs`, without "" if every task has a source."""
        data: DataConfig = dict(self)["data"]
        is_used = not data.mix or not all(map(data.source_of_eval_set, data.eval_sets))
        return {name: config for name, config in self.source_configs.items() if name or is_used}

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for name in dict(self)["data"].source_names:
            self.for_source(name)
        return self


def by_section(source: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A source's own settings, under the section that each belongs to."""
    rollout = {name: source[name] for name in OF_ROLLOUT if name in source}
    return {
        "data": {name: value for name, value in source.items() if name in DataConfig.model_fields},
        "reward": source.get("reward", {}),
        "rollout": rollout | ({"command": None} if "workflow" in rollout else {}),
    }


def _updated(section: S, own: dict[str, Any], place: str, name: str) -> S:
    if not own:
        return section
    place += ".reward" if name == "reward" else ""
    if shared := own.keys() & _OF_THE_WORKER:
        raise ValueError(f"{place}.{min(shared)} cannot differ by source. Set reward.{min(shared)}")
    settings = section.model_dump()
    for key, value in own.items():
        is_section = isinstance(getattr(section, str(key), None), Section) and isinstance(value, dict)
        settings[key] = settings[key] | value if is_section else value
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise ValueError(_explained(error, section, place)) from None


def _explained(error: ValidationError, section: Any, place: str) -> str:
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    message = first["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    for part in map(str, first["loc"]):
        if not isinstance(section, Section):
            break
        if part not in (known := type(section).model_fields):
            return unknown_setting(place, part, list(known))
        place, section = f"{place}.{part}", getattr(section, part)
    return (
        f"{place}: {message}"
        if isinstance(section, Section)
        else f"{place} is {first['input']!r}, but {message}"
    )


def typed_sources(config: WithSources) -> dict[str, dict[str, Any]]:
    """`data.train` and `data.eval` where they are mappings, with "2" from a command line as the number 2."""
    data: DataConfig = dict(config)["data"]
    given = data.model_dump(include={"train", "eval"})
    found = {key: sources for key, sources in given.items() if isinstance(sources, dict)}
    for key, sources in found.items():
        for name, source in sources.items():
            if isinstance(source, dict):
                own = config.for_source(name if key == "train" else data.source_of_eval_set(name))
                typed = own.model_dump(mode="json", include={"data", "reward", "rollout"})
                sources[name] = _taken_from(
                    typed["data"] | typed["rollout"] | {"reward": typed["reward"]}, source
                )
    return found


def _taken_from(typed: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Only what was given. A section such as `reward.judge` may be given in part."""
    return {
        name: _taken_from(typed[name], value)
        if name in _SECTIONS and isinstance(value, dict)
        else typed.get(name, value)
        for name, value in given.items()
    }


def changed_sources(old: WithSources, new: WithSources) -> list[str]:
    """The sources that a running worker would get wrong. Only the controller reads paths and weights."""
    before, after = (
        {
            name: [by_section(source) for source in data.settings_of(name).values()]
            for name in data.source_names
        }
        for data in (dict(old)["data"], dict(new)["data"])
    )
    return [f"the source {name}" for name in after if before.get(name) != after[name]]
