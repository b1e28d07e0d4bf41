"""Options that contradict each other are refused."""

import pytest

from areal_bus import UserError, load_config
from areal_bus.cli.check import config_warnings
from areal_bus.config.load import default_config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm={correction: naive, weight_cap: 2}", "weight_cap would have no effect.*decoupled"),
        ("algorithm={correction: naive, proximal: interpolate}", "proximal would have no effect"),
        ("algorithm={preset: tapered_grpo, weight_cap: 2}", "weight_cap would have no effect.*decoupled"),
        ("algorithm={correction: tapered, weight_per: token}", "weight_per would have no effect"),
        ("algorithm.gae_lambda=0.9", "needs algorithm.advantage=gae"),
        ("algorithm.clip_floor=0.2", "needs algorithm.clip_decay"),
        ("algorithm={weight_cap: 3, weight_mask: 2}", "below algorithm.weight_mask"),
        ("algorithm.loss=gspo", "should be ppo, cispo or FILE.py:NAME"),
        ("rollout.min_p=0.1", "min_p is refused"),
        ("rollout.top_k=50", "top_k is refused"),
        ("algorithm.preset=distill", "needs a teacher: set teacher.model"),
        ("teacher.model=larger", "teacher.model would have no effect"),
        ("algorithm.reward_weight=0", "are both 0"),
        ("algorithm={preset: distill, reward_scale: 2}", "reward_weight above 0"),
        ("algorithm={preset: dapo, reward_weight: 0, teacher_weight: 1}", "refill and"),
        ("algorithm={preset: sft, clip: 0.1}", "clip would have no effect under algorithm.preset=sft"),
        ("data.response_key=reply", "response_key would have no effect"),
        ("lora.alpha=8", "need lora.rank"),
        ("train.final_lr_share=0.1", "needs a train.lr_decay"),
    ],
)
def test_options_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        default_config([settings])


@pytest.mark.parametrize(
    "generator", ["{int8: true, engine: vllm}", "{swap: keep_cache, vllm: {enable_prefix_caching: true}}"]
)
def test_options_that_would_undo_each_other_are_refused(generator):
    with pytest.raises(UserError, match=r"int8|keep_cache"):
        load_config("quickstart", [f"generator={generator}"])


def test_a_supervised_row_needs_room_for_one_answer_whatever_the_group_size():
    settings = ["generator.max_concurrent=2", "rollout.group_size=8"]
    assert default_config([*settings, "algorithm.preset=sft"]).answers_per_task == 1
    with pytest.raises(UserError, match="too few for the 8 answers"):
        default_config(settings)


def test_a_group_of_one_is_a_mistake_only_where_the_reward_counts():
    settings = ["teacher.model=org/large", "algorithm.preset=distill", "rollout.group_size=1"]
    assert not list(config_warnings(default_config(settings)))
    (warning,) = config_warnings(default_config([*settings, "algorithm.reward_weight=1"]))
    assert warning.endswith("only the teacher counts")
