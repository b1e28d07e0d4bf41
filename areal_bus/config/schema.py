"""Every setting. Its docstring is printed by `areal-bus init` and in docs/configuration.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from areal_bus import extensions
from areal_bus.config.algorithm import AlgorithmConfig
from areal_bus.config.base import Arguments, Beta, Count, Proportion, Section, Sources, Text, Whole, one_of
from areal_bus.config.cluster import ClusterConfig
from areal_bus.config.data import DataConfig as DataConfig
from areal_bus.config.experts import ExpertsConfig
from areal_bus.config.images import ImagesConfig
from areal_bus.config.reward import RewardConfig as RewardConfig
from areal_bus.config.rollout import RolloutConfig
from areal_bus.config.sampling import refuse_adaptive_sampling
from areal_bus.config.source_configs import WithSources
from areal_bus.config.teacher import TeacherConfig
from areal_bus.records import BYTES_PER_TOKEN, FLOAT32, Precision

MAX_GROUP_BYTES = 60 << 20  # a group travels as one event
# Settings that only the controller reads, so it may restart with new values while its workers keep running.
CONTROLLER_ONLY = (
    *("data.train", "data.eval", "staleness.", "buffer.", "keep.", "cluster.", "recovery.", "track."),
    *("eval.every", "train.steps", "train.batch_size", "generator.workers", "reward.workers"),
    *("teacher.workers", "generator.long_answer_tokens"),
)
Stragglers = Literal["wait", "drop", "keep"]


class EvalConfig(Section):
    every: Count | None = 10
    """Steps between evaluations. The first and the final weights are always evaluated."""
    samples: Count = 1
    """Answers to sample for each held-out task: the k of avg@k and pass@k."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature in evaluations. 0 is greedy, and `null` uses `rollout.temperature`."""
    top_p: Proportion = 1.0
    """Top-p (nucleus) sampling in evaluations. 1 samples from all tokens."""
    max_new_tokens: Count | None = None
    """The most tokens in an evaluation's answer. `null` uses `rollout.max_new_tokens`."""


class SandboxConfig(Section):
    kind: Literal["auto", "landlock", "bubblewrap", "none"] = "auto"
    """What confines the programs that the model writes: `landlock`, `bubblewrap`, or `auto` for the first
    that works here. `none` lets them do anything that you can."""
    timeout_s: PositiveFloat = 10.0
    """CPU seconds for one run of a program. It is also killed after twice as long in wall-clock time."""
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    """The most memory (address space) that a program may use, in MB."""
    output_mb: PositiveFloat = 16.0
    """The most that a program may print, in MB."""


class StalenessConfig(Section):
    max: Whole | None = 2
    """The most lag allowed (the AReaL paper's eta). A token's lag is the number of steps finished between
    sampling it and training on it. 0 is synchronous training, and `null` sets no bound."""
    stragglers: Stragglers = "wait"
    """If a slow group would exceed that lag: `wait` for it, `drop` it, or `keep` it and train on it late."""


class BufferConfig(Section):
    size: Count | None = None
    """The most groups that may be in generation or waiting for training. `null` is `staleness.max` + 1
    batches, or 16 batches if lag has no bound."""
    max_consecutive_drops: Count = 200
    """The run fails once this many groups in a row have been dropped instead of trained on."""
    memory_mb: Count = 256
    """The most memory, in MB, that the controller gives to answers that wait for a grader or for the disk.
    When that is full, generators hold theirs back. Groups that wait for a step are kept on disk."""


