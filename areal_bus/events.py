"""Every event on the bus.

ZeroMQ loses messages, so nothing rests on one arriving. Work is leased and reissued, a worker repeats a
`Request` until its `Reply` comes, and the controller repeats the policy version with each heartbeat.

To add an event, add a class here. The codec and the tap find it by its name, which is therefore public.
docs/contributing.md says where each kind is handled.
"""

from pydantic import Field, FiniteFloat, NonNegativeInt

from areal_bus.records import (
    Activity,
    Bottleneck,
    Digest,
    Fate,
    Group,
    ImageSpan,
    Logged,
    Precision,
    Progress,
    Record,
    Role,
    State,
    Task,
)

PROTOCOL = 6


class Event(Record):
    pass


class Notice(Event):
    """From a worker, only for the tap to show. It needs no handler."""


class Request(Event):
    key: str


class Reply(Event):
    key: str


# Queries: one event to the controller's address, and one in return.


class Join(Event):
    role: Role
    host: str
    pid: int
    device: str
    incarnation: int | None = None  # for a trainer rank that joins again, its team's
    borrows: bool = False  # a generator on a trainer's device, which works only while the trainer waits


class Welcome(Event):
    config_json: str
    ports: dict[str, int]
    model_fingerprint: str
    code_fingerprints: dict[Role, str]  # of the user's own functions
    needs_sandbox: bool
    bind_host: str  # where the controller listens
    dtype: Precision = "auto"  # what the run computes in, once that is settled
    model_commit: str | None = None  # of a hub model
    teacher_fingerprint: str | None = Field(default=None, exclude_if=lambda value: value is None)
    teacher_commit: str | None = Field(default=None, exclude_if=lambda value: value is None)


class Refused(Event):
    reason: str
    start_over: bool = False  # a new process would be welcome


class AskConfig(Event):
    pass


class Settings(Event):
    config_json: str


class Stop(Event):
    """Checkpoint and end the run. Answered with `Status`."""

    error: str | None = None  # ends it as failed, for this reason


class Died(Event):
    """A supervisor saw a worker end, so nobody need wait for its leases to expire. Answered with `Status`."""

    host: str
    pid: int
    how: str


class AskStatus(Event):
    pass


class OfferDevices(Event):
    """From a node's supervisor, once a heartbeat, under `cluster.rebalance`. Answered with `Split`."""

    first: NonNegativeInt  # how many movable devices the nodes before it have
    devices: int = Field(gt=0, le=1024)
    per_generator: int = Field(gt=0)
    may_train: bool
    fewest_ranks: int  # that the model fits in
    lends: bool
    notes: list[str]  # for `status`
    split: int | None  # the number of the one that it runs
    failure: str | None  # why it has given up on a rank


class Split(Event):
    """The first `ranks` of the movable devices train, and the others generate."""

    number: int  # of changes so far
    ranks: int
    is_running: bool
    is_about_to_change: bool


class SplitChange(Record):
    step: int
    old_ranks: int
    ranks: int
    old_generators: int | None
    generators: int | None
    reason: str
    lost_s: float | None = None  # without training, until the new team was ready
    start: int  # train.ranks at the time
    incarnation: int  # the last team before it
    after_a_failure: bool = False  # of the trainer, at `old_ranks`
    has_trained: bool = False

    def describe(self) -> str:
        sides = f"ranks {self.old_ranks} -> {self.ranks}"
        if self.generators is not None:
            sides += f", generators {self.old_generators} -> {self.generators}"
        return f"after step {self.step}: {sides}, because {self.reason.rstrip('.')}"


class SplitStatus(Record):
    generators: int | None  # that the split has room for; None if no devices are movable
    changes: list[SplitChange]
    borrowers: list[str]  # the names of the generators on the trainer's devices


class WorkerStatus(Record):
    name: str
    role: Role
    host: str
    pid: int
    version: int | None
    device: str = "cpu"
    ready: bool = True
    load: int = 0
    capacity: int = 0
    busy: float | None = None  # the share of its recent time that it worked
    silent_s: float = 0.0


class Verdict(Record):
    bottleneck: Bottleneck
    advice: str


class Status(Event):
    output: str
    state: State
    version: int
    steps: int
    waiting_for: str | None
    error: str | None
    running_groups: int
    ready_groups: int
    rejected_events: int
    given_up: int  # pieces of work that kept killing workers
    ranks: int
    ranks_joined: int
    workers: list[WorkerStatus]
    ports: dict[str, int]
    buffer_size: int = 0
    max_lag: int | None = None
    recent_rewards: list[float] = Field(default_factory=list)  # a step each, the latest last
    recent_lags: list[int] = Field(default_factory=list)
    activities: dict[Role, dict[Activity, float]] = Field(default_factory=dict)  # shares of recent time
    verdict: Verdict | None = None
    silent_after_s: float = 3.0
    warnings: list[str] = Field(default_factory=list)
    split: SplitStatus | None = Field(default=None, exclude_if=lambda value: value is None)
    excused_deaths: int = Field(default=0, exclude_if=lambda value: not value)  # see schedule/deaths.py


