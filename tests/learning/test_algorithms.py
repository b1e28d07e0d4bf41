"""Every preset and option against its formula, and against TRL."""

import asyncio
import itertools
import statistics
from functools import cache, partial
from typing import get_args

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs

from areal_bus import UserError
from areal_bus.config.algorithm import Preset
from areal_bus.config.schema import Config
from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.engines.protocol import ModelInput, Sampling
from areal_bus.learning.learner import Learner
from areal_bus.learning.loss import Loss
from areal_bus.learning.policy import Outputs
from areal_bus.learning.ranks import ALONE
from areal_bus.learning.tokens import Tokens
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.weights.tensors import whole
from tests.support import formulas
from tests.support.batches import learner_config, make_batch, samples_of, trainable_copy, with_a_teacher
from tests.support.engines import running_engine
from tests.support.formulas import clipped, token_mean, z
from tests.support.models import END, OTHER_END, make_model, make_tokenizer, plain_logprobs, plain_model
from tests.support.rewards import vowels
from tests.support.teams import on_ranks

PRESETS = get_args(Preset)
REWARDS = [[1.0, 0.0, 0.0, 1.0], [0.2, 0.9], [1.0, 1.0, 1.0], [0.0, None, 1.0, 0.5], [0.7], [0.0, 1.0, 0.3]]
STEP, VERSIONS = 61, (0, 45, 58, 60)
STEADY = {"lr": 3e-3, "eps": 1e-4, "max_grad_norm": 1e9, "minibatches": 2, "micro_batch_tokens": 60}


FIRST_HEAD = torch.linspace(-0.05, 0.05, 65)


@cache
def batch_and_its_answers(model):
    batch = with_a_teacher(make_batch(model, REWARDS, versions=VERSIONS, seed=3))
    return batch, formulas.answers_of(batch, plain_model(model), FIRST_HEAD, STEP)