class GeneratorConfig(Section):
    engine: Annotated[str, one_of("auto", *extensions.names("engine"))] = "auto"
    """The inference engine. `auto` uses `vllm` on a GPU if it is installed, and `torch` otherwise."""
    workers: Count | None = None
    """Generator processes to start. `null` fills the GPUs that do not train, and starts at least one."""
    tensor_parallel: Count = 1
    """GPUs that each generator spreads its model over. More than one needs vLLM."""
    max_concurrent: Count = 256
    """The most answers that one generator samples at once. While others sample some of its answers, it may
    run up to twice as many episodes."""
    swap: Literal["recompute", "keep_cache", "drain"] = "recompute"
    """What happens to unfinished answers when new weights arrive. `recompute` rebuilds their KV caches with
    the new weights, `keep_cache` goes on with the old caches, and `drain` lets them finish first."""
    save_tokens: bool = True
    """Whether to send each unfinished answer's new tokens to the controller with every heartbeat, so that
    another generator can continue them if this one dies or leaves."""
    long_answer_tokens: Count | None = 1024
    """While answers average at least this many tokens, the longest tasks start first, a group may be spread
    over generators, and answers move from slow generators to fast ones. `null` does none of these."""
    int8: bool = False
    """Whether the torch engine computes in int8, on a CPU. The behaviour weight corrects for the error."""
    gpu_memory: Proportion = 0.9
    """The share of a GPU's free memory that the engine takes. A trainer on the same GPU allocates first."""
    prefix_cache_gb: NonNegativeFloat | None = None
    """The most memory in which the torch engine keeps finished turns' KV caches for later turns. `null` is 4
    on a CPU, and on a GPU what running answers leave of `gpu_memory`. 0 keeps none."""
    vllm: Arguments = Field(default_factory=dict)
    """More arguments for vLLM, such as `{enforce_eager: true}`. Any that would break training is refused."""


class LoraConfig(Section):
    rank: Count | None = None
    """The rank of the LoRA adapters to train, with the model frozen. `null` trains all its weights."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. `null` is twice the rank."""
    targets: Sources | None = None
    """The linear layers to adapt, such as `[q_proj, v_proj]`. `null` adapts all but the output head and,
    unless `images.train_tower` is set, the towers. Routed experts are never adapted."""
    publish: Literal["merged", "adapter"] = "merged"
    """What each version in `weights/` holds: the whole model with the adapter `merged` in, or only the peft
    `adapter`, which is far smaller. `final/` holds both either way."""

    @model_validator(mode="after")
    def _require_a_rank(self) -> Self:
        if not self.rank and (self.alpha or self.targets):
            raise ValueError("lora.alpha and lora.targets need lora.rank")
        if not self.rank and self.publish == "adapter":
            raise ValueError("lora.publish=adapter needs lora.rank")
        return self


class TrainConfig(Section):
    steps: Count = 100
    """Training steps. Each trains on one batch and publishes new weights. Raise it to continue a run."""
    batch_size: Count = 16
    """Groups in a batch."""
    minibatches: Count = 1
    """Minibatches that a batch is split into. Each makes one optimizer update."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate, at its peak."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises linearly to `train.lr`."""
    lr_decay: Literal["none", "linear", "cosine"] = "none"
    """How the learning rate falls from the warm-up's end to the last step: `none`, `linear` or `cosine`."""
    final_lr_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The learning rate that the decay falls towards, as a share of `train.lr`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradient clipping: a gradient with a larger norm is scaled down to this."""
    micro_batch_tokens: Count = 4096
    """Tokens packed into one forward pass. It changes memory use and speed, but never the gradient."""
    logits_chunk_tokens: Count = 1024
    """Tokens whose logits are computed at one time. Lower it to save memory."""
    activation_checkpointing: bool | None = None
    """Whether to save memory by recomputing each layer in the backward pass. `null` does so on GPUs, and
    with LoRA."""
    compile: bool = True
    """Whether a trainer on a GPU compiles each layer and the output head, which delays the start a minute."""
    checkpoint_every: Count = 50
    """Steps between checkpoints. There is also one when the run stops or finishes."""
    skip_steps: list[Count] = Field(default_factory=list)
    """Steps whose batch is not trained on, such as `[41, 42]`. Each still counts as a step."""
    ranks: Count = 1
    """Trainer processes over all nodes. At 1, `areal-bus launch` sets it by `cluster.generator_share`."""


class WeightsConfig(Section):
    transport: Literal["auto", "disk", "network"] = "auto"
    """How generators get new weights: from the run folder (`disk`) or by download (`network`). `auto` reads
    the run folder if the generator can see it."""
    cache: Text | None = None
    """A folder on each generator's machine for downloaded weights. `null` uses the temporary folder."""
    deltas: bool = True
    """Whether to download only the lossless difference from the previous weights, when that is smaller."""


