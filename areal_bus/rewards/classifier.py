"""The `classifier` reward."""

import importlib
from collections.abc import Callable
from typing import Any

from areal_bus.config.schema import Config
from areal_bus.data.references import BadRow
from areal_bus.rewards.exchange import exchange_of
from areal_bus.rewards.frameworks import Attempt


def create(config: Config) -> Callable[[Attempt], dict[str, Any]]:
    settings = config.reward.classifier
    # By name, because it imports torch, which the rest of this package must do without.
    model = importlib.import_module("areal_bus.models.classifier").Classifier(settings)

    def classifier(_attempt: Attempt) -> dict[str, Any]:
        messages, response = exchange_of(_attempt, settings.reads_reasoning)
        if settings.reads == "response":
            messages = []
        elif not messages:
            raise BadRow("the row has no prompt. Add one, or set reward.classifier.reads=response.")
        # A logit has no lowest value to give for unfinished reasoning, so it counts as an empty response.
        score, tokens, was_cut = model.classify(messages, response or "")
        figures = {"tokens": tokens} | ({} if settings.too_long == "error" else {"cut": float(was_cut)})
        return {"score": score, **figures}

    return classifier
