"""The model, its optimizer, and one step of learning."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from areal_bus.config.schema import Config
from areal_bus.errors import UserError
from areal_bus.learning import checkpoints
from areal_bus.learning.advantages import Sample, samples_of
from areal_bus.learning.loss import decoupled_ppo
from areal_bus.learning.packing import minibatches, share_out
from areal_bus.learning.policy import Policy, Tokens
from areal_bus.learning.ranks import ALONE, Ranks
from areal_bus.learning.sharding import drop_gathered_weights, shard
from areal_bus.models.causal import CausalModel, compute_dtype, load_pretrained
from areal_bus.records import Answer, Group
from areal_bus.weights.publish import publish, write_final
from areal_bus.weights.tensors import Snapshot, whole

Metrics = dict[str, float | int | None]


class Learner:
    """Master weights and Adam's state are fp32, whatever the checkpoint's or the computing precision."""

    def __init__(self, config: Config, model: Path, on_gpu: bool, ranks: Ranks = ALONE) -> None:
        train = config.train
        self.ranks = ranks
        self._config = config
        self._original = model
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._dtype = compute_dtype(config.dtype, self._device)
        sharded = ranks.count > 1
        self.pretrained = (
            load_pretrained(model, "auto")
            if sharded
            else load_pretrained(model, torch.float32).to(self._device)
        )
        self.policy = Policy(
            CausalModel(self.pretrained), config.rollout.temperature, train.logits_chunk_tokens
        )
        if on_gpu if train.activation_checkpointing is None else train.activation_checkpointing:
            self.policy.checkpoint_activations()
        if sharded:
            shard(self.policy, self._device, self._dtype, ranks.count)
        self._autocasts = not sharded and self._dtype != torch.float32  # FSDP casts as it gathers
        self._parameters = [each for each in self.policy.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._parameters, train.lr, train.betas, train.eps, train.weight_decay, fused=True
        )
        # Made now and kept, so that memory is taken at the start and every step updates every weight.
        for each in self._parameters:
            each.grad = torch.zeros_like(each)
            self.optimizer.state[each] = {
                "step": torch.zeros((), device=self._device),
                "exp_avg": torch.zeros_like(each),
                "exp_avg_sq": torch.zeros_like(each),
            }

    def step(self, batch: Sequence[Group]) -> Metrics:
        if not batch:
            return {"trained_tokens": 0, "skipped_updates": self._config.train.minibatches}
        samples = samples_of(batch, over_the_batch=self._config.algorithm.preset == "areal")
        parts = minibatches(samples, self._config.train.minibatches)
        plans = [self.plan(part) for part in parts]
        # The first minibatch runs on the weights before the step, so its own forward pass will do.
        with torch.no_grad():
            proximal = [None, *([self.logprobs(tokens) for tokens in plan] for plan in plans[1:])]
        drop_gathered_weights(self.policy)
        totals: Counter[str] = Counter()
        norms = []
        for part, plan, its_proximal in zip(parts, plans, proximal, strict=True):
            totals.update(sums := self.accumulate(plan, sampled_tokens(part), its_proximal))
            norms.append(self._update(sums["loss"]))
        finite = [norm for norm in norms if math.isfinite(norm)]
        tokens = totals["tokens"]
        figures = {
            "loss": totals["loss"] / len(parts),
            "grad_norm": statistics.fmean(finite) if finite else math.nan,
            "clip_share": totals["clipped"] / tokens if tokens else math.nan,
            "logprob_gap": totals["gap"] / tokens if tokens else math.nan,
            "trained_tokens": int(tokens),
            "skipped_updates": len(norms) - len(finite),
        }
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}

    def plan(self, samples: Sequence[Sample]) -> list[Tokens]:
        """Answers with no advantage have no gradient, so they count in the denominator alone."""
        budget = self._config.train.micro_batch_tokens if self.policy.model.packs else 0
        packed = share_out([sample for sample in samples if sample.advantage], budget, self.ranks.count)
        return [Tokens(micro_batch, self._device) for micro_batch in packed[self.ranks.rank]]

    def logprobs(self, tokens: Tokens) -> Tensor:
        with torch.autocast(self._device.type, self._dtype, enabled=self._autocasts):
            logprobs_N: Tensor = self.policy(tokens)
        return logprobs_N

    def accumulate(
        self, plan: list[Tokens], denominator: int, proximal: list[Tensor] | None
    ) -> dict[str, float]:
        """Leave a minibatch's gradient on the weights, and return its sums over all ranks."""
        self.optimizer.zero_grad(set_to_none=False)
        sums = torch.zeros(3, device=self._device)
        for index, tokens in enumerate(plan):
            logprobs_N = self.logprobs(tokens)
            proximal_N = proximal[index] if proximal else logprobs_N.detach()
            loss_N, clipped_N = decoupled_ppo(
                logprobs_N, proximal_N, tokens.behaviour_N, tokens.advantages_N, self._config.algorithm.clip
            )
            loss = loss_N.sum() / denominator
            (loss * self.ranks.count).backward()  # FSDP averages over the ranks
            if not tokens.is_filler:
                gap = (proximal_N - tokens.behaviour_N).abs().sum()
                sums += torch.stack([loss.detach(), clipped_N.sum(), gap])
        counted = sum(len(tokens.ids_N) for tokens in plan if not tokens.is_filler)
        totals = self.ranks.sum([*sums.tolist(), counted])
        return dict(zip(("loss", "clipped", "gap", "tokens"), totals, strict=True))

    def reserve_memory(self, context: int) -> None:
        """Run the largest micro-batch once. CUDA's allocator keeps that memory from a generator beside us."""
        answer = Answer.of([1] * (context - 1), [0.0] * (context - 1), [0] * (context - 1), 1.0)
        count = math.ceil(self._config.train.micro_batch_tokens / context) if self.policy.model.packs else 1
        largest = Tokens([[Sample(0, np.ones(1, np.int32), answer, 1.0)] * count], self._device)
        try:
            self.accumulate([largest], context, None)
        except torch.OutOfMemoryError:
            raise UserError(
                f"the trainer's GPU cannot hold a micro-batch of {count * context} tokens. "
                "Lower train.micro_batch_tokens or rollout.max_new_tokens."
            ) from None

    def publish(self, target: Path, version: int) -> str | None:
        """Every rank takes part. Rank 0 writes, and gets the checksum."""
        return publish(self._snapshot(), target, version)

    def write_final(self, target: Path) -> None:
        write_final(self._snapshot(), target, self._original)

    def save(self, target: Path, step: int) -> None:
        checkpoints.save(self.pretrained, self.optimizer, target, step, self.ranks)

    def restore(self, source: Path) -> None:
        checkpoints.restore(self.pretrained, self.optimizer, source)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.pretrained, self._dtype, self.ranks.count, self.ranks.leads)

    def _update(self, loss: float) -> float:
        """Returns the gradient's norm. If that or the loss is not finite, the weights stay as they are."""
        if not math.isfinite(loss):
            return math.nan
        norm = whole(
            torch.nn.utils.clip_grad_norm_(self._parameters, self._config.train.max_grad_norm)
        ).item()
        if math.isfinite(norm):
            self.optimizer.step()
        return norm


def sampled_tokens(samples: Sequence[Sample]) -> int:
    return sum(sample.answer.sampled_versions.size for sample in samples)
