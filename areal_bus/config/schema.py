"""Every setting, with the sentence that `areal-bus init` prints beside it."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    StrictBool,
    model_validator,
)

from areal_bus import extensions
from areal_bus.config.algorithm import AlgorithmConfig
from areal_bus.config.base import Beta, Count, Proportion, Section, Sources, Text, Whole, one_of
from areal_bus.records import BYTES_PER_TOKEN, Precision

MAX_GROUP_BYTES = 60 << 20  # a group travels as one event
# Settings that a controller may come back with while its workers run on.
CONTROLLER_ONLY = (
    *("data.train", "data.eval", "staleness.", "buffer.", "keep.", "cluster.", "recovery.", "track."),
    *("eval.every", "train.steps", "train.batch_size", "generator.workers", "reward.workers"),
)


Stragglers = Literal["wait", "drop", "keep"]


class DataConfig(Section):
    train: Sources
    """A file, folder, pattern, Hugging Face name or builtin:word_problems/train, or a list of them."""
    eval: Sources | dict[str, Sources] | None = None
    """Held-out tasks: one set, several as {name: set}, or null for no evaluation."""
    prompt_key: Text | None = None
    """The column with the question or the chat messages. null looks for the usual names."""
    answer_key: Text | None = None
    """The column with the reference answer. null looks for the usual names."""
    system_prompt: Text | None = None
    """A system message for every task, in place of any that it has."""
    prompt_template: Text | None = None
    """Text around the question, which it names as {prompt}. It may name other columns in the same way."""
    chat_template: bool = True
    """Whether to apply the model's chat template, if it has one, to prompts that do not have one yet."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the chat template, such as {enable_thinking: false}."""
    decimal_comma: bool | None = None
    """Whether a table's 3,5 is three and a half. null says so where semicolons part the columns."""
    shuffle: bool = True
    """Whether each epoch takes the training tasks in a new seeded order."""

    @property
    def eval_sets(self) -> dict[str, str | list[str]]:
        return self.eval if isinstance(self.eval, dict) else {"eval": self.eval} if self.eval else {}


class EvalConfig(Section):
    every: Count | None = 10
    """Steps between evaluations. There is always one at the start and one at the end."""
    samples: Count = 1
    """Answers per task: the k of avg@k and pass@k."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. null takes rollout.temperature."""
    top_p: Proportion = 1.0
    """Sample only from the likeliest tokens that together have this probability."""
    max_new_tokens: Count | None = None
    """The longest answer. null takes rollout.max_new_tokens."""


class RewardConfig(Section):
    function: Sources | Annotated[dict[Text, float], Field(min_length=1)] = "auto"
    """math, code, auto (by the row), FILE.py:NAME or module:NAME. Several as {function: weight}."""
    truncated: Literal["grade", "wrong", "mask"] = "grade"
    """For an answer cut off at the length limit: grade it, score it 0, or leave it out of the loss."""
    workers: Count = 1
    """Reward workers to start. A launcher starts at least one on each node that generates."""
    processes: Count | None = None
    """Graders in each reward worker. null takes one for every four cores, from 1 to 16."""
    timeout_s: PositiveFloat = 10.0
    """A grader that takes longer over one answer is killed, and that answer is left out."""

    @property
    def weights(self) -> dict[str, float]:
        if isinstance(self.function, dict):
            return self.function
        return dict.fromkeys([self.function] if isinstance(self.function, str) else self.function, 1.0)


class SandboxConfig(Section):
    kind: Literal["auto", "landlock", "bubblewrap", "none"] = "auto"
    """What confines the model's programs. auto takes the first that works. none lets them do anything."""
    timeout_s: PositiveFloat = 10.0
    """Processor time for one run of a program. It is also ended after twice as long on the clock."""
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    """Its address space."""
    output_mb: PositiveFloat = 16.0
    """What it may print."""


class RolloutConfig(Section):
    group_size: Count = 8
    """Answers to each task."""
    max_new_tokens: Count = 512
    """The longest answer, over all of its turns and the feedback between them."""
    max_prompt_tokens: Count = 1024
    """Tasks with longer prompts are counted and skipped."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """Applied by the generator and the trainer alike."""
    workflow: Text = "single_turn"
    """single_turn, retry, python_tool, or your own coroutine as FILE.py:NAME or module:NAME."""
    max_turns: Count = 3
    """The most times that the model speaks in retry and python_tool."""
    max_turn_tokens: Count | None = None
    """The longest turn. null leaves each all that remains of max_new_tokens."""

    @model_validator(mode="before")
    @classmethod
    def _samples_from_every_token(cls, given: Any) -> Any:
        if isinstance(given, dict) and (cut := given.keys() & {"top_p", "top_k", "min_p"}):
            raise ValueError(
                f"rollout.{min(cut)} is refused: the trainer scores tokens under the whole distribution, so "
                "truncated sampling would bias every ratio. Lower rollout.temperature, or set eval.top_p"
            )
        return given


class StalenessConfig(Section):
    max: Whole | None = 2
    """The paper's eta: the most lag that a token may have. 0 is synchronous, null is no bound."""
    stragglers: Stragglers = "wait"
    """For a group that would exceed it: wait for it, drop it, or keep it and train on it late."""


