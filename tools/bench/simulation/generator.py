"""One simulated generator: its GPU, the answers that wait for that, and what its heartbeats say."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tools.bench.simulation.hardware import Engine, Job


@dataclass
class Answer:
    name: str
    length: int
    sampled: float = 0.0  # when it last left an engine
    prompt_tokens: int = 0  # that its next host has to prefill
    host: "Generator | None" = None


class Generator(Mapping[str, int]):
    """As a mapping it is `Heartbeat.lengths`, worked out only when the schedule looks at it."""

    def __init__(self, name: str, job: Job) -> None:
        self.name, self.engine, self.due = name, Engine(job), 0.0
        self.answer_s = 0.0
        self._slots = job.max_concurrent
        self._began: dict[str, float] = {}  # the round at which each running answer had no tokens
        self._answers: dict[str, Answer] = {}
        self._queue: dict[str, Answer] = {}
        self._counted_at = self._heard_rounds = 0.0

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __getitem__(self, name: str) -> int:
        if name in self._began:
            return max(int(self._heard_rounds - self._began[name]), 0)
        return int(self._queue[name].sampled)

    def __iter__(self) -> Iterator[str]:
        return iter(self._answers)

    def __len__(self) -> int:
        return len(self._answers)

    def heartbeat(self, now: float) -> tuple[int, float]:
        self._count(now)
        self._heard_rounds = self.engine.rounds(now)
        return int(self.engine.sampled_tokens), self.answer_s

    def add(self, now: float, answer: Answer) -> None:
        self._count(now)
        answer.host, self._answers[answer.name], self._queue[answer.name] = self, answer, answer
        self._fill(now)

    def remove(self, now: float, answer: Answer) -> None:
        if not self._queue.pop(answer.name, None):
            answer.sampled = min(self.engine.rounds(now) - self._began.pop(answer.name), answer.length)
            self.engine.remove(now, answer.name)
        self._forget(now, answer)

    def pop(self, now: float) -> Answer:
        answer = self._answers[self.engine.pop(now)]
        answer.sampled = answer.length
        del self._began[answer.name]
        self._forget(now, answer)
        return answer

    def _forget(self, now: float, answer: Answer) -> None:
        self._count(now)
        answer.host = None
        del self._answers[answer.name]
        self._fill(now)

    def _fill(self, now: float) -> None:
        while self._queue and len(self._began) < self._slots:
            answer = self._queue.pop(next(iter(self._queue)))
            prefilled = answer.prompt_tokens + answer.sampled
            self.engine.take_over(now, answer.length, answer.sampled, prefilled, answer.name)
            self._began[answer.name] = self.engine.rounds(now) - answer.sampled

    def _count(self, now: float) -> None:
        self.answer_s += (now - self._counted_at) * len(self._answers)
        self._counted_at = now
