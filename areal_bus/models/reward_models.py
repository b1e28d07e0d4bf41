"""Checking the settings of the judge and the classifier, without torch and without asking the judge."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import structlog

from areal_bus.config.cluster import ClusterConfig
from areal_bus.config.judge import ClassifierConfig, JudgeConfig
from areal_bus.config.reward_names import MODEL_REWARDS
from areal_bus.config.schema import Config, RewardConfig
from areal_bus.errors import UserError
from areal_bus.models import source
from areal_bus.models.adapters import MERGE_IT
from areal_bus.models.starting_adapter import starting_adapter

log = structlog.get_logger()


def require_usable(rewards: Sequence[RewardConfig], config: Config, for_training: bool = True) -> None:
    """`rewards` are those of `config.configs_in_use`."""
    for name in MODEL_REWARDS:
        if idle := _settings_with_no_effect(config.reward, rewards, name):
            message = f"reward.{name}.{idle[0]} has no effect, because reward.function has no {name}."
            if for_training:
                raise UserError(f"{message} Set reward.function={name}, or remove reward.{name}.")
            log.warning(message)  # trying another reward on a finished run is no mistake
    for reward in rewards:
        if "judge" in reward.weights:
            require_complete(reward.judge)
            _require_the_key_arrives(reward.judge, config.cluster)
        if "classifier" in reward.weights:
            label_index(reward.classifier, find_classifier(reward.classifier))


def _require_the_key_arrives(judge: JudgeConfig, cluster: ClusterConfig) -> None:
    if (name := judge.api_key_env) in cluster.env:
        raise UserError(
            f"cluster.env is stored with the run, so it cannot hold {name}, the judge's key. "
            "Export that variable in your shell instead."
        )
    if not name or cluster.setup or cluster.wrap:  # those may set it on the nodes, where each grader checks
        return
    judges_key(judge)
    exported = next((value for key, value in cluster.sbatch.items() if key.lstrip("-") == "export"), None)
    if isinstance(exported, str) and {"ALL", "all", name}.isdisjoint(exported.split(",")):
        raise UserError(
            f"cluster.sbatch.export keeps the judge's key from the job. Add {name} to it, with no value."
        )


def _settings_with_no_effect(shared: RewardConfig, in_use: Sequence[RewardConfig], name: str) -> list[str]:
    """A source inherits the `shared` settings, which may be meant for another source."""
    is_used = any(name in reward.weights for reward in in_use)
    expected = dict(getattr(shared if is_used else RewardConfig(), name))
    idle = (getattr(reward, name) for reward in in_use if name not in reward.weights)
    return [key for section in idle for key, value in section if value != expected[key]]


def identity(reward: RewardConfig) -> dict[str, Any]:
    """What decides the scores, so that evaluations can be compared. Empty if neither reward is used."""
    found: dict[str, Any] = {}
    if "judge" in reward.weights:
        not_scoring = {"url", "api_key_env", "timeout_s", "retries"}
        found["judge"] = reward.judge.model_dump(mode="json", exclude=not_scoring, exclude_defaults=True)
        found["judge"]["request"] = sorted(reward.judge.request.items())
    if "classifier" in reward.weights:
        settings = reward.classifier.model_dump(
            exclude={"model", "revision", "device"}, exclude_defaults=True
        )
        found["classifier"] = [source.fingerprint(find_classifier(reward.classifier)), settings]
    return found


def require_complete(judge: JudgeConfig) -> None:
    needed = {
        "url": "the base address of an OpenAI-compatible server",
        "model": "the name by which the server knows the judge",
        "rubric": "what the judge is to look for, as text or {file: PATH}",
    }
    for name, meaning in needed.items():
        if not str(getattr(judge, name) or "").strip():
            raise UserError(f"the judge reward needs reward.judge.{name}: {meaning}.")


def judges_key(judge: JudgeConfig) -> str | None:
    if not judge.api_key_env:
        return None
    key = os.environ.get(judge.api_key_env, "").strip()
    if not key:
        raise UserError(
            f"reward.judge.api_key_env names {judge.api_key_env}, which is not set on {os.uname().nodename}. "
            "Export it, or set reward.judge.api_key_env=null for a server that needs no key."
        )
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{judge.api_key_env} holds a character that no key has, such as a line break.")
    return key


def find_classifier(settings: ClassifierConfig) -> Path:
    """Its folder, downloaded if need be."""
    if not settings.model:
        raise UserError("the classifier reward needs reward.classifier.model: a hub name or a folder.")
    if settings.revision and not source.is_on_the_hub(settings.model):
        raise UserError(f"reward.classifier.revision is for a hub model, and {settings.model} is a folder.")
    try:
        folder = source.find_model(settings.model, settings.revision)
    except UserError as error:
        message = str(error).replace("model_revision", "reward.classifier.revision")
        raise UserError(f"reward.classifier.{message}") from None
    if starting_adapter(folder):
        raise UserError(f"reward.classifier.model {settings.model} is only a LoRA adapter. {MERGE_IT}")
    kinds = source.text_config(folder).get("architectures") or []
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise UserError(
            f"reward.classifier.model {settings.model} is a {kinds[0]}, not a sequence classifier. "
            "To have a chat model give scores, serve it and use reward.function=judge."
        )
    return folder


def label_index(settings: ClassifierConfig, folder: Path) -> int | None:
    """The output whose probability is wanted, or None for the only logit."""
    stored = source.text_config(folder)
    unnamed = {index: f"LABEL_{index}" for index in range(stored.get("num_labels", 2))}  # as transformers has
    labels = {label: int(index) for index, label in (stored.get("id2label") or unnamed).items()}
    if settings.label is None and len(labels) == 1:
        return None
    if settings.label is None:
        raise UserError(f"set reward.classifier.label to the one to reward: {', '.join(labels)}.")
    if settings.label not in labels:
        raise UserError(
            f"reward.classifier.label is {settings.label!r}, but should be one of {', '.join(labels)}."
        )
    return labels[settings.label]