def assert_follows(formula, model, algorithm):
    """Over two minibatches, so that the second is off the proximal policy and clips."""
    batch, answers = batch_and_its_answers(model)
    learner = Learner(learner_config(model, algorithm=algorithm, **STEADY), model, on_gpu=False)
    plain, head = trainable_copy(model), FIRST_HEAD.clone().requires_grad_()
    if learner.policy.value_head is not None:
        learner.policy.value_head.data.copy_(FIRST_HEAD)
    groups = [{"params": plain.parameters()}, {"params": [head], "lr": 1e-4}]
    optimizer, losses = torch.optim.AdamW(groups, lr=3e-3, eps=1e-4, weight_decay=0), []
    for part in (slice(8), slice(8, 16)):
        optimizer.zero_grad()
        losses.append(formula([formulas.in_training(a, plain, head) for a in answers[part]]))
        losses[-1].backward()
        optimizer.step()
    metrics = learner.step(batch, STEP)
    assert metrics["loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-5, rel=1e-4)
    pairs = list(zip(learner.pretrained.parameters(), plain.parameters(), strict=True))
    if head.grad is not None:
        pairs.append((learner.policy.value_head, head))
    ours, expected = (torch.cat([pair[side].grad.flatten() for pair in pairs]) for side in (0, 1))
    assert (ours - expected).norm() < 1e-3 * expected.norm()
    return metrics


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_loss_and_gradient_equal_its_formula(tiny_model, preset):
    metrics = assert_follows(getattr(formulas, preset), tiny_model, {"preset": preset})
    if preset == "sft":
        assert metrics["clip_share"] is metrics["logprob_gap"] is metrics["weight_mean"] is None
    else:
        assert metrics["clip_share"] > 0 or preset == "cispo"


def test_tapering_changes_nothing_on_fresh_answers_and_spares_only_bad_ones_that_became_unlikely(tiny_model):
    def gradient(preset, good_drift=0.0, bad_drift=0.0):
        """A drift is the answer's logprob now, less the one with which it was sampled."""
        (group,) = make_batch(tiny_model, [[1.0, 0.0]], lag_noise=0)
        answers = [
            Answer.of(answer.ids, answer.logprobs - drift / answer.ids.size, answer.versions, answer.reward)
            for answer, drift in zip(group.answers, (good_drift, bad_drift), strict=True)
        ]
        samples = samples_of([group.model_copy(update={"answers": answers})])
        tokens = Tokens([samples], torch.device("cpu"))
        tokens.before_N = torch.tensor(np.concatenate([answer.logprobs for answer in group.answers]))
        logprobs = tokens.before_N.clone().requires_grad_()
        loss = Loss(learner_config(tiny_model, algorithm={"preset": preset}).algorithm.resolved, 21)
        loss(Outputs(logprobs, None, None), tokens)[0].backward()
        return logprobs.grad.split(tokens.lengths)

    good, bad = gradient("grpo")
    assert good.max() < 0 < bad.min()
    for drifts, share in (
        ((0, 0), 1),
        ((-3, 3), 1),
        ((3, -np.log(4)), 0.25),
        ((-500, -500), 0),
        ((500, 500), 1),
    ):
        torch.testing.assert_close(gradient("tapered_grpo", *drifts), (good, share * bad))


def test_a_teacher_and_a_reward_add_up_by_their_weights(tiny_model):
    weights = {"reward_weight": 0.7, "teacher_weight": 0.2}
    assert_follows(partial(formulas.distill, **weights), tiny_model, {"preset": "distill"} | weights)


def test_teacher_kl_is_the_students_logprob_less_the_teachers_and_a_masked_token_does_no_harm(tiny_model):
    (group,) = make_batch(tiny_model, [[0.0]], lag_noise=0)
    (answer,) = group.answers
    for teacher, kl in (
        (answer.logprobs - 0.25, 0.25),
        ([-np.inf] * answer.ids.size, 100 + answer.logprobs.mean()),
    ):
        learner = Learner(learner_config(tiny_model, algorithm={"preset": "distill"}), tiny_model, False)
        scored = group.model_copy(update={"answers": [answer.with_array(TEACHER_LOGPROBS, teacher)]})
        metrics = learner.step([scored])
        assert metrics["teacher_kl"] == pytest.approx(kl, abs=1e-4)
        assert metrics["grad_norm"] > 0 == metrics["skipped_updates"]


def test_a_batch_from_before_the_teacher_is_named_and_one_answer_does_not_hide_the_others_scores(tiny_model):
    learner = Learner(learner_config(tiny_model, algorithm={"preset": "distill"}), tiny_model, False)
    (unscored,) = make_batch(tiny_model, [[0.0, 1.0]])
    (scored,) = with_a_teacher([unscored])
    with capture_logs() as logs:
        assert learner.step([scored], 1)["teacher_kl"] is not None
        assert learner.step([unscored], 2)["teacher_kl"] is None
    assert ["step 2 was made before" in line["event"] for line in logs] == [True]
    for first, second in itertools.permutations([scored, unscored]):
        with pytest.raises(KeyError, match=TEACHER_LOGPROBS):
            learner.step([scored.model_copy(update={"answers": [first.answers[0], second.answers[1]]})])


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", [p for p in PRESETS if p not in ("dapo", "staleness_ppo", "distill", "sft")]
)
async def test_a_preset_makes_a_tiny_model_learn(tiny_model, tmp_path, preset):
    """Each batch is one version stale. tests/roles has the other presets, in whole runs."""
    settings = {"rollout": {"max_new_tokens": 8}, "train": {"minibatches": 2, "lr": 2e-3}}
    config = Config(
        model=str(tiny_model),
        output="unused",
        data={"train": "unused"},
        algorithm={"preset": preset},
        **settings,
    )
    learner, tokenizer, seeds = Learner(config, tiny_model, False), make_tokenizer(), itertools.count()

    async def answer_to(prompt):
        sampling = Sampling(8, stop_ids=frozenset({END, OTHER_END}), seed=next(seeds))
        found = await engine.generate(ModelInput(prompt), sampling)
        reward = vowels(tokenizer.decode(found.ids, skip_special_tokens=True))
        return Answer.of(found.ids, found.logprobs, found.versions, reward)

    async def group_for(number):
        prompt = tokenizer.encode(f"q:what is {number}? a:")
        answers = await asyncio.gather(*(answer_to(prompt) for _ in range(8)))
        return Group(raw_prompt_ids=pack_ids(prompt), answers=answers)

    rewards, entropies, metrics = [], [], []
    async with running_engine(config) as engine:
        for step in range(1, 21):
            batch = await asyncio.gather(group_for(2 * step), group_for(2 * step + 1))
            if step > 1:
                learner.publish(tmp_path / str(step - 1), step - 1)
                await engine.swap(tmp_path / str(step - 1), step - 1)
            rewards.append(statistics.mean(reward for group in batch for reward in group.rewards))
            entropies.append(-np.concatenate([a.logprobs for group in batch for a in group.answers]).mean())
            metrics.append(learner.step(batch, step))
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:3]) + 0.2
    assert metrics[0]["logprob_gap_at_lag_0"] < 1e-5 and entropies[-1] < entropies[0]


def weighted(weight):
    return lambda a: weight(a) * clipped(a.u, z(a.reward, a.peers))


def around(proximal):
    def term(a):
        return (proximal(a) - a.behaviour).exp() * clipped(
            (a.logprobs - proximal(a)).exp(), z(a.reward, a.peers)
        )

    return term


def narrowed(a):
    epsilon = 0.2 * (0.9**a.lag).clip(min=0.3)
    return clipped(a.u * a.w, z(a.reward, a.peers), epsilon, epsilon)


