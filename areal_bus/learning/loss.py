"""Every algorithm's loss, from shared parts: a ratio and clip, a correction for lag, a way to average."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from areal_bus import users_code
from areal_bus.config.algorithm import Algorithm, Ratio
from areal_bus.config.teacher import TEACHER_LOGPROBS
from areal_bus.errors import UserError
from areal_bus.learning.advantages import TrainingAnswer
from areal_bus.learning.pieces import join_pieces
from areal_bus.learning.policy import Outputs
from areal_bus.learning.ranks import Ranks
from areal_bus.learning.tokens import PolicyLoss, SampledTokens, Tokens
from areal_bus.learning.values import value_loss


@dataclass(frozen=True)
class Terms:
    """What a loss is given, a user's own too: one entry for each sampled token. The names are public."""

    logprobs: Tensor
    proximal_logprobs: Tensor
    behaviour_logprobs: Tensor
    ratio: Tensor
    low: Tensor
    high: Tensor
    advantage: Tensor
    lag: Tensor
    answer: Tensor


def ppo(terms: Terms) -> Tensor:
    clipped = terms.ratio.clamp(terms.low, terms.high)
    return -torch.minimum(terms.ratio * terms.advantage, clipped * terms.advantage)


def cispo(terms: Terms) -> Tensor:
    return -terms.ratio.clamp(terms.low, terms.high).detach() * terms.advantage * terms.logprobs


def sft(terms: Terms) -> Tensor:
    return -terms.logprobs


_BUILT_IN = {"ppo": ppo, "cispo": cispo, "sft": sft}
_LOWEST_TEACHER_LOGPROB = -100.0  # a token that the teacher rules out would make the advantage infinite


def _users_loss(name: str) -> Callable[[Terms], Tensor]:
    function = users_code.load_strictly(name, "algorithm.loss")
    # Copies, since it may write in place: terms share memory, and are read again after it.
    return lambda terms: function(Terms(**{key: term.clone() for key, term in vars(terms).items()}))