class KeptCheckpoints(Section):
    last: Count = 2
    """How many of the latest checkpoints stay in the run folder. Each keeps its version of the weights."""
    every: Count | None = None
    """Each checkpoint whose step is a multiple of this stays too."""
    best: Whole = 1
    """So do this many with the best accuracy on the first evaluation set, of those that were evaluated."""


class KeepConfig(Section):
    rollouts: Count | Literal["all"] = 20
    """How many of the latest steps keep their answers in the run folder, or `all`."""
    evaluations: Count | Literal["all"] = "all"
    """How many of each set's latest evaluations keep their answers, or `all`. Its first always does."""
    weights: Count | Literal["all"] = 2
    """How many of the latest versions of the weights stay in the run folder, or `all`."""
    checkpoints: KeptCheckpoints = KeptCheckpoints()


class TrackConfig(Section):
    tensorboard: bool = False
    """Whether to write metrics to `trackers/tensorboard` in the run folder. Needs the `tensorboard` extra."""
    wandb: Text | None = None
    """A Weights & Biases project, or `ENTITY/PROJECT`, to send metrics to. Needs the `wandb` extra."""


class BusConfig(Section):
    heartbeat_s: PositiveFloat = 1.0
    """Seconds between the heartbeats by which the controller and the workers show that they are alive."""
    lease_s: PositiveFloat = 30.0
    """Work is given to another worker when its own has not confirmed it for this many seconds."""
    stall_s: PositiveFloat = 900.0
    """A worker or trainer that makes no progress for this many seconds exits, so that it can be restarted."""
    controller_timeout_s: PositiveFloat = 600.0
    """A worker exits when it has not reached the controller for this many seconds."""

    @property
    def silent_after_s(self) -> float:
        return max(3 * self.heartbeat_s, 1)


class RecoveryConfig(Section):
    max_restarts: Whole = 5
    """How many times a process is restarted while the run makes no progress. After that the run fails.
    It also limits a SLURM job's requeues with no new checkpoint."""
    backoff_s: NonNegativeFloat = 1.0
    """Seconds to wait before the first such restart. The wait doubles each time, up to a minute."""
    max_attempts: Count = 3
    """A task is dropped after this many workers have died while running it. A death does not count if its
    answers had advanced since the last one. The run fails after this many trainer crashes in one step."""
    max_skipped_updates: Count = 3
    """The run stops as diverged when this many updates in a row, in more than one step, have been skipped
    because their loss or gradient was not finite."""
    stop_timeout_s: PositiveFloat = 60.0
    """A run that is stopping ends without a checkpoint if the trainer makes no progress for this long."""
    report_stall_s: PositiveFloat = 120.0
    """After this many seconds without a step, the controller logs what the run is waiting for."""


