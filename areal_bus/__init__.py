"""Fully asynchronous reinforcement learning for reasoning models."""

from areal_bus.api import Result, rollouts, train
from areal_bus.config.load import load_config
from areal_bus.config.schema import Config
from areal_bus.errors import RunFailed, UserError
from areal_bus.rollout.calls import ContextOverflow
from areal_bus.rollout.environments.openenv import OpenEnv
from areal_bus.rollout.environments.verifiers import Verifiers
from areal_bus.rollout.episode import Episode

__all__ = [
    "Config",
    "ContextOverflow",
    "Episode",
    "OpenEnv",
    "Result",
    "RunFailed",
    "UserError",
    "Verifiers",
    "load_config",
    "rollouts",
    "train",
]
