"""How long a GPU takes. All of the simulation's assumptions are here."""

import heapq
import math
import random
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Job:
    """R1-Distill-Qwen-1.5B on H800s. The two efficiencies are fitted; see `calibrate`."""

    batch_size: int = 64
    group_size: int = 16
    longest: int = 8192
    median: int = 5000
    sigma: float = 0.8  # of log length, half of its variance between tasks and half within one
    parameters: float = 1.78e9
    cache_bytes_per_token: int = 28 * 2 * 256 * 2
    attention_flops_per_pair: int = 28 * 4 * 1536
    peak_flops: float = 989e12
    peak_bytes_per_s: float = 3.35e12
    cache_tokens: int = 2_200_000
    swap_s: float = 2.0
    step_overhead_s: float = 3.0  # publishing; for a synchronous system, resharding between its phases
    train_efficiency: float = 0.4
    decode_efficiency: float = 0.3
    # What our own mechanisms cost. The synchronous system pays none of it.
    prompt_tokens: int = 200  # that an answer's host prefills again, when it is not the owner
    hop_s: float = 0.02  # one event, from a generator to the controller or back
    borrowed_cache_tokens: int = 560_000  # in the 16 GB that the trainer's 58 GB and the weights leave
    start_generator_s: float = 120.0
    restart_trainer_s: float = 120.0  # a checkpoint, new processes, loading and compiling

    def lengths(self, position: int, epoch: int = 0) -> list[int]:
        """`epoch` gives other answers to the same task."""
        rng, half = random.Random(position), self.sigma / math.sqrt(2)
        typical = rng.lognormvariate(math.log(self.median), half)
        rng = random.Random(f"{position}/{epoch}") if epoch else rng
        return [
            min(1 + int(typical * rng.lognormvariate(0, half)), self.longest) for _ in range(self.group_size)
        ]

    @property
    def max_concurrent(self) -> int:
        return min(256, 2 * self.cache_tokens // self.longest)  # answers are half grown on average

    def forward_s(self, length: float) -> float:
        flops = length * (2 * self.parameters + self.attention_flops_per_pair * length / 2)
        return flops / (self.peak_flops * self.train_efficiency)

    def train_s(self, lengths: list[int], gpus: int) -> float:
        """Four forward passes' work: the proximal one, the forward, and the backward as two."""
        return 4 * sum(map(self.forward_s, lengths)) / gpus + self.step_overhead_s


def larger_model(job: Job) -> Job:
    """Qwen2.5-7B with shorter answers, so that reading the weights takes most of a round."""
    sizes = {"cache_bytes_per_token": 28 * 2 * 512 * 2, "attention_flops_per_pair": 28 * 4 * 3584}
    return replace(
        job, parameters=7.6e9, cache_tokens=1_000_000, median=1500, longest=16_384, batch_size=96, **sizes
    )


class Engine:
    """One GPU. Each round of decoding reads the weights and every cache, and adds a token to every answer."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._clock = self._rounds = self._starts = self.sampled_tokens = 0.0
        self._answers: list[tuple[float, float, Any]] = []  # the rounds at which each ends and began

    def add(self, now: float, lengths: list[int], label: Any) -> None:
        self._catch_up(now)
        for length in lengths:
            heapq.heappush(self._answers, (self._rounds + length, self._rounds, label))
            self._starts += self._rounds

    def take_over(self, now: float, length: int, sampled: float, prefilled: float, label: Any) -> None:
        """An answer that has `sampled` tokens already. All decoding waits for the prefill."""
        self._catch_up(now)
        self._clock += self._job.forward_s(prefilled)
        heapq.heappush(self._answers, (self._rounds + length - sampled, self._rounds - sampled, label))
        self._starts += self._rounds - sampled

    def remove(self, now: float, label: Any) -> None:
        self._catch_up(now)
        self._answers = sorted(answer for answer in self._answers if answer[2] != label)
        self._starts = sum(start for _, start, _ in self._answers)

    def rounds(self, now: float) -> float:
        self._catch_up(now)
        return self._rounds

    def swap(self, now: float) -> float:
        """When decoding goes on, with every cache recomputed."""
        self._catch_up(now)
        self._clock += self._job.swap_s + sum(
            self._job.forward_s(self._rounds - start) for _, start, _ in self._answers
        )
        return self._clock

    def next_end(self) -> float:
        if not self._answers:
            return math.inf
        rounds, (first_s, growth_s) = max(self._answers[0][0] - self._rounds, 0), self._round_s()
        return self._clock + rounds * (first_s + growth_s * rounds / 2)

    def pop(self, now: float) -> Any:
        self._catch_up(now)
        _, start, label = heapq.heappop(self._answers)
        self._starts -= start
        return label

    def _round_s(self) -> tuple[float, float]:
        """The next round's time, and how much longer each takes than the one before."""
        job, count = self._job, len(self._answers)
        speed, cached = job.peak_bytes_per_s * job.decode_efficiency, count * self._rounds - self._starts
        arithmetic_s = count * job.forward_s(1)
        first_s = (2 * job.parameters + cached * job.cache_bytes_per_token) / speed + arithmetic_s
        return first_s, count * job.cache_bytes_per_token / speed

    def _catch_up(self, now: float) -> None:
        if now > self._clock and self._answers:
            first_s, growth_s = self._round_s()
            rounds = (math.sqrt(first_s**2 + 2 * growth_s * (now - self._clock)) - first_s) / growth_s
            self._rounds += rounds
            self.sampled_tokens += rounds * len(self._answers)
        self._clock = max(now, self._clock)