class BufferConfig(Section):
    size: Count | None = None
    """The most groups outstanding. null takes what staleness.max admits, or 16 batches if that is null."""
    max_consecutive_drops: Count = 200
    """The run fails once this many groups in a row cannot be trained on."""


class GeneratorConfig(Section):
    engine: Annotated[str, one_of("auto", *extensions.names("engine"))] = "auto"
    """auto takes vllm on a GPU where it is installed, and torch otherwise."""
    workers: Count | None = None
    """Generators to start. null fills the GPUs that do not train, and starts at least one."""
    tensor_parallel: Count = 1
    """GPUs that each generator spreads its model over. More than one needs vLLM."""
    max_concurrent: Count = 256
    """The most answers that one generator works on at once."""
    swap: Literal["recompute", "keep_cache", "drain"] = "recompute"
    """At a new version, running answers get new caches, keep their old ones, or finish first."""
    int8: bool = False
    """Whether the torch engine multiplies in 8 bits, on a CPU. A behaviour weight corrects the mismatch."""
    gpu_memory: Proportion = 0.9
    """The share of a GPU's free memory that the engine takes, after a trainer on it has taken its own."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for vLLM, such as {enforce_eager: true}. Those that training needs are refused."""


class LoraConfig(Section):
    rank: Count | None = None
    """Train adapters of this rank, and leave the model's own weights as they are. null trains them all."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by alpha / rank. null takes twice the rank."""
    targets: Sources | None = None
    """The linear layers to adapt, such as [q_proj, v_proj]. null takes all but the output head."""

    @model_validator(mode="after")
    def _is_on_if_tuned(self) -> Self:
        if not self.rank and (self.alpha or self.targets):
            raise ValueError("lora.alpha and lora.targets need lora.rank")
        return self


class TrainConfig(Section):
    steps: Count = 100
    """Batches to train on. Raise it to continue a finished run."""
    batch_size: Count = 16
    """Groups in a batch."""
    minibatches: Count = 1
    """Optimizer updates in a step."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate, at its peak."""
    warmup_steps: Whole = 0
    """Steps over which it rises to that in a straight line."""
    lr_decay: Literal["none", "linear", "cosine"] = "none"
    """How it falls from then until the last step."""
    final_lr_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of lr that it falls towards."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Longer gradients are scaled down to this norm."""
    micro_batch_tokens: Count = 4096
    """The token budget of one forward pass. It changes memory and speed, never the gradient."""
    logits_chunk_tokens: Count = 1024
    """Tokens whose logits exist at one time."""
    activation_checkpointing: bool | None = None
    """Whether to recompute each layer in the backward pass. null does so on GPUs."""
    compile: bool = True
    """Whether a trainer on a GPU compiles each layer and the output head. It takes a minute at first."""
    checkpoint_every: Count = 50
    """Steps between checkpoints. There is also one when the run stops or finishes."""
    skip_steps: list[Count] = Field(default_factory=list)
    """Steps whose batch is not trained on. Each still makes a version."""
    ranks: Count = 1
    """Trainer processes, over all nodes. At 1, a launcher works it out from cluster.generator_share."""


class WeightsConfig(Section):
    transport: Literal["auto", "disk", "network"] = "auto"
    """How generators get each version. auto reads the run folder where it is visible, or else pulls."""
    cache: Text | None = None
    """A folder on each generator's own machine for pulled versions. null takes the temporary folder."""
    deltas: bool = True
    """Whether to pull the lossless difference from the previous version, where that is smaller."""


class KeepConfig(Section):
    rollouts: Count | Literal["all"] = 20
    """Recent steps whose answers stay in the run folder, or all."""
    weights: Count | Literal["all"] = 2
    """Recent versions that stay in the run folder, or all."""


class TrackConfig(Section):
    tensorboard: bool = False
    """Whether metrics also go to trackers/tensorboard in the run folder. Needs the [tensorboard] extra."""
    wandb: Text | None = None
    """A Weights & Biases project, or ENTITY/PROJECT, to send them to. Needs the [wandb] extra."""


class BusConfig(Section):
    heartbeat_s: PositiveFloat = 1.0
    """Time between heartbeats."""
    lease_s: PositiveFloat = 30.0
    """Work goes elsewhere when its worker has not confirmed it for this long."""
    stall_s: PositiveFloat = 900.0
    """A worker that holds work and makes no progress for this long exits, to be started again."""
    controller_timeout_s: PositiveFloat = 600.0
    """A worker exits when its controller has been away for this long."""

    @property
    def silent_after_s(self) -> float:
        return max(3 * self.heartbeat_s, 1)