class Config(WithSources):
    model: Text
    """The model to train: a Hugging Face hub name or a folder."""
    model_revision: Text | None = None
    """The hub model's branch, tag or commit. `null` takes the default branch. A run stays on the commit that
    it began with."""
    output: Text
    """The run folder, for weights, metrics and logs. If it already holds a run, that run is resumed."""
    seed: Whole = 0
    """The seed for the order of the tasks and for sampling."""
    dtype: Precision = "auto"
    """The precision of computation and of the generators' weights: `float32` or `bfloat16`. `auto` picks
    the faster at the start, and keeps it for the whole run."""
    data: DataConfig
    eval: EvalConfig = EvalConfig()
    reward: RewardConfig = RewardConfig()
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    staleness: StalenessConfig = StalenessConfig()
    buffer: BufferConfig = BufferConfig()
    generator: GeneratorConfig = GeneratorConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    teacher: TeacherConfig = TeacherConfig()
    images: ImagesConfig = ImagesConfig()
    experts: ExpertsConfig = ExpertsConfig()
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    weights: WeightsConfig = WeightsConfig()
    keep: KeepConfig = KeepConfig()
    track: TrackConfig = TrackConfig()
    bus: BusConfig = BusConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def buffer_size(self) -> int:
        batches = 16 if self.staleness.max is None else self.staleness.max + 1
        return self.buffer.size or batches * self.train.batch_size

    @property
    def answers_per_task(self) -> int:
        return 1 if self.algorithm.resolved.is_supervised else self.rollout.group_size

    @property
    def bytes_per_token(self) -> int:
        """Top-p and a teacher each add a per-token array to an answer."""
        return BYTES_PER_TOKEN + FLOAT32.itemsize * ((self.rollout.top_p < 1) + bool(self.teacher.model))

    @property
    def eval_temperature(self) -> float:
        return self.rollout.temperature if self.eval.temperature is None else self.eval.temperature

    @property
    def eval_max_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    def recomputes_layers(self, on_gpu: bool) -> bool:
        chosen = self.train.activation_checkpointing
        return on_gpu or bool(self.lora.rank) if chosen is None else chosen

    @property
    def longest_answer(self) -> int:
        return max(self.rollout.max_new_tokens, self.eval_max_new_tokens)

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        answers = max(self.answers_per_task, self.eval.samples)
        if answers > self.generator.max_concurrent:
            raise ValueError(
                f"generator.max_concurrent is {self.generator.max_concurrent}, too few for the {answers} "
                "answers to one task (rollout.group_size or eval.samples); raise it"
            )
        if answers * self.longest_answer * self.bytes_per_token > MAX_GROUP_BYTES:
            raise ValueError(
                f"{answers} answers of {self.longest_answer} tokens exceed the limit of "
                f"{MAX_GROUP_BYTES // self.bytes_per_token} tokens for one task; lower max_new_tokens, "
                "rollout.group_size or eval.samples"
            )
        if self.buffer_size < self.train.batch_size:
            raise ValueError(f"buffer.size must hold a batch: at least {self.train.batch_size}")
        if self.train.minibatches > self.train.batch_size * self.answers_per_task:
            raise ValueError("train.minibatches exceeds the answers in a batch; lower it")
        if self.train.final_lr_share and self.train.lr_decay == "none":
            raise ValueError("train.final_lr_share needs a train.lr_decay")
        if self.algorithm.resolved.refill and self.rollout.group_size == 1:
            raise ValueError("algorithm.refill would drop every group of one; raise rollout.group_size")
        if self.algorithm.resolved.teacher_weight and not self.teacher.model:
            raise ValueError("distillation needs a teacher: set teacher.model")
        if self.teacher.model and not self.algorithm.resolved.teacher_weight:
            raise ValueError(
                "teacher.model would have no effect: set algorithm.preset=distill or algorithm.teacher_weight"
            )
        if self.algorithm.resolved.is_supervised and self.rollout.top_p < 1:
            raise ValueError("rollout.top_p would have no effect under algorithm.preset=sft; set eval.top_p")
        if self.algorithm.resolved.is_supervised and self.experts.replay_routing:
            raise ValueError("experts.replay_routing would have no effect under algorithm.preset=sft")
        for place, given in self.data.settings_by_place.items():
            if given.get("response_key") and not self.algorithm.resolved.is_supervised:
                raise ValueError(f"{place}.response_key would have no effect: it needs algorithm.preset=sft")
            if given.get("sampling") == "adaptive":
                refuse_adaptive_sampling(place, self.algorithm.resolved, self.rollout.group_size)
        if self.generator.tensor_parallel > 1 and self.generator.engine == "torch":
            raise ValueError("generator.tensor_parallel needs generator.engine=vllm")
        if self.generator.int8 and (
            self.generator.engine not in ("auto", "torch") or self.cluster.gpus_per_node
        ):
            raise ValueError("generator.int8 is for the torch engine on a CPU")
        if self.generator.swap == "keep_cache" and self.generator.vllm.get("enable_prefix_caching"):
            raise ValueError(
                "generator.vllm.enable_prefix_caching would give new answers the old caches that "
                "generator.swap=keep_cache keeps"
            )
        if self.bus.lease_s < 3 * self.bus.heartbeat_s:
            raise ValueError("bus.lease_s must be at least three times bus.heartbeat_s")
        return self
