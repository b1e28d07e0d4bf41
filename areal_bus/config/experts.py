"""The settings for mixtures of experts."""

from typing import Self

from pydantic import model_validator

from areal_bus.config.base import Section


class ExpertsConfig(Section):
    compare_routing: bool = True
    """Whether generators record how each token was routed, so that the trainer can report the share that it
    routes otherwise. It applies to models with experts, and adds four bytes to a token."""
    replay_routing: bool = False
    """Whether the trainer sends each sampled token to the experts that the generator chose for it. Its own
    routers still weigh those experts, and still learn."""

    @model_validator(mode="after")
    def _require_a_record(self) -> Self:
        if self.replay_routing and not self.compare_routing:
            raise ValueError("experts.replay_routing needs experts.compare_routing")
        return self