decoupled = weighted(lambda a: a.w)
OPTIONS = [
    ({"correction": "naive"}, around(lambda a: a.behaviour)),
    (
        {"proximal": "interpolate"},
        around(lambda a: (a.behaviour + a.lag * a.logprobs.detach()) / (a.lag + 1)),
    ),
    ({"weight_cap": 1.2}, weighted(lambda a: a.w.clip(max=1.2))),
    ({"weight_mask": 1.3}, weighted(lambda a: a.w * (a.w <= 1.3) * (a.w >= 1 / 1.3))),
    ({"weight_per": "answer", "weight_cap": 1.5}, weighted(lambda a: a.w.prod().clip(max=1.5))),
    ({"weight_per": "answer", "weight_mask": 2}, weighted(lambda a: a.w.prod() * (0.5 <= a.w.prod() <= 2))),
    ({"weight_per": "answer_mean"}, weighted(lambda a: a.w.prod() ** (1 / a.n))),
    ({"correction": "tapered"}, lambda a: formulas.tapered(a, z(a.reward, a.peers))),
    ({"correction": "naive", "clip_decay": 0.9, "clip_floor": 0.3}, narrowed),
    ({"entropy_bonus": 0.3}, lambda a: decoupled(a) + 0.3 * a.entropy),
    ({"kl_penalty": 0.5}, lambda a: decoupled(a) - 0.5 * (1 / a.u + a.u.log() - 1)),
    (
        {"loss": "cispo", "clip_high": 0.1},
        lambda a: a.w * a.u.clip(0.8, 1.1).detach() * z(a.reward, a.peers) * a.logprobs,
    ),
    (
        {"normalise": False, "reward_scale": 3, "reward_bias": 1},
        lambda a: a.w * clipped(a.u, 3 * (a.reward - statistics.mean(a.peers))),
    ),
]


@pytest.mark.parametrize(("options", "term"), OPTIONS, ids=[str(options) for options, _ in OPTIONS])
def test_an_option_changes_the_formula_as_it_says(tiny_model, options, term):
    assert_follows(
        lambda answers: -token_mean(map(term, answers)), tiny_model, {"average": "token"} | options
    )


@pytest.mark.slow
def test_a_users_own_loss_and_advantage_take_the_place_of_ours(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(terms): return -terms.advantage * terms.logprobs + terms.ratio**2 / (terms.lag + 1)\n"
        "def advantage(rewards): return [[reward - min(group) for reward in group] for group in rewards]\n"
        "def mean(terms): return terms.ratio.mean()\n"
        "def typo(terms): return terms.ratios\n"
        "def nan(rewards): return [[float('nan')] * len(group) for group in rewards]\n"
        "def flat(rewards): return sum(rewards, [])\n"
    )
    mine = {name: f"{tmp_path}/mine.py:{name}" for name in ("loss", "advantage")}

    def formula(answers):
        return token_mean(
            a.w * ((min(a.peers) - a.reward) * a.logprobs + a.u**2 / (a.lag + 1)) for a in answers
        )

    assert_follows(formula, tiny_model, {"average": "token", "reward_bias": 2} | mine)
    for setting, name, message in (
        ("loss", "mean", "for each token"),
        ("advantage", "flat", "same shape"),
        ("advantage", "nan", "finite"),
        ("loss", "typo", "line 4: AttributeError"),
    ):
        with pytest.raises(UserError, match=message):
            assert_follows(formula, tiny_model, {setting: f"{tmp_path}/mine.py:{name}"})


