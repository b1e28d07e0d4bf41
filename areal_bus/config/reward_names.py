"""The names in `reward.function`, examined without importing the functions."""

from areal_bus.config.schema import Config, RewardConfig
from areal_bus.errors import UserError
from areal_bus.users_code import is_users

BUILT_IN = ("auto", "math", "code")  # they compare with the row's reference or tests
MODEL_REWARDS = ("judge", "classifier")  # they ask another model, and need nothing of the row


def needs_the_prompt(config: RewardConfig) -> bool:
    return any(spec not in BUILT_IN for spec in config.weights)


def key_variables(config: Config) -> list[str]:
    """The names of the environment variables that hold the keys of a run's judges."""
    rewards = (own.reward for own in config.source_configs.values() if "judge" in own.reward.weights)
    return sorted({name for reward in rewards if (name := reward.judge.api_key_env)})


def built_in_graders(config: RewardConfig) -> frozenset[str]:
    """Those that need a reference or tests."""
    for spec in config.weights:
        if not is_users(spec) and spec not in BUILT_IN + MODEL_REWARDS:
            raise UserError(
                f'reward.function is "{spec}", but should be {", ".join(BUILT_IN + MODEL_REWARDS)}, '
                "FILE.py:NAME or module:NAME."
            )
    return frozenset(config.weights.keys() & BUILT_IN)


def short_names(config: RewardConfig) -> dict[str, str]:
    """Each function's name in the metrics. Two of the same name are told apart by their files."""
    names = [spec.rpartition(":")[2] for spec in config.weights]
    return {
        spec: name if names.count(name) == 1 else "/".join(spec.split("/")[-2:])
        for spec, name in zip(config.weights, names, strict=True)
    }
