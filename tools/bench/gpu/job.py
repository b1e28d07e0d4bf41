"""What a piece is given: the sizes to work at, and a report to fill in."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Shape(NamedTuple):
    model: dict[str, int]
    recipe: list[str]  # changes to math-1.5b
    prompt_tokens: int
    batches: list[tuple[int, int]]  # the trainer's: answers, and the tokens of the longest
    decoding: list[tuple[int, int]]  # answers at once, and the tokens that each has already
    run_tokens: int  # of an answer in a whole run
    run_groups: int


SHAPES = {
    "1.5b": Shape(
        model={
            "vocab_size": 151936,
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "num_hidden_layers": 28,
            "num_attention_heads": 12,
            "num_key_value_heads": 2,
        },
        # One GPU holds all of Adam's state, which the recipe's ranks share, and so has less for activations.
        recipe=["train.activation_checkpointing=true"],
        prompt_tokens=150,
        batches=[(16, 8000), (4, 27648)],
        decoding=[(1, 150), (64, 150), (256, 150), (64, 4096)],
        run_tokens=256,
        run_groups=8,
    ),
    "tiny": Shape(
        model={
            "vocab_size": 512,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        recipe=["rollout.max_new_tokens=432", "train={micro_batch_tokens: 512, logits_chunk_tokens: 128}"],
        prompt_tokens=16,
        batches=[(16, 120), (4, 432)],
        decoding=[(1, 16), (16, 64)],
        run_tokens=16,
        run_groups=2,
    ),
}


class Job(NamedTuple):
    shape_name: str
    work: str
    on_gpu: bool
    peak_tflops: float | None

    @property
    def shape(self) -> Shape:
        return SHAPES[self.shape_name]


class Report:
    """It is saved at each change, so a piece that fails or runs out of time keeps what it has measured."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._figures: dict[str, Any] = {}
        self._skipped: dict[str, str] = {}

    def add(self, name: str, figures: Any) -> None:
        self._figures[name] = figures
        self._save()

    def skip(self, what: str, why: str) -> None:
        self._skipped[what] = why
        self._save()

    def _save(self) -> None:
        write_json(self._path, {"figures": self._figures, "skipped": self._skipped})


def write_json(path: Path, content: object) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"error: {problem}")
