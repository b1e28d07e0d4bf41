"""The shipped recipes' models, and the micro-batches that they are modelled on."""

from typing import Any, NamedTuple


class Workload(NamedTuple):
    """One micro-batch: groups of answers of one length, which share their prompt."""

    prompt_tokens: int
    answer_tokens: int
    answers: int
    groups: int

    @property
    def tokens(self) -> int:
        return self.groups * (self.prompt_tokens + self.answers * (self.answer_tokens - 1))

    @property
    def attended_pairs(self) -> float:
        prompt, answer = self.prompt_tokens, self.answer_tokens - 1
        return self.groups * (prompt**2 / 2 + self.answers * answer * (prompt + answer / 2))

    def __str__(self) -> str:
        return f"{self.groups} x ({self.prompt_tokens} + {self.answers} x {self.answer_tokens})"


class Recipe(NamedTuple):
    shape: dict[str, Any]
    ranks: int
    workloads: list[Workload]


def qwen2(vocabulary: int, width: int, inner: int, layers: int, heads: tuple[int, int], tied: bool) -> Any:
    return {
        "model_type": "qwen2",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
    }


QWEN3_30B_A3B = qwen2(151936, 2048, 6144, 48, (32, 4), False) | {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
_TYPICAL_AND_LONGEST = [Workload(150, 7000, 4, 1), Workload(1024, 27648, 1, 1)]
RECIPES = {
    "gsm8k-1gpu": Recipe(qwen2(151936, 896, 4864, 24, (14, 2), True), 1, [Workload(100, 280, 8, 3)]),
    "gsm8k-8gpu": Recipe(qwen2(151936, 1536, 8960, 28, (12, 2), True), 2, [Workload(100, 280, 8, 7)]),
    "math-1.5b": Recipe(qwen2(151936, 1536, 8960, 28, (12, 2), False), 32, _TYPICAL_AND_LONGEST),
    "math-7b": Recipe(qwen2(152064, 3584, 18944, 28, (28, 4), False), 48, _TYPICAL_AND_LONGEST),
    "code-14b": Recipe(qwen2(152064, 5120, 13824, 48, (40, 8), False), 64, _TYPICAL_AND_LONGEST),
    "math-30b-a3b": Recipe(QWEN3_30B_A3B, 16, [Workload(150, 7000, 4, 1), Workload(1024, 15873, 2, 1)]),
}
