"""Rows that need no reference, because a scorer of reasoning-gym or an environment gives the reward."""

from typing import Any

from areal_bus.config.schema import DataConfig
from areal_bus.data.columns import structured
from areal_bus.data.references import BadRow

GYM = "reasoning_gym"  # the column with the generator's name and options, and the entry's metadata
ENVIRONMENT = "environment"  # the column that tells an environment which task to set
GYM_INSTRUCTION = "Give your final answer between <answer> and </answer>."
ENVIRONMENT_PROMPT = "You act in an environment, one action a turn."  # for a row with no prompt


def gym_scoring(row: dict[str, Any]) -> dict[str, Any] | None:
    scoring = row.get(GYM)
    is_ours = isinstance(scoring, dict) and scoring.keys() == {"name", "options", "metadata"}
    return scoring if is_ours else None


def environment_of(row: dict[str, Any]) -> dict[str, Any] | None:
    environment = structured(row.get(ENVIRONMENT))
    return environment if isinstance(environment, dict) else None


def is_scored_by_an_environment(row: dict[str, Any]) -> bool:
    """Whether a row, as a reward gets it, sets an environment's task and has no reference."""
    return row.get("answer") is None and environment_of(row) is not None


def require_prompt_settings_to_apply(row: dict[str, Any], config: DataConfig) -> None:
    is_of_verifiers = (environment_of(row) or {}).keys() == {"verifiers", "task_json"}
    if is_of_verifiers and (config.system_prompt or config.prompt_template):
        raise BadRow(
            "verifiers writes its own prompts, so data.system_prompt and data.prompt_template cannot apply. "
            "Unset them. A taskset has a system_prompt setting of its own."
        )