# Broadcast by the controller.


class PolicyVersion(Event):
    """The version that generators should run. Also the controller's heartbeat."""

    version: int
    checksum: str | None  # None for version 0, which generators load from `model`


class TrainerWaits(Event):
    """Whether the trainer is idle, so that a generator on its machine may use its cores."""

    waits: bool


class Rejoin(Event):
    """The controller heard from a worker that it does not know."""

    worker: str


class RunEnded(Event):
    state: State
    error: str | None


class Summary(Event):
    """A few fields of another event, for the tap. Recordings store these."""

    number: int  # counted by the controller, so that a tap can tell how many it missed
    time: float = Field(ge=0, lt=1e11)
    event: str
    source: str
    target: str
    fields: dict[str, str | int | float | bool | None]
    groups: list[str] = Field(default_factory=list)  # the leases of those that it is about
    text: str | None = None  # a prompt, an answer or a program's output
    # Episodes, which the tap turns into text.
    group: Group | None = Field(default=None, exclude_if=lambda value: value is None)


# From any worker.


class Heartbeat(Event):
    ready: bool = False
    version: int | None = None
    capacity: int = 0  # answers that it can generate or grade at once, or a teacher's groups
    leases: list[str] = Field(default_factory=list)
    progress: int = 0  # any count that rises while work advances
    leaving: bool = False  # a trainer rank that was told to end, and would like to checkpoint first
    serves_at: str | None = None  # where others can pull weights from it
    holds: int | None = None  # the newest version that a generator can pass on
    seconds: dict[Activity, FiniteFloat] = Field(default_factory=dict)  # since it started
    warnings: list[str] = Field(default_factory=list)  # for `status`, such as an episode that is stuck
    blocked: bool = False  # a workflow blocks its loop, so it may hold leases that it has not read of yet
    # From generators:
    lengths: dict[str, int] = Field(default_factory=dict)  # of the answers that it samples, by GROUP/NUMBER
    ended: dict[str, int] = Field(default_factory=dict)  # in its unfinished groups, by LEASE/NUMBER
    sampled_tokens: int = 0  # since it started, as is the next
    answer_s: FiniteFloat = 0.0  # each answer's time in the engine, added up


class Goodbye(Event):
    error: str | None
    fatal: bool = False  # the run cannot go on either


class Diverged(Request):
    """Ends the run at once, with no checkpoint. The controller adds the command that goes back."""

    version: int  # the oldest whose weights may be at fault
    reason: str


class Ack(Reply):
    pass


class Revoke(Event):
    """To a worker: nobody wants these results any more."""

    leases: list[str]


# Generating and grading.


class Generate(Event):
    lease: str
    task: Task
    answers: int
    evaluation: bool
    progress: Progress | None = None
    away: list[int] = Field(default_factory=list)  # the answers that other generators sample
    continues: bool = False  # an earlier attempt has saved tokens


class GroupDone(Request):
    """Keyed by its lease. Answered with `Ack` once the group is safe on disk."""

    group: Group
    discarded: Fate | None = None


class Details(Record):
    """What only other frameworks' rewards get. A text that is None is the same as in the `Grade`."""

    plain_text: str | None = None  # the response with no special tokens, for TRL and verl
    whole_text: str | None = None  # with all of them, for AReaL
    whole_prompt: str | None = None
    message_json: str | None = None  # for TRL, if the tokenizer can parse a response
    prompt_json: str = ""  # the task's, for the judge and the classifier
    turns: int = 2  # as verl counts them: the prompt is the first
    progress: Progress | None = None


class Grade(Request):
    """From a generator, and on to a reward worker, where its key is the lease."""

    response: str
    columns_json: str = "{}"
    task_source: str = ""  # its name in a mix, which may have a reward of its own
    reasoning_opened: bool = False  # by the prompt
    run_as_python: bool = False  # `response` is a program, and its output is wanted
    # For users' own rewards only.
    prompt: str = ""
    raw_prompt_ids: bytes = b""
    raw_response_ids: bytes = b""
    details: Details | None = None
    in_group: bool = False  # leave out the rewards that take a whole group
    group: "list[Grade] | None" = None  # call only those, on these answers. See rewards/groups.py.


class Mark(Record):
    """What one reward function says of one answer."""

    score: FiniteFloat | None  # None if the function does not apply to it
    accuracy: FiniteFloat | None = None
    logged: Logged = Field(default_factory=dict)