@pytest.mark.xdist_group("trl")  # so that only one worker imports it
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"preset": "grpo"}, {"loss_type": "grpo"}),
        ({"preset": "grpo", "kl_penalty": 0.04}, {"loss_type": "grpo", "beta": 0.04}),
        ({"preset": "areal"}, {"loss_type": "dapo"}),
        ({"preset": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"preset": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
        (
            {"preset": "gspo"},
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
        ({"preset": "rloo"}, None),
    ],
    ids=str,
)
@pytest.mark.slow
def test_trl_gives_the_same_loss_and_gradient_on_the_same_tensors(tiny_model, tmp_path, ours, theirs):
    import datasets
    import trl

    samples = samples_of(make_batch(tiny_model, REWARDS))
    tokens, noise = (
        Tokens([[sample] for sample in samples], torch.device("cpu")),
        torch.Generator().manual_seed(0),
    )
    behaviour = tokens.before_N = tokens.behaviour_N
    logprobs = (behaviour + 0.9 * torch.randn(len(behaviour), generator=noise)).requires_grad_()
    tokens.reference_N = behaviour - 0.3 if "kl_penalty" in ours else None
    loss = Loss(learner_config(tiny_model, algorithm=ours).algorithm.resolved, formulas.LONGEST)
    found = loss(Outputs(logprobs, None, None), tokens)[0] / loss.denominator(samples)

    def padded(values):
        return torch.nn.utils.rnn.pad_sequence(values.split(tokens.lengths), batch_first=True)

    common = {"use_cpu": True, "bf16": False, "report_to": [], "max_completion_length": formulas.LONGEST}
    if theirs:
        kind, settings = (
            trl.GRPOTrainer,
            trl.GRPOConfig(tmp_path, use_bias_correction_kl=False, **common, **theirs),
        )
    else:
        kind, settings = trl.RLOOTrainer, trl.RLOOConfig(tmp_path, beta=0.0, **common)
    tasks = datasets.Dataset.from_list([{"prompt": "a"}])
    trainer = kind(str(tiny_model), lambda **_: [], args=settings, train_dataset=tasks)
    trainer.current_gradient_accumulation_steps = 1
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (padded(logprobs), padded(behaviour), None)
    mask = padded(torch.ones_like(tokens.ids_N))
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask) | {
        "advantages": torch.tensor([sample.advantage for sample in samples]),
        "old_per_token_logps": padded(behaviour),
        "old_logps": padded(behaviour).sum(1),
        "ref_per_token_logps": padded(behaviour - 0.3),
        "num_items_in_batch": mask.sum(),
    }
    expected = trainer._compute_loss(trainer.model, inputs)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logprobs)[0] for value in (found, expected)))


def test_the_health_figures_are_what_their_names_say(tiny_model):
    batch = make_batch(tiny_model, [[0.0, 1.0, 0.3]] * 2, versions=VERSIONS)
    answers = formulas.answers_of(batch, plain_model(tiny_model), FIRST_HEAD, STEP)
    w, lag = (torch.cat([getattr(a, name) for a in answers]) for name in ("w", "lag"))
    metrics = Learner(learner_config(tiny_model, **STEADY), tiny_model, False).step(batch, STEP)
    expected = {
        "weight_mean": w.mean(),
        "weight_std": w.std(correction=0),
        "weight_ess": w.sum() ** 2 / w.square().sum() / len(w),
        "logprob_gap_at_lag_0": w.log().abs()[lag == 0].mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-4
    )


def train_with_everything(ranks, model, folder, lora):
    algorithm = {"preset": "staleness_ppo", "kl_penalty": 0.1, "value_lr": 1e-2}
    learner = Learner(learner_config(model, algorithm=algorithm, lora=lora, **STEADY), model, False, ranks)
    if (folder / "checkpoint").exists():
        learner.restore(folder / "checkpoint")
    metrics = learner.step(make_batch(model, REWARDS, versions=VERSIONS), STEP)
    learner.save(folder / f"saved-{ranks.count}", 1)
    learner.write_final(folder / f"final-{ranks.count}")
    return metrics, whole(learner.policy.value_head.detach())


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.slow
def test_the_value_head_the_reference_and_adapters_shard_and_resume(tiny_model, tmp_path, lora):
    first, _ = train_with_everything(ALONE, tiny_model, tmp_path, lora)
    (tmp_path / "saved-1").rename(tmp_path / "checkpoint")
    one = train_with_everything(ALONE, tiny_model, tmp_path, lora)
    two = on_ranks(2, tmp_path, train_with_everything, tiny_model, tmp_path, lora)[0]
    assert (
        two[0] == pytest.approx(one[0], abs=1e-4)
        and one[0]["kl"] > first["kl"]
        and one[1].abs().max() > 0.021
    )
    finals = [list(trainable_copy(tmp_path / f"final-{count}").parameters()) for count in (1, 2)]
    torch.testing.assert_close([one[1], *finals[0]], [two[1], *finals[1]], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_lora_merges_into_transposed_layers_and_names_a_target_that_is_missing(tmp_path):
    model = make_model(tmp_path / "0", "gpt2", num_key_value_heads=None, head_dim=None)
    learner = Learner(learner_config(model, lora={"rank": 2}, lr=0.05), model, False)
    learner.step(make_batch(model, REWARDS))
    learner.publish(tmp_path / "1", 1)
    (sample, _), merged = samples_of(make_batch(model, [[0.0, 1.0]])), plain_model(tmp_path / "1")
    found = learner.forward(Tokens([[sample]], torch.device("cpu"))).logprobs_N
    torch.testing.assert_close(
        found, plain_logprobs(merged, sample.prompt_ids, sample.answer.ids), atol=1e-4, rtol=0
    )
    with pytest.raises(UserError, match='no linear layer called "c_atn"'):
        Learner(learner_config(model, lora={"rank": 2, "targets": ["c_fc", "c_atn"]}), model, False)
