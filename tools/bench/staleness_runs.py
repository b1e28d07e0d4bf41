"""One run of the staleness ablation, in one process or through the bus, and the model that it starts from."""

import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from areal_bus import load_config
from areal_bus.learning.learner import Learner
from areal_bus.records import Answer, Group, pack_ids
from areal_bus.schedule.buffer import Buffer, Rules
from areal_bus.schedule.data_order import DataOrder
from tests.support.models import END, OTHER_END, TOKENS, make_model, make_tokenizer
from tests.support.processes import until
from tests.support.runs import Run, succeed, write_rows
from tools.bench import hidden_order
from tools.bench.hidden_order import LENGTH, REFERENCES

SCORE_EVERY = 16
_ROWS_BT = torch.tensor(
    [[TOKENS.index(symbol) for symbol in start + rest] for start, rest in REFERENCES.items()]
)
_PROMPT = _ROWS_BT.shape[1] - LENGTH
Curves = dict[str, list[float]]


def _logprobs(model: Any, rows_BT: Tensor) -> Tensor:
    """Of each reference's tokens."""
    logits_BLV: Tensor = model(rows_BT[:, :-1], use_cache=False).logits[:, _PROMPT - 1 :]
    return logits_BLV.log_softmax(-1).gather(-1, rows_BT[:, _PROMPT:, None])[..., 0]


@torch.no_grad()
def accuracy(model: Any) -> float:
    """The chance that a sampled answer is right, over all tasks. It is exact, so scoring adds no noise."""
    return _logprobs(model, _ROWS_BT).sum(-1).exp().mean().item()


@torch.no_grad()
def greedy_accuracy(model: Any) -> float:
    likeliest_BL: Tensor = model(_ROWS_BT[:, :-1], use_cache=False).logits[:, _PROMPT - 1 :].argmax(-1)
    return (likeliest_BL == _ROWS_BT[:, _PROMPT:]).all(1).float().mean().item()


def make_start(folder: Path) -> Path:
    """A tiny model, trained on the references until it gets a fifth of its answers right."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(make_model(folder)), make_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    while accuracy(model) < 0.2:
        for rows_BT in _ROWS_BT[torch.randperm(len(_ROWS_BT))].split(128):
            optimizer.zero_grad()
            (-_logprobs(model, rows_BT).mean()).backward()
            optimizer.step()
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _sample(model: Any, rows: list[int], group_size: int, version: int) -> list[Group]:
    ids_BT, logprobs = _ROWS_BT[rows, :_PROMPT].repeat_interleave(group_size, 0), []
    for _ in range(LENGTH):
        distinct_DT, places_B = ids_BT.unique(dim=0, return_inverse=True)
        logprobs_BV = (
            model(distinct_DT, use_cache=False, logits_to_keep=1).logits[places_B, 0].log_softmax(-1)
        )
        ids_B1 = logprobs_BV.exp().multinomial(1)
        logprobs.append(logprobs_BV.gather(1, ids_B1))
        ids_BT = torch.cat([ids_BT, ids_B1], 1)
    right_B = (ids_BT == _ROWS_BT[rows].repeat_interleave(group_size, 0)).all(1)
    answers = []
    sampled = ids_BT[:, _PROMPT:].tolist(), torch.cat(logprobs, 1).tolist(), right_B.tolist()
    for ids, chances, right in zip(*sampled, strict=True):
        size = next((place + 1 for place, token in enumerate(ids) if token in (END, OTHER_END)), LENGTH)
        answers.append(Answer.of(ids[:size], chances[:size], [version] * size, float(right)))
    return [
        Group(
            raw_prompt_ids=pack_ids(_ROWS_BT[row, :_PROMPT].tolist()), answers=answers[at : at + group_size]
        )
        for row, at in zip(rows, range(0, len(answers), group_size), strict=True)
    ]


def in_one_process(run: Run, settings: list[str]) -> Curves:
    """The product's buffer and learner. Generation takes no time, so the lag is as large as it may be."""
    config = load_config(run.config, settings)
    learner, buffer = Learner(config, config.model, on_gpu=False), Buffer(Rules.of(config))
    order = DataOrder(len(REFERENCES), config.seed, shuffle=True)
    model = AutoModelForCausalLM.from_pretrained(config.model)
    model.load_state_dict(learner.pretrained.state_dict(), assign=True)  # the same tensors, so always current
    torch.manual_seed(config.seed)
    groups: dict[str, Group] = {}
    curves: Curves = {"accuracy": [accuracy(model)], "lag_mean": [], "lag_max": []}
    for version in range(config.train.steps):
        slots = []
        while buffer.has_room(version):
            slots.append(buffer.finish(buffer.admit(version), version))
        if slots:
            rows = [order.locate(slot.position)[1] for slot in slots]
            sampled = _sample(model, rows, config.rollout.group_size, version)
            groups |= zip((slot.lease for slot in slots), sampled, strict=True)
        release = buffer.release()
        assert release
        batch = [groups.pop(slot.lease) for slot in release.batch]
        learner.step(batch, release.step)
        lags = [version - group.oldest_version for group in batch]
        curves["lag_mean"].append(statistics.fmean(lags))
        curves["lag_max"].append(max(lags))
        if release.step % SCORE_EVERY == 0:
            curves["accuracy"].append(accuracy(model))
    return curves | {"greedy": [greedy_accuracy(model)]}


def through_the_bus(run: Run, settings: list[str]) -> Curves:
    """A real controller, generator and trainer. Only the last weights are scored."""
    write_rows(run.data, [{"question": start} for start in REFERENCES])
    real = [
        f"rollout.workflow={hidden_order.__file__}:all_right",
        f"algorithm.advantage={hidden_order.__file__}:after_a_pause",
        "keep={rollouts: 1, weights: 2}",
        "bus.heartbeat_s=1",
    ]
    roles = [run.controller(*settings, *real), run.worker("generator")]
    full = load_config(run.config, settings).buffer_size
    until(lambda: run.status().ready_groups == full)  # so that the lag grows from the first step
    roles.append(run.worker("trainer"))
    until(lambda: not all(role.running for role in roles), 1200)
    succeed(roles)
    model, metrics = AutoModelForCausalLM.from_pretrained(run.folder.final), run.metrics()
    return {
        "accuracy": [accuracy(model)],
        "greedy": [greedy_accuracy(model)],
        "lag_mean": [row["staleness_mean"] for row in metrics],
        "lag_max": [row["staleness_max"] for row in metrics],
    }
