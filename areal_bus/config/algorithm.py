"""The algorithm's options, and the presets, which are only sets of values for them."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from areal_bus import extensions
from areal_bus.config.base import USERS_FILE, Proportion, Section, one_of

Ratio = Literal["token", "answer", "answer_mean"]
Average = Literal["token", "answer", "constant"]
Correction = Literal["decoupled", "tapered", "naive"]
ZeroToOne = Annotated[float, Field(ge=0, le=1)]


class Algorithm(NamedTuple):
    """Every option's final value, from the preset or the user. `AlgorithmConfig` explains them."""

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
    correction: Correction = "decoupled"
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
    reward_weight: float = 1.0
    teacher_weight: float = 0.0

    @property
    def is_supervised(self) -> bool:
        """Whether the answers come from the rows, and not from the model."""
        return self.loss == "sft"

    @property
    def has_values(self) -> bool:
        return self.advantage == "gae"

    @property
    def recomputes(self) -> bool:
        """Whether the proximal policy comes from a forward pass."""
        return self.correction != "naive" and self.proximal == "recompute"


Preset = Literal[
    "areal",
    "grpo",
    "tapered_grpo",
    "dr_grpo",
    "dapo",
    "gspo",
    "cispo",
    "rloo",
    "ppo",
    "staleness_ppo",
    "distill",
    "sft",
]
PRESETS: dict[Preset, Algorithm] = {
    "areal": Algorithm(advantage="batch", reward_bias=-0.5, reward_scale=10.0),
    "grpo": Algorithm(average="answer"),
    "tapered_grpo": Algorithm(average="answer", correction="tapered"),
    "dr_grpo": Algorithm(normalise=False, average="constant"),
    "dapo": Algorithm(clip_high=0.28, refill=True, overlong_penalty=1.0),
    "gspo": Algorithm(ratio="answer_mean", clip=3e-4, clip_high=4e-4, average="answer"),
    "cispo": Algorithm(loss="cispo", clip=1.0, clip_high=4.0),
    "rloo": Algorithm(advantage="leave_one_out", normalise=False, ratio="answer", average="answer"),
    "ppo": Algorithm(advantage="gae"),
    "staleness_ppo": Algorithm(advantage="gae", clip_decay=0.95, entropy_bonus=0.01),
    "distill": Algorithm(reward_weight=0.0, teacher_weight=1.0),
    "sft": Algorithm(loss="sft", correction="naive", reward_weight=0.0),
}
_SUPERVISED_OPTIONS = {"average", "kl_penalty", "entropy_bonus"}


