"""The model, its optimizer, and one step of learning."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import structlog
import torch

from areal_bus.config.schema import Config
from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.engines.load import vllm_context
from areal_bus.errors import UserError
from areal_bus.learning import checkpoints, kernels
from areal_bus.learning.advantages import Advantages, TrainingAnswer
from areal_bus.learning.dither import dither
from areal_bus.learning.divergence import Divergence, SkippedUpdates
from areal_bus.learning.finite import largest
from areal_bus.learning.health import Health
from areal_bus.learning.lora import Lora
from areal_bus.learning.loss import Loss
from areal_bus.learning.packing import USUAL_BREAK_EVEN, assign_to_ranks, attention_break_even, minibatches
from areal_bus.learning.policy import Outputs, Policy
from areal_bus.learning.ranks import ALONE, Ranks
from areal_bus.learning.routing import allow_replay
from areal_bus.learning.sharding import drop_gathered_weights, shard
from areal_bus.learning.tokens import Tokens, dummy_tokens
from areal_bus.learning.values import estimate_advantages
from areal_bus.learning.vision import fill_with_images, freeze_towers, prepare_vision
from areal_bus.learning.writes import Writes
from areal_bus.models.adapter_weights import merge_starting_adapter
from areal_bus.models.causal import CausalModel, compute_dtype, load_pretrained
from areal_bus.models.refusals import require_usable
from areal_bus.models.source import context_tokens
from areal_bus.records import Group
from areal_bus.weights.base_model import BaseModel
from areal_bus.weights.publish import publish, write_final
from areal_bus.weights.tensors import Snapshot, whole

log = structlog.get_logger()
Metrics = dict[str, float | int | None]
Plan = list[Tokens]  # this rank's micro-batches of one minibatch
_PROBE_TOKENS = 16


class Learner:
    """Master weights and Adam's state are fp32, whatever the checkpoint's or the computing precision."""

    def __init__(
        self,
        config: Config,
        model: Path | str,
        on_gpu: bool,
        ranks: Ranks = ALONE,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.ranks, self._on_progress = ranks, on_progress
        self.skipped = SkippedUpdates(config.recovery.max_skipped_updates)
        self._config, self._algorithm = config, config.algorithm.resolved
        self._original = Path(model)
        require_usable(self._original, config.model)
        self.base = BaseModel(self._original)
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._dtype = compute_dtype(config.dtype, self._device, self._original)
        if ranks.count > 1:  # machines may differ in what auto stands for
            self._dtype = (torch.float32, torch.bfloat16)[ranks.broadcast([self._dtype == torch.bfloat16])[0]]
        self._autocasts = ranks.count == 1 and self._dtype != torch.float32  # FSDP casts as it gathers
        self.advantages = Advantages(self._algorithm, config.rollout.max_new_tokens)
        self._loss = Loss(self._algorithm, config.rollout.max_new_tokens)
        self.policy = self._load(bool(self._algorithm.entropy_bonus), self._algorithm.has_values)
        self.pretrained = self.policy.model.pretrained
        if config.experts.replay_routing:
            allow_replay(self.policy.model)
        self._token_budget = config.train.micro_batch_tokens if self.policy.model.packs else 0
        self._adapter = (
            Lora(self.pretrained, config, self._original, self._dtype) if config.lora.rank else None
        )
        needs_a_copy = self._algorithm.kl_penalty and not self._adapter
        self._reference = self._load().requires_grad_(False) if needs_a_copy else None
        self.policy.head.expects_top_p = config.rollout.top_p < 1 and not self._algorithm.is_supervised
        self.kernels = self._prepare(self.policy)
        if self._reference:
            self._reference.ignores_top_p = True  # the KL penalty compares whole distributions
            self._prepare(self._reference)
            if not config.images.train_tower:  # the two towers are then the same
                self._reference.model.vision.features = self.policy.model.vision.features
        self._trained = self.policy.trained()
        if self._dtype == torch.bfloat16 and not kernels.is_gpu(self._device):
            dither((weight for weight in self.pretrained.parameters() if weight.requires_grad), config.seed)
        self.optimizer = self._optimizer()
        self.writes = Writes(self._device)
        self._break_even = self._attention_break_even()
        if self._adapter:
            self._adapter.hold_matrices(ranks.gather)
        if ranks.is_leader:
            self._snapshot().untrained_tensors()  # read now, before anything can happen to the model's files

    @property
    def precision(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    def _load(self, entropies: bool = False, values: bool = False) -> Policy:
        if self.ranks.count > 1:
            pretrained = load_pretrained(self._original, "auto")
        else:
            dtype = self._dtype if self._config.lora.rank else torch.float32  # frozen weights need no master
            pretrained = load_pretrained(self._original, dtype, self._device)
        temperature = 1.0 if self._algorithm.is_supervised else self._config.rollout.temperature
        chunk = self._config.train.logits_chunk_tokens
        model = CausalModel(pretrained)
        freeze_towers(model, self._config.images)
        if model.longrope.is_long(context_tokens(self._config, self._original)):
            model.always_runs_long_pass = self.ranks.count > 1
        # vLLM takes the long frequencies for every sequence, if any could be long.
        vllm_tokens = vllm_context(self._config, self._original, self._device.type == "cuda")
        model.longrope.all_long = model.longrope.is_long(vllm_tokens or 0)
        return Policy(model, temperature, chunk, entropies, values)

    def _prepare(self, policy: Policy) -> list[str]:
        if self.ranks.count > 1:
            shard(policy, self._device, self._dtype, self.ranks.count)
        if not self._adapter:
            merge_starting_adapter(policy.model.pretrained, self._original, self._dtype)
        policy.report_progress(self._on_progress)
        prepare_vision(policy, self._config, self._original, self._device, self._dtype, self.forward)
        return kernels.choose_kernels(policy, self._config, self._device, self._dtype, self.forward)

    def _optimizer(self) -> torch.optim.Optimizer:
        train, own = self._config.train, dict(self._trained)
        heads = [own.pop("value_head")] if self._algorithm.has_values else []
        groups = [
            {"params": list(own.values()), "peak_lr": train.lr},
            {"params": heads, "peak_lr": self._algorithm.value_lr},
        ]
        optimizer = torch.optim.AdamW(
            groups, train.lr, train.betas, train.eps, train.weight_decay, fused=True
        )
        # Made now and kept, so that memory is taken at the start and every step updates every weight.
        for weight in self._trained.values():
            weight.grad = torch.zeros_like(weight)
            optimizer.state[weight] = {
                "step": torch.zeros((), device=self._device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        return optimizer

    def _attention_break_even(self) -> float:
        layers = self.policy.model.attention_shapes  # not the config's, which may differ by layer
        if not self.policy.model.packs or not layers:
            return USUAL_BREAK_EVEN
        width = sum(layer.heads * layer.key_size for layer in layers) // len(layers)
        chosen = getattr(self.pretrained.config.get_text_config(), "num_experts_per_tok", None)
        # Experts' weights are stacked along a first dimension, and a token uses only a few of them.
        parameters = sum(
            weight.numel() * chosen // len(weight) if chosen and weight.dim() == 3 else weight.numel()
            for weight in self.pretrained.parameters()
        )
        return attention_break_even(parameters, len(layers), width)

    def step(self, batch: Sequence[Group], step: int = 1, lr_share: float = 1.0) -> Metrics:
        if not batch:
            return {"trained_tokens": 0, "skipped_updates": self._config.train.minibatches}
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_share
        answers = self.advantages(batch)
        is_scored = all(TEACHER_LOGPROBS in trained.answer.raw_arrays for trained in answers)
        if self._algorithm.teacher_weight and not is_scored:
            log.warning(f"the batch of step {step} was made before the run had a teacher, so none scored it")
        parts = minibatches(answers, self._config.train.minibatches)
        plans = [self.plan(part, step) for part in parts]
        self._run_proximal_passes(plans)
        health, losses, norms = Health(self._device, self.policy.model.routers), list[float](), []
        for part, plan in zip(parts, plans, strict=True):
            losses.append(self._accumulate(plan, self._loss.denominator(part), health, first=not losses))
            norms.append(self._update(losses[-1]))
            if plan:  # with nothing to run, an update says nothing about the weights
                self.skipped.note(step, skipped=not math.isfinite(norms[-1]))
        finite = [norm for norm in norms if math.isfinite(norm)]
        figures = health.report(self.ranks) | {
            "loss": sum(losses) / len(losses),
            "grad_norm": statistics.fmean(finite) if finite else math.nan,
            "skipped_updates": len(norms) - len(finite),
            "lr": self._config.train.lr * lr_share,
        }
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}

    def require_sound(self, version: int, with_optimizer: bool) -> None:
        """Raises on every rank if the weights may not be written."""
        weight = largest(self._trained.values())
        merged = self._adapter.largest_update(weight) if self._adapter else 0.0
        states = self.optimizer.state.values() if with_optimizer else ()
        moment = largest(state[name] for state in states for name in ("exp_avg", "exp_avg_sq"))
        faults = {
            "are not finite": not math.isfinite(weight),
            f"are too large for {self.precision}": max(weight, merged) > torch.finfo(self._dtype).max,
            "give logprobs that are not finite": self._gives_nan(),
            "have an optimizer state that is not finite": not math.isfinite(moment),
        }
        for fault, ranks_with_it in zip(faults, self.ranks.sum(list(faults.values())), strict=True):
            if ranks_with_it:
                raise Divergence(version, f"the weights after step {version} {fault}.")

    @torch.no_grad()
    def _gives_nan(self) -> bool:
        """Finite weights may still overflow in a pass. Minus infinity is only a masked token."""
        probe = dummy_tokens(_PROBE_TOKENS, self.policy.model.ordinary_ids(_PROBE_TOKENS), self._device)
        logprobs_N = self.forward(probe).logprobs_N
        drop_gathered_weights(self.policy)
        return bool(logprobs_N.isnan().any())

    def plan(self, answers: Sequence[TrainingAnswer], step: int = 1) -> Plan:
        """This rank's micro-batches. Answers with no gradient are left out, but count in the denominator."""
        wanted = [answer for answer in answers if answer.advantage or not self._loss.needs_an_advantage]
        packed = assign_to_ranks(wanted, self._token_budget, self.ranks.count, self._break_even)
        return [Tokens(micro_batch, self._device, step) for micro_batch in packed[self.ranks.rank]]

    def forward(self, tokens: Tokens, policy: Policy | None = None) -> Outputs:
        with torch.autocast(self._device.type, self._dtype, self._autocasts, cache_enabled=False):
            outputs: Outputs = (policy or self.policy)(tokens)
        return outputs

    @torch.no_grad()
    def _run_proximal_passes(self, plans: list[Plan]) -> None:
        """Before any update, compute the proximal logprobs, the values and the reference's logprobs."""
        algorithm, batch = self._algorithm, [tokens for plan in plans for tokens in plan]
        if algorithm.has_values or algorithm.recomputes:
            # The first minibatch runs on the weights before the step, so its own forward pass will do.
            for tokens in batch[0 if algorithm.has_values else len(plans[0]) :]:
                tokens.before_N, _, tokens.values_N, _ = self.forward(tokens)
            drop_gathered_weights(self.policy)
        if algorithm.has_values:
            estimate_advantages(plans, algorithm, self.ranks)
        if algorithm.kl_penalty:
            as_at_the_start = self._adapter.as_at_the_start() if self._adapter else nullcontext()
            with as_at_the_start, self.policy.model.routers.without_replay():
                for tokens in batch:
                    tokens.reference_N = self.forward(tokens, self._reference).whole_logprobs_N
            drop_gathered_weights(self._reference or self.policy)

    def _accumulate(self, plan: Plan, denominator: int, health: Health, first: bool) -> float:
        """Leave a minibatch's gradient on the weights, and return its loss."""
        self.optimizer.zero_grad(set_to_none=False)
        if self._loss.needs_whole_answers:
            self._loss.prepare_pieces(self._score_pieces(plan, first), self.ranks)
        total = torch.zeros((), device=self._device)
        for tokens in plan:
            outputs = self.forward(tokens)
            if first:
                tokens.before_N = outputs.logprobs_N.detach()
            numerator, figures = self._loss(outputs, tokens)
            loss = numerator * (0.0 if tokens.is_filler else 1 / denominator)
            (loss * self.ranks.count).backward()  # FSDP averages over the ranks
            total += loss.detach()
            health.add(tokens, figures)
        return self.ranks.sum([total.item()])[0]

    @torch.no_grad()
    def _score_pieces(self, plan: Plan, first: bool) -> list[tuple[Tokens, torch.Tensor]]:
        """Each piece, with its current logprobs. All ranks run each round in which any has a piece."""
        scored = []
        for tokens, pieces in zip(plan, self.ranks.sum([bool(tokens.piece) for tokens in plan]), strict=True):
            if pieces:
                logprobs_N = self.forward(tokens).logprobs_N
                if first:
                    tokens.before_N = logprobs_N
                if tokens.piece:
                    scored.append((tokens, logprobs_N))
        drop_gathered_weights(self.policy)
        return scored

    def reserve_memory(self, context: int) -> None:
        """Run the largest micro-batch once. CUDA's allocator keeps that memory from a generator beside us."""
        size = max(self._token_budget, context)
        largest = [dummy_tokens(size, self.policy.model.ordinary_ids(context), self._device)]
        fill_with_images(largest[0], self.policy.model, self._config.images.max_pixels)
        if self.policy.head.expects_top_p:
            vocabulary = len(self.pretrained.get_output_embeddings().weight)
            largest[0].nucleus_sizes_N = torch.full(largest[0].ids_N.shape, vocabulary)
        try:
            self._run_proximal_passes([largest])
            self._accumulate(largest, context, Health(self._device), first=True)
        except torch.OutOfMemoryError:
            keeps_all = self._config.train.activation_checkpointing is False
            raise UserError(
                f"the trainer's GPU cannot hold a micro-batch of {size} tokens. "
                "Lower train.micro_batch_tokens or rollout.max_new_tokens"
                + (", or set train.activation_checkpointing to true." if keeps_all else ".")
            ) from None

    def publish(self, target: Path, version: int) -> str | None:
        """Every rank takes part. Rank 0 writes, and gets the checksum."""
        return self.writes.run(partial(publish, self._snapshot(), target, version))

    def write_final(self, target: Path) -> None:
        write_final(self._snapshot(), target)

    def save(self, target: Path, step: int) -> str | None:
        """Every rank writes its part. Rank 0 gets the checksum."""
        state = checkpoints.state_of(self._trained, self.optimizer)
        return self.writes.run(partial(checkpoints.write, state, target, step, self.ranks))

    def restore(self, source: Path) -> None:
        checkpoints.restore(self._trained, self.optimizer, source, self.ranks)

    def _snapshot(self) -> Snapshot:
        ranks = self.ranks
        return Snapshot(
            self.pretrained, self.base, self._dtype, ranks.count, ranks.is_leader, self._adapter, ranks.gather
        )

    def _update(self, loss: float) -> float:
        """Returns the gradient's norm. If that or the loss is not finite, the weights stay as they are."""
        if not math.isfinite(loss):
            return math.nan
        max_norm = self._config.train.max_grad_norm
        norm = whole(torch.nn.utils.clip_grad_norm_(self._trained.values(), max_norm)).item()
        if math.isfinite(norm):
            self.writes.before_update()
            self.optimizer.step()
        return norm