class RecoveryConfig(Section):
    max_restarts: Whole = 5
    """How often a process is started again while the run makes no progress. After that the run fails."""
    backoff_s: NonNegativeFloat = 1.0
    """The pause before the first such restart. It doubles each time, up to a minute."""
    max_attempts: Count = 3
    """A task is dropped once this many workers died with it. As many crashes at one step fail the run."""
    report_stall_s: PositiveFloat = 120.0
    """With no step for this long, the controller logs who waits for what."""


class ClusterConfig(Section):
    nodes: Count | None = None
    """Machines that `launch` uses. null takes all of hosts, or else one."""
    gpus_per_node: Whole = 0
    """GPUs to use on each. 0 runs on CPUs."""
    generator_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of the GPUs that generate. The rest train."""
    reward_cpus: Count = 2
    """CPUs that each reward worker has to itself."""
    hosts: list[Text] = Field(default_factory=list)
    """For tmux: machines to reach by ssh. Empty means this machine."""
    ssh: Text = "ssh"
    """The command that reaches a host, with any options."""
    setup: str | list[str] = Field(default_factory=list)
    """Shell lines to run first, such as module load."""
    wrap: str | list[str] = ""
    """A prefix for each role's command, such as a container's: shell text, or a list of arguments."""
    python: Text | None = None
    """The interpreter on the nodes, inside wrap. null takes the one that launches."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(default_factory=dict)
    """Environment variables for every role, taken literally."""
    sbatch: dict[Annotated[str, Field(pattern=r"^-*[A-Za-z][\w-]*$")], StrictBool | str | None] = Field(
        default_factory=dict
    )
    """Options for sbatch, such as {partition: gpu, time: "24:00:00"}. true is a flag, null drops ours."""

    @property
    def node_count(self) -> int:
        return self.nodes or len(self.hosts) or 1


class Config(Section):
    model: Text
    """A Hugging Face hub name or a folder."""
    output: Text
    """The run folder. A run that is already there is resumed."""
    seed: Whole = 0
    """Seeds the data order and sampling."""
    dtype: Precision = "auto"
    """The precision of computing and of published weights. auto takes the fastest, for the whole run."""
    data: DataConfig
    eval: EvalConfig = EvalConfig()
    reward: RewardConfig = RewardConfig()
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    staleness: StalenessConfig = StalenessConfig()
    buffer: BufferConfig = BufferConfig()
    generator: GeneratorConfig = GeneratorConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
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
    def eval_temperature(self) -> float:
        return self.rollout.temperature if self.eval.temperature is None else self.eval.temperature

    @property
    def eval_max_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    @property
    def longest_answer(self) -> int:
        return max(self.rollout.max_new_tokens, self.eval_max_new_tokens)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        answers = max(self.rollout.group_size, self.eval.samples)
        if answers > self.generator.max_concurrent:
            raise ValueError(
                f"generator.max_concurrent is {self.generator.max_concurrent}, too few for the {answers} "
                "answers to one task (rollout.group_size or eval.samples); raise it"
            )
        if answers * self.longest_answer * BYTES_PER_TOKEN > MAX_GROUP_BYTES:
            raise ValueError(
                f"{answers} answers of {self.longest_answer} tokens exceed the limit of "
                f"{MAX_GROUP_BYTES // BYTES_PER_TOKEN} tokens for one task; lower max_new_tokens, "
                "rollout.group_size or eval.samples"
            )
        if self.buffer_size < self.train.batch_size:
            raise ValueError(f"buffer.size must hold a batch: at least {self.train.batch_size}")
        if self.train.minibatches > self.train.batch_size * self.rollout.group_size:
            raise ValueError("train.minibatches exceeds the answers in a batch; lower it")
        if self.train.final_lr_share and self.train.lr_decay == "none":
            raise ValueError("train.final_lr_share needs a train.lr_decay")
        if self.algorithm.resolved.refill and self.rollout.group_size == 1:
            raise ValueError("algorithm.refill would drop every group of one; raise rollout.group_size")
        if self.generator.tensor_parallel > 1 and self.generator.engine == "torch":
            raise ValueError("generator.tensor_parallel needs generator.engine=vllm")
        if self.generator.int8 and (self.generator.engine == "vllm" or self.cluster.gpus_per_node):
            raise ValueError("generator.int8 is for the torch engine on a CPU")
        if self.generator.swap == "keep_cache" and self.generator.vllm.get("enable_prefix_caching"):
            raise ValueError(
                "generator.vllm.enable_prefix_caching would give new answers the old caches that "
                "generator.swap=keep_cache keeps"
            )
        if self.bus.lease_s < 3 * self.bus.heartbeat_s:
            raise ValueError("bus.lease_s must be at least three times bus.heartbeat_s")
        return self
