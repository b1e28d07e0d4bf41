"""Fully asynchronous reinforcement learning for reasoning models."""

from areal_bus.config.load import load_config
from areal_bus.config.schema import Config
from areal_bus.errors import UserError

__all__ = ["Config", "UserError", "load_config"]