class AlgorithmConfig(Section):
    preset: Preset = "grpo"
    """The algorithm: `areal`, `grpo`, `tapered_grpo`, `dr_grpo`, `dapo`, `gspo`, `cispo`, `rloo`, `ppo`,
    `staleness_ppo`, `distill` or `sft`. It gives a value to each option in this section that is left
    `null`."""
    reward_bias: float | None = None
    """A constant that is added to each reward, before scaling."""
    reward_scale: PositiveFloat | None = None
    """A factor that multiplies each reward."""
    overlong_penalty: NonNegativeFloat | None = None
    """A length penalty, taken in full from the reward of an answer that reaches `rollout.max_new_tokens`."""
    overlong_share: Proportion | None = None
    """The penalty rises linearly from 0 over this last share of `rollout.max_new_tokens`."""
    refill: bool | None = None
    """Whether to drop a group whose rewards are all equal and sample another task, as DAPO does."""
    advantage: Annotated[str, one_of(*extensions.names("advantage"), USERS_FILE)] | None = None
    """The baseline: `group` or `batch` mean, `leave_one_out`, `gae` (a value head), or `FILE.py:NAME`."""
    normalise: bool | None = None
    """Whether advantages are divided by their standard deviation."""
    loss: Annotated[str, one_of("ppo", "cispo", USERS_FILE)] | None = None
    """`ppo` is the clipped objective, `cispo` clips only the importance ratio. Or your own `FILE.py:NAME`."""
    ratio: Ratio | None = None
    """The ratio to clip: per `token`, its product over the `answer`, or `answer_mean`, the geometric mean."""
    clip: PositiveFloat | None = None
    """PPO's epsilon: the ratio is clipped to between `1 - clip` and `1 + clip_high`."""
    clip_high: PositiveFloat | None = None
    """Epsilon for the upper bound. If the preset does not set it either, it equals `clip`."""
    average: Average | None = None
    """How the loss is averaged: over all tokens (`token`), within each answer and then over answers
    (`answer`), or as if every answer had the maximum length (`constant`)."""
    correction: Correction | None = None
    """How stale data is handled. `decoupled` (the AReaL paper's method) clips against the weights at the
    start of the step, and corrects for the older ones that sampled. `tapered` does so only where the
    advantage is negative, by the whole answer's weight and at most 1. `naive` is standard PPO."""
    proximal: Literal["recompute", "interpolate"] | None = None
    """How `decoupled` and `tapered` get log-probabilities for the start of the step. `recompute` runs a
    forward pass. `interpolate` saves that pass by estimating them from the sampled and the current ones."""
    weight_per: Ratio | None = None
    """How the behaviour weight, the importance weight by which `decoupled` corrects for stale data, is
    computed: per `token`, `answer` or `answer_mean`, as for `ratio`."""
    weight_cap: Annotated[float, Field(ge=1)] | None = None
    """A larger behaviour weight is lowered to this. No preset sets it."""
    weight_mask: Annotated[float, Field(gt=1)] | None = None
    """A behaviour weight above this, or below its inverse, becomes 0. No preset sets it."""
    clip_decay: Proportion | None = None
    """Narrows the clip range for stale tokens, by the factor `clip_decay ^ lag`. 1 keeps the range fixed."""
    clip_floor: Proportion | None = None
    """The smallest factor to which `clip_decay` may narrow the clip range."""
    entropy_bonus: NonNegativeFloat | None = None
    """The coefficient of the entropy bonus."""
    kl_penalty: NonNegativeFloat | None = None
    """The coefficient of the KL divergence from the initial model. The trainer then holds that model too."""
    gamma: ZeroToOne | None = None
    """GAE's discount factor, per token."""
    gae_lambda: ZeroToOne | None = None
    """GAE's lambda."""
    value_weight: PositiveFloat | None = None
    """The coefficient of the value loss."""
    value_clip: PositiveFloat | None = None
    """The range of PPO's value clipping, around the value at the start of the step."""
    value_lr: NonNegativeFloat | None = None
    """The value head's learning rate, at its peak."""
    reward_weight: NonNegativeFloat | None = None
    """The weight of the reward's advantage. It is 0 in `distill`: set it there to learn from both."""
    teacher_weight: NonNegativeFloat | None = None
    """The weight of the teacher's log-probability minus the student's, added to each token's advantage."""

    @property
    def resolved(self) -> Algorithm:
        return PRESETS[self.preset]._replace(**self._given())

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude={"preset"}, exclude_none=True)

    @model_validator(mode="after")
    def _refuse_options_with_no_effect(self) -> Self:
        chosen = self.resolved
        if self.preset == "sft" and (unused := self._given().keys() - _SUPERVISED_OPTIONS):
            raise ValueError(f"algorithm.{min(unused)} would have no effect under algorithm.preset=sft")
        if not (chosen.reward_weight or chosen.teacher_weight or chosen.is_supervised):
            raise ValueError("algorithm.reward_weight and algorithm.teacher_weight are both 0: raise one")
        for names, has_effect, needed in (
            ("proximal", chosen.correction != "naive", "correction=decoupled or tapered"),
            ("weight_per weight_cap weight_mask", chosen.correction == "decoupled", "correction=decoupled"),
            ("gamma gae_lambda value_weight value_clip value_lr", chosen.has_values, "advantage=gae"),
            ("normalise", ":" not in chosen.advantage, "advantage to be a built-in one"),
            (
                "reward_bias reward_scale overlong_penalty advantage normalise",
                chosen.reward_weight > 0,
                "reward_weight above 0",
            ),
            ("clip_floor", chosen.clip_decay < 1, "clip_decay below 1"),
            ("overlong_share", chosen.overlong_penalty > 0, "overlong_penalty above 0"),
        ):
            if not has_effect and (given := self._given().keys() & names.split()):
                raise ValueError(f"algorithm.{min(given)} would have no effect: it needs algorithm.{needed}")
        if not chosen.reward_weight and (chosen.refill or chosen.has_values):
            raise ValueError("algorithm.refill and advantage=gae need algorithm.reward_weight above 0")
        if chosen.weight_cap and chosen.weight_mask and chosen.weight_cap >= chosen.weight_mask:
            raise ValueError(
                "algorithm.weight_cap would have no effect: it must be below algorithm.weight_mask"
            )
        return self