class Score(Reply):
    reward: FiniteFloat | None = None
    parts: dict[str, FiniteFloat] = Field(default_factory=dict)
    accuracy: FiniteFloat | None = None
    logged: Logged = Field(default_factory=dict)
    output: str | None = None
    error: str | None = None
    marks: dict[str, Mark] | None = None  # in place of a reward, while only some functions have been called
    group: "list[Score] | None" = None


class ScoreTokens(Request):
    """From a generator, and on to a teacher, where its key is the lease. Answered with `TokenScores`."""

    group: Group


class TokenScores(Reply):
    # For each answer, a float32 for each token. None if it has an id that the teacher lacks.
    raw_logprobs: list[bytes | None] = Field(default_factory=list)
    error: str | None = None


# Answers that move. See rollout/moving/.


class SaveTokens(Request):
    """By group, the tokens that are new since the last time. Answered with `Ack`."""

    pieces: dict[str, bytes]


class ReadTokens(Request):
    """Answered with `SavedTokens`."""

    group: str
    offset: NonNegativeInt


class SavedTokens(Reply):
    data: bytes  # a part of the group's pieces, end to end
    size: int  # of them all
    store: str  # offsets mean nothing in another store


class Move(Event):
    """To a group's owner: another generator now samples this answer."""

    lease: str
    answer: int


class HostLost(Event):
    """To a group's owner: go on from this answer's saved tokens."""

    lease: str
    answer: int


class SampleTurn(Request):
    """From a group's owner, and on to the answer's host. Keyed LEASE/NUMBER/ANY. Answered with `Sampled`."""

    answer: str  # GROUP/NUMBER, which is the host's lease
    call: str  # the same wherever and however often this turn is continued
    raw_context_ids: bytes
    images: list[ImageSpan]
    so_far: bytes
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    stop_ids: list[int]
    stop_strings: list[str]
    is_last: bool  # of its episode
    counts_nucleus: bool
    records_routing: bool


class Sampled(Reply):
    tokens: bytes | None  # all of the turn's, which may be unfinished. None if the answer has no host.
    is_finished: bool = False  # its engine has ended it, even if at a limit of its own


# Images. See bus/images.py.


class ReadImage(Request):
    """Answered with `ImageFile`."""

    digest: Digest


class ImageFile(Reply):
    data: bytes | None  # None if the controller lacks it


class KeepImage(Request):
    """Of an image that an episode added, at first with no `data`. Answered with `ImageKept`."""

    digest: Digest
    data: bytes | None


class ImageKept(Reply):
    kept: bool  # it is safe on disk


# Weights.


class FindWeights(Request):
    """Answered with `WeightsAt`, once a source has an upload to spare."""

    avoid: list[str]  # sources that have failed this generator


class WeightsAt(Reply):
    policy: PolicyVersion
    holder: str
    address: str


class ReadChunk(Request):
    """From a generator straight to a source. Answered with `Chunk`."""

    version: NonNegativeInt
    file: str = Field(pattern=r"^\w[\w.-]{0,200}$")
    offset: int = Field(ge=0, lt=1 << 62)
    base: PolicyVersion | None  # a version that the generator has


class Chunk(Reply):
    data: bytes | None  # None if the source lacks the file
    base_checksum: str | None = None  # set if the data is a delta from that version


class VersionLoaded(Notice):
    version: int
    fetch_s: float  # while decoding went on
    swap_s: float
    pulled_bytes: int


# Training. Only rank 0 speaks for a team that has formed.


class Muster(Request):
    """A trainer rank asks for a place in a team, and says where it listens. See `Formation` and `NoPlace`."""

    host: str
    port: int


class Formation(Reply):
    incarnation: int
    rank: int
    ranks: int
    leader_host: str
    leader_port: int
    checkpoint: int  # the step to start from
    unpublished: int | None = None  # a committed version whose files are gone, which generators wait for


class NoPlace(Reply):
    reason: str


class NextBatch(Request):
    """Answered with `BatchReady` or `Finish`."""

    step: int


class BatchReady(Reply):
    step: int
    replay: bool  # its version is already committed, so the trainer publishes nothing
    # For the tap: the groups in it, and those that it made overdue.
    leases: list[str] = Field(default_factory=list)
    overdue: list[str] = Field(default_factory=list)


class Finish(Reply):
    final: bool  # the last step is done; otherwise the run is stopping early


class StepDone(Request):
    step: int
    checksum: str
    metrics: dict[str, float | int | None]


class VersionRestored(Request):
    """The trainer has written the weights of an earlier step again, because their files were gone."""

    step: int
    checksum: str


class CheckpointSaved(Request):
    step: int
    checksum: str | None = None


class TrainerDone(Request):
    final: bool


class BadEvent(Exception):
    pass
