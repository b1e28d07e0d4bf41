"""The algorithm's options, and the presets that are nothing but values for them."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from areal_bus import extensions
from areal_bus.config.base import USERS_FILE, Proportion, Section, one_of

Ratio = Literal["token", "answer", "answer_mean"]
Average = Literal["token", "answer", "constant"]
ZeroToOne = Annotated[float, Field(ge=0, le=1)]


class Algorithm(NamedTuple):
    """Every option with its value. `AlgorithmConfig` says what each means."""

    reward_bias: float = 0.0
    reward_scale: float = 1.0
    overlong_penalty: float = 0.0
    overlong_share: float = 0.2
    refill: bool = False
    advantage: str = "group"
    normalise: bool = True
    loss: str = "ppo"
    ratio: Ratio = "token"
    clip: float = 0.2
    clip_high: float | None = None
    average: Average = "token"
    correction: Literal["decoupled", "naive"] = "decoupled"
    proximal: Literal["recompute", "interpolate"] = "recompute"
    weight_per: Ratio = "token"
    weight_cap: float | None = None
    weight_mask: float | None = None
    clip_decay: float = 1.0
    clip_floor: float = 0.1
    entropy_bonus: float = 0.0
    kl_penalty: float = 0.0
    gamma: float = 1.0
    gae_lambda: float = 0.95
    value_weight: float = 0.5
    value_clip: float = 0.2
    value_lr: float = 1e-4

    @property
    def has_values(self) -> bool:
        return self.advantage == "gae"

    @property
    def recomputes(self) -> bool:
        """Whether the proximal policy comes from a forward pass."""
        return self.correction == "decoupled" and self.proximal == "recompute"


Preset = Literal["areal", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "ppo", "staleness_ppo"]
PRESETS: dict[Preset, Algorithm] = {
    "areal": Algorithm(advantage="batch", reward_bias=-0.5, reward_scale=10.0),
    "grpo": Algorithm(average="answer"),
    "dr_grpo": Algorithm(normalise=False, average="constant"),
    "dapo": Algorithm(clip_high=0.28, refill=True, overlong_penalty=1.0),
    "gspo": Algorithm(ratio="answer_mean", clip=3e-4, clip_high=4e-4, average="answer"),
    "cispo": Algorithm(loss="cispo", clip=1.0, clip_high=4.0),
    "rloo": Algorithm(advantage="leave_one_out", normalise=False, ratio="answer", average="answer"),
    "ppo": Algorithm(advantage="gae"),
    "staleness_ppo": Algorithm(advantage="gae", clip_decay=0.95, entropy_bonus=0.01),
}


class AlgorithmConfig(Section):
    preset: Preset = "grpo"
    """areal, grpo, dr_grpo, dapo, gspo, cispo, rloo, ppo or staleness_ppo. It fills in each null below."""
    reward_bias: float | None = None
    """Added to each reward, before scaling."""
    reward_scale: PositiveFloat | None = None
    """Multiplies each reward."""
    overlong_penalty: NonNegativeFloat | None = None
    """Taken from the reward of an answer that reaches rollout.max_new_tokens."""
    overlong_share: Proportion | None = None
    """The last share of that length, over which the penalty rises from 0."""
    refill: bool | None = None
    """Whether a group whose rewards are all equal is dropped, and another task takes its place."""
    advantage: Annotated[str, one_of(*extensions.names("advantage"), USERS_FILE)] | None = None
    """The baseline: group, batch, leave_one_out, gae (a learned value head) or FILE.py:NAME."""
    normalise: bool | None = None
    """Whether advantages are divided by the standard deviation."""
    loss: Annotated[str, one_of("ppo", "cispo", USERS_FILE)] | None = None
    """ppo clips the objective, and cispo only the ratio that weighs it. Or FILE.py:NAME."""
    ratio: Ratio | None = None
    """Each token's own, the product over its answer, or answer_mean, the geometric mean."""
    clip: PositiveFloat | None = None
    """PPO's epsilon."""
    clip_high: PositiveFloat | None = None
    """Epsilon on the upper side. If the preset has none either, it is clip."""
    average: Average | None = None
    """Over each token, each answer, or a constant: as if every answer had the longest length."""
    correction: Literal["decoupled", "naive"] | None = None
    """decoupled clips around the proximal policy and weighs by the behaviour's. naive clips around that."""
    proximal: Literal["recompute", "interpolate"] | None = None
    """recompute takes a forward pass. interpolate estimates it from the behaviour's and today's logprobs."""
    weight_per: Ratio | None = None
    """The behaviour weight's unit, with the same choices as ratio."""
    weight_cap: Annotated[float, Field(ge=1)] | None = None
    """A larger behaviour weight is lowered to this. No preset has one."""
    weight_mask: Annotated[float, Field(gt=1)] | None = None
    """A behaviour weight above this, or below its inverse, becomes 0. No preset has one."""
    clip_decay: Proportion | None = None
    """The clip range is multiplied by max(clip_floor, clip_decay ^ lag). 1 keeps it fixed."""
    clip_floor: Proportion | None = None
    """The least share of the clip range that lag leaves."""
    entropy_bonus: NonNegativeFloat | None = None
    """The weight of each token's entropy in the objective."""
    kl_penalty: NonNegativeFloat | None = None
    """The weight of the divergence from the initial model, which the trainer then holds too."""
    gamma: ZeroToOne | None = None
    """GAE's discount per token."""
    gae_lambda: ZeroToOne | None = None
    """GAE's lambda."""
    value_weight: PositiveFloat | None = None
    """The weight of the value loss."""
    value_clip: PositiveFloat | None = None
    """How far a value gains from moving in one step."""
    value_lr: NonNegativeFloat | None = None
    """The value head's learning rate, at its peak."""

    @property
    def resolved(self) -> Algorithm:
        return PRESETS[self.preset]._replace(**self._given())

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude={"preset"}, exclude_none=True)

    @model_validator(mode="after")
    def _none_is_switched_off(self) -> Self:
        chosen = self.resolved
        for names, has_effect, needed in (
            (
                "proximal weight_per weight_cap weight_mask",
                chosen.correction != "naive",
                "correction=decoupled",
            ),
            ("gamma gae_lambda value_weight value_clip value_lr", chosen.has_values, "advantage=gae"),
            ("normalise", ":" not in chosen.advantage, "advantage to be a built-in one"),
            ("clip_floor", chosen.clip_decay < 1, "clip_decay below 1"),
            ("overlong_share", chosen.overlong_penalty > 0, "overlong_penalty above 0"),
        ):
            if not has_effect and (idle := self._given().keys() & names.split()):
                raise ValueError(f"algorithm.{min(idle)} would have no effect: it needs algorithm.{needed}")
        if chosen.weight_cap and chosen.weight_mask and chosen.weight_cap >= chosen.weight_mask:
            raise ValueError(
                "algorithm.weight_cap would have no effect: it must be below algorithm.weight_mask"
            )
        return self
