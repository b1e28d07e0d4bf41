"""Which runs are seeds of one config, and how the configs differ."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from areal_bus.observe.report.runs import Run
from areal_bus.observe.shared_settings import shared_settings

# Settings that say nothing about what a run learns by a given step.
_INCIDENTAL = (
    *("seed", "output", "keep", "track", "bus", "recovery", "weights.cache", "rollout.scratch_root"),
    *("eval.every", "train.checkpoint_every", "train.steps"),
)
_CLUSTER_SIZE = {"nodes", "gpus_per_node", "generator_share", "reward_cpus"}  # the rest may hold secrets
_LABEL, _VALUE = 56, 24  # characters
_ABSENT = "null"
Settings = dict[str, str]  # values as JSON, by their dotted names


class Variant(NamedTuple):
    """One config: its seeds, or a run that stands alone."""

    label: str
    runs: list[Run]


class Comparison(NamedTuple):
    variants: list[Variant]
    settings: dict[str, list[str]]  # a cell for each variant. Of several runs, only those that differ.


def compare(runs: Sequence[Run]) -> Comparison:
    settings = {run: _settings(run) for run in runs}
    for alike in _grouped(runs, lambda run: _identity(run, settings[run])):
        contents = {run: _contents(run) for run in alike}
        for name in _names(contents.values()):
            if len({found[name] for found in contents.values() if name in found}) > 1:
                for run in alike:
                    settings[run][name] = contents[run].get(name, _ABSENT)
    groups: list[list[Run]] = []
    for alike in _grouped(runs, lambda run: _identity(run, settings[run])):
        # Whoever repeats one seed is comparing something that we cannot see, such as two machines.
        groups += [alike] if len({run.config.seed for run in alike}) > 1 else [[run] for run in alike]
    essentials = [_essentials(group[0], settings[group[0]]) for group in groups]
    names = _differing(list(settings.values())) if len(runs) > 1 else list(settings[runs[0]])
    table = {
        name: [", ".join(dict.fromkeys(settings[run].get(name, "") for run in group)) for group in groups]
        for name in names
    }
    return Comparison(list(map(Variant, _labels(groups, essentials), groups)), table)


def seed_count(runs: Sequence[Run]) -> str:
    seeds = len({run.config.seed for run in runs})
    counted = f"{seeds} seed{'s' * (seeds != 1)}"
    return counted if seeds == len(runs) else f"{len(runs)} runs of {counted}"


def _settings(run: Run) -> Settings:
    """Reading a config fills in the default of any setting that the release which wrote it lacked."""
    size = run.config.cluster.model_dump(include=_CLUSTER_SIZE)
    values = shared_settings(run.config) | {f"cluster.{name}": value for name, value in size.items()}
    del values["output"]
    return dict(pair for name, value in values.items() for pair in _flattened(name, value))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each setting of a source stands alone, as data.train.NAME.weight."""
    if name.startswith(("data.train", "data.eval")) and name.count(".") < 3 and isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner)
    else:  # the order of rewards counts, because evaluation reports the first
        yield name, json.dumps(value, ensure_ascii=False, sort_keys=not name.endswith(("function", "reward")))


def _contents(run: Run) -> Settings:
    """Hashes of what the settings only name. A file that was edited between two runs makes two configs."""
    code = run.info.code_fingerprints
    hashes = {
        "model's weights": run.info.model_fingerprint,
        "teacher's weights": run.info.teacher_fingerprint,
        "training tasks": run.info.data_fingerprint,
        "reward's code": code.get("reward"),
        "workflow's code": code.get("generator"),
        "algorithm's code": code.get("trainer"),
    } | {f"evaluation on {name}": rows[-1]["setup"] for name, rows in run.evaluations.items()}
    return {f"{name} (hash)": found[:8] for name, found in hashes.items() if found}


def _essentials(run: Run, settings: Settings) -> Settings:
    kept = {
        name: value
        for name, value in settings.items()
        if name not in _INCIDENTAL and name.partition(".")[0] not in _INCIDENTAL and value != _ABSENT
    }
    if run.config.train.lr_decay != "none":  # then the run's length sets each step's learning rate
        kept["train.steps"] = settings["train.steps"]
    if run.info.parent:  # a branch shares its past with its parent, so it is not another seed of it
        kept["branch at step"] = str(run.info.parent.step)
    return kept


def _identity(run: Run, settings: Settings) -> Hashable:
    return frozenset(_essentials(run, settings).items())


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def _names(columns: Iterable[Settings]) -> list[str]:
    return list(dict.fromkeys(name for column in columns for name in column))


def _differing(columns: Sequence[Settings]) -> list[str]:
    return [name for name in _names(columns) if len({column.get(name, _ABSENT) for column in columns}) > 1]


def _labels(groups: Sequence[list[Run]], essentials: Sequence[Settings]) -> list[str]:
    """As many of the differences as fit, starting with those that tell the most configs apart."""
    values = {name: [column.get(name, _ABSENT) for column in essentials] for name in _differing(essentials)}
    names = sorted(values, key=lambda name: (name != "algorithm.preset", -len(set(values[name]))))
    shown: list[list[str]] = [[] for _ in groups]
    for name in names:
        longer = [
            [*words, f"{name}={value}"] for words, value in zip(shown, _shortened(values[name]), strict=True)
        ]
        if shown[0] and max(len(", ".join(words)) for words in longer) > _LABEL:
            break
        shown = longer
    more = [f"and {left} more"] if (left := len(names) - len(shown[0])) else []
    differences = [", ".join(words + more) for words in shown]
    labels = []
    for group, difference in zip(groups, differences, strict=True):
        needs_a_name = len(group) == 1 or not difference or differences.count(difference) > 1
        name = group[0].name if len(group) == 1 else f"{group[0].name} to {group[-1].name}"
        labels.append(": ".join(filter(None, [name if needs_a_name else "", difference])))
    return labels


def _shortened(values: Sequence[str]) -> list[str]:
    """Paths lose the folders that they share, and a value that is still long loses its start."""
    texts = [value.strip('"') for value in values]
    folders = zip(*(text.split("/")[:-1] for text in texts if text != _ABSENT), strict=False)
    shared = "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, folders))
    texts = [text.removeprefix(shared) for text in texts]
    return [text if len(text) <= _VALUE else f"…{text[-_VALUE:]}" for text in texts]