class Loss:
    def __init__(self, algorithm: Algorithm, longest_answer: int) -> None:
        self._algorithm, self._longest = algorithm, longest_answer
        self._surrogate = _BUILT_IN.get(algorithm.loss) or _users_loss(algorithm.loss)

    @property
    def needs_an_advantage(self) -> bool:
        """Whether an answer whose advantage is 0 has no gradient, and so can be skipped."""
        algorithm = self._algorithm
        other_terms = algorithm.entropy_bonus or algorithm.kl_penalty or algorithm.has_values
        return algorithm.loss in ("ppo", "cispo") and not (other_terms or algorithm.teacher_weight)

    @property
    def needs_whole_answers(self) -> bool:
        """Whether a token's loss may depend on the other tokens of its answer."""
        algorithm = self._algorithm
        per_token = algorithm.ratio == algorithm.weight_per == "token" and algorithm.correction != "tapered"
        return algorithm.loss not in _BUILT_IN or not per_token

    def denominator(self, minibatch: Sequence[TrainingAnswer]) -> int:
        """Over all ranks and micro-batches, so that the gradient depends on neither."""
        if self._algorithm.average == "token":
            return sum(training_answer.answer.sampled_versions.size for training_answer in minibatch)
        return len(minibatch) * (self._longest if self._algorithm.average == "constant" else 1)

    def __call__(self, outputs: Outputs, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """The micro-batch's part of the numerator, and per-token figures to report."""
        algorithm, logprobs_N = self._algorithm, outputs.logprobs_N
        if known := tokens.policy_loss:
            loss_N = known.loss_N + known.gradient_N * (logprobs_N - logprobs_N.detach())
            clipped_N = known.clipped_N
        else:
            loss_N, clipped_N = self._policy_loss(logprobs_N, tokens)
        figures = {} if algorithm.is_supervised else {"clip_share": clipped_N}
        if (teacher_N := self._teacher_logprobs(tokens)) is not None:
            figures["teacher_kl"] = logprobs_N.detach() - teacher_N
        if outputs.entropies_N is not None:
            loss_N = loss_N - algorithm.entropy_bonus * outputs.entropies_N
        if tokens.reference_N is not None:
            distance_N = tokens.reference_N - outputs.whole_logprobs_N
            figures["kl"] = distance_N.expm1() - distance_N
            loss_N = loss_N + algorithm.kl_penalty * figures["kl"]
        if outputs.values_N is not None:
            figures["value_loss"] = value_loss(outputs.values_N, tokens, algorithm.value_clip)
            loss_N = loss_N + algorithm.value_weight * figures["value_loss"]
        return (loss_N / tokens.lengths_N if algorithm.average == "answer" else loss_N).sum(), figures

    def prepare_pieces(self, pieces: Sequence[tuple[Tokens, Tensor]], ranks: Ranks) -> None:
        """From each piece's current logprobs, compute its whole answer's policy loss and hand it its part.

        By the chain rule, the pieces' backward passes then add up to that of the whole answer.
        """
        rows = []
        for tokens, logprobs_N in pieces:
            before = [] if tokens.before_N is None else [tokens.before_N]
            rows.append((tokens, torch.stack([logprobs_N, tokens.advantages_N, *before])))
        for answer, rows_RN, places in join_pieces(rows, ranks):
            whole = SampledTokens([answer], rows_RN.device, places[0][0].step)
            logprobs_N, whole.advantages_N = rows_RN[0].clone().requires_grad_(), rows_RN[1]
            whole.before_N = rows_RN[2] if len(rows_RN) > 2 else None
            loss_N, clipped_N = self._policy_loss(logprobs_N, whole)
            (gradient_N,) = torch.autograd.grad(loss_N.sum(), logprobs_N)
            for tokens, place in places:
                tokens.policy_loss = PolicyLoss(loss_N.detach()[place], gradient_N[place], clipped_N[place])

    def _policy_loss(self, logprobs_N: Tensor, tokens: SampledTokens) -> tuple[Tensor, Tensor]:
        """Each token's weighted surrogate, and whether it was clipped."""
        terms = self._terms(logprobs_N, tokens)
        surrogate_N = self._surrogate(terms)
        if not isinstance(surrogate_N, Tensor) or surrogate_N.shape != terms.logprobs.shape:
            raise UserError(
                "algorithm.loss must return a tensor with one loss for each token, not their mean."
            )
        if not surrogate_N.requires_grad:
            raise UserError("algorithm.loss has no gradient. Compute it from the logprobs or the ratio.")
        above, below = terms.ratio > terms.high, terms.ratio < terms.low
        if self._algorithm.loss == "ppo":  # PPO clips only on the side that would improve the objective
            above, below = above & (terms.advantage > 0), below & (terms.advantage < 0)
        return self._weight(terms, tokens) * surrogate_N, above | below

    def _terms(self, logprobs_N: Tensor, tokens: SampledTokens) -> Terms:
        algorithm, behaviour_N, lags_N = self._algorithm, tokens.behaviour_N, tokens.lags_N
        if algorithm.correction == "naive":
            proximal_N = behaviour_N
        elif algorithm.proximal == "interpolate":
            # The proximal version lies `lag` steps after the behaviour's, and one before the next.
            proximal_N = behaviour_N.lerp(logprobs_N.detach(), lags_N / (lags_N + 1))
        else:
            assert tokens.before_N is not None
            proximal_N = tokens.before_N
        # An answer's ratio keeps its value, but each token takes only its own part of the gradient, as in
        # GSPO-token. Otherwise the tokens' weights and advantages would be averaged away.
        own_N = (logprobs_N - logprobs_N.detach()) * (tokens.lengths_N if algorithm.ratio == "answer" else 1)
        ratio_N = _ratio(logprobs_N.detach() - proximal_N, algorithm.ratio, tokens) * own_N.exp()
        clip_scale_N = (algorithm.clip_decay**lags_N).clamp(min=algorithm.clip_floor)
        advantage_N = algorithm.reward_weight * tokens.advantages_N
        if (teacher_N := self._teacher_logprobs(tokens)) is not None:
            # Its policy gradient is that of each token's reverse KL divergence.
            advantage_N = advantage_N + algorithm.teacher_weight * (teacher_N - proximal_N)
        return Terms(
            logprobs=logprobs_N,
            proximal_logprobs=proximal_N,
            behaviour_logprobs=behaviour_N,
            ratio=ratio_N,
            low=1 - algorithm.clip * clip_scale_N,
            high=1 + (algorithm.clip_high or algorithm.clip) * clip_scale_N,
            advantage=advantage_N,
            lag=lags_N,
            answer=tokens.answers_N,
        )

    def _teacher_logprobs(self, tokens: SampledTokens) -> Tensor | None:
        """A batch that was made before a resume added the teacher has none."""
        is_scored = any(TEACHER_LOGPROBS in answer.answer.raw_arrays for answer in tokens.answers)
        if not (self._algorithm.teacher_weight and is_scored):
            return None
        return tokens.array_N(TEACHER_LOGPROBS).clamp(min=_LOWEST_TEACHER_LOGPROB)

    def _weight(self, terms: Terms, tokens: SampledTokens) -> Tensor:
        algorithm, log_weight_N = self._algorithm, terms.proximal_logprobs - terms.behaviour_logprobs
        if algorithm.correction == "tapered":
            # As in TOPR: a good answer is worth learning however old it is, and a bad one that has become
            # unlikely needs no more pushing down. Per token, that would go on pushing down its sound tokens.
            return _ratio(log_weight_N, "answer", tokens).clamp(max=1).masked_fill(terms.advantage > 0, 1)
        weight_N = _ratio(log_weight_N, algorithm.weight_per, tokens)
        if limit := algorithm.weight_mask:
            weight_N = weight_N.masked_fill((weight_N > limit) | (weight_N < 1 / limit), 0)
        return weight_N.clamp(max=algorithm.weight_cap) if algorithm.weight_cap else weight_N


def _ratio(log_ratio_N: Tensor, per: Ratio, tokens: SampledTokens) -> Tensor:
    if per == "token":
        return log_ratio_N.exp()
    sums_N = tokens.answer_sums(log_ratio_N)
    # A long answer's product overflows easily, and even a clipped infinity has no finite gradient.
    return (sums_N / tokens.lengths_N if per == "answer_mean" else sums_N).clamp(max=20).exp()
