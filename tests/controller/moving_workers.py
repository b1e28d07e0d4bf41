"""Stand-in generators whose answers move. They keep to the protocol of rollout/moving/.

A token is just the version that sampled it.
"""

import io
import itertools
import random
from dataclasses import dataclass, field
from functools import cache, partial

import msgpack

from areal_bus import events
from areal_bus.records import Answer, Group, group_name, pack_ids
from tests.controller.workers import Worker


@cache
def length_of(row, answer):
    """Some tasks' answers are far longer than others'."""
    mean = min(2 * random.Random(row).paretovariate(1), 16)
    return round(mean * random.Random(f"{row}/{answer}").uniform(0.5, 1.5))


def mean_length(row, answers):
    return sum(length_of(row, answer) for answer in range(answers)) / answers


@dataclass
class Turn:
    name: str  # GROUP/NUMBER
    call: str
    row: int  # below 0 in an evaluation
    length: int
    tokens: list = field(default_factory=list)
    saved: int = 0
    is_away: bool = False
    request: str | None = None  # the key of the `SampleTurn` that awaits a reply
    reads: int = 0  # of saved tokens, that are under way

    @property
    def has_ended(self):
        return len(self.tokens) == self.length

    def take(self, tokens):
        self.tokens = max(self.tokens, list(tokens), key=len)


class MovingGenerator(Worker):
    role = "generator"

    def __init__(self, run, pid):
        super().__init__(run, pid)
        size = run.config.answers_per_task
        self.capacity, self.speed = self.random.randint(size, 2 * size), self.random.choice([1, 1, 0.3])
        self.version, self.trainer_waits = None, False
        self.groups, self.guests, self.delivering = {}, {}, set()  # by lease
        self.departed = []  # turns whose last tokens are still to be saved
        self.keys = (f"{pid}-{number}" for number in itertools.count())
        self.sampled_tokens = self.answer_s = 0

    def turns(self):
        """Those that are this engine's to sample and to save."""
        own = (turn for _, turns in self.groups.values() for turn in turns if not turn.is_away)
        return [*own, *self.guests.values()]

    def heartbeat(self):
        own = [(lease, n, turn) for lease, (_, turns) in self.groups.items() for n, turn in enumerate(turns)]
        running = [*(turn for *_, turn in own if not (turn.is_away or turn.has_ended)), *self.guests.values()]
        return events.Heartbeat(
            ready=self.version is not None,
            version=self.version,
            capacity=self.capacity,
            leases=[*self.groups, *self.guests],
            lengths={turn.name: len(turn.tokens) for turn in running},
            ended={f"{lease}/{n}": turn.length for lease, n, turn in own if turn.has_ended},
            sampled_tokens=self.sampled_tokens,
            answer_s=self.answer_s,
            progress=self.run.now,
        )

    def receive(self, event):
        match event:
            case events.Generate() if event.lease not in self.groups:
                assert not self.borrows
                self.own(event)
            case events.Move() | events.HostLost() if event.lease in self.groups:
                self.interrupt(self.groups[event.lease][1][event.answer], event)
            case events.SampleTurn():
                self.host(event)
            case events.Revoke():
                for lease in event.leases:
                    self.give_up(lease)
            case events.TrainerWaits():
                self.trainer_waits = event.waits
            case events.Rejoin() if event.worker == self.name:
                self.must_join = True
                for turn in self.turns():
                    turn.saved = 0
            case _:
                super().receive(event)

    def work(self):
        if self.announced is not None and self.random.random() < 0.5:
            self.version = self.announced
        running = [turn for turn in self.turns() if not (turn.has_ended or turn.reads)]
        self.answer_s += len(running)
        if (self.trainer_waits or not self.borrows) and self.random.random() < self.speed:
            for turn in running[: self.capacity]:
                if turn.row in self.run.faults.rows_that_kill:
                    self.run.kill(self)
                    return
                turn.tokens.append(self.version)
                self.sampled_tokens += 1
                self.run.seen["sampled token"] += turn.row >= 0
                if turn.has_ended and turn.request:
                    self.reply(turn)
        for lease, (work, turns) in self.groups.items():
            if all(turn.has_ended for turn in turns) and lease not in self.delivering:
                self.deliver(work, turns)
            for number, turn in enumerate(turns):
                if turn.is_away and not (turn.has_ended or turn.request or turn.reads):
                    self.ask_its_host(f"{lease}/{number}", turn)
        if not any(key.startswith("tokens/") for key in self.unanswered) and (saving := self.new_tokens()):
            self.request(saving)

    def leave(self):
        """As on SIGTERM."""
        for turn in self.turns():
            turn.saved = 0
        self.send(self.new_tokens() or self.heartbeat())
        self.send(events.Goodbye(error=None))
        del self.run.workers[self.name]

    # As an owner.

    def own(self, work):
        name, row = group_name(work.lease), -1 if work.evaluation else work.task.row
        turns = [
            Turn(f"{name}/{n}", f"{n}@{work.progress.step}", row, length_of(row, n), is_away=n in work.away)
            for n in range(work.answers)
        ]
        self.groups[work.lease] = work, turns
        self.run.started.append(work.lease)
        if work.continues:
            self.read(turns)

    def interrupt(self, turn, event):
        if turn.is_away != isinstance(event, events.Move) and not turn.has_ended:
            self.run.seen[type(event).__name__] += 1
            self.unanswered.pop(turn.request, None)
            turn.is_away, turn.request, turn.saved = not turn.is_away, None, 0
            if turn.is_away:
                self.departed.append(turn)
            else:
                self.read([turn])

    def ask_its_host(self, episode, turn):
        def hear(reply):
            turn.request, turn.is_away = None, reply.tokens is not None
            turn.take(reply.tokens or b"")

        turn.request = f"{episode}/{next(self.keys)}"
        request = events.SampleTurn.model_construct(
            key=turn.request,
            answer=turn.name,
            call=turn.call,
            so_far=bytes(turn.tokens),
            max_new_tokens=turn.length,
            seed=turn.row,
        )
        self.request(request, hear)

    def deliver(self, work, turns):
        # An evaluation's answer is right only if the version under evaluation wrote all of it.
        rewards = [float(not work.evaluation or set(turn.tokens) == {work.progress.step}) for turn in turns]
        answers = [
            Answer.of([1] * turn.length, [0.0] * turn.length, turn.tokens, reward)
            for turn, reward in zip(turns, rewards, strict=True)
        ]
        group = Group(raw_prompt_ids=pack_ids([work.task.row]), answers=answers)
        is_dropped = not work.evaluation and self.random.random() < self.run.faults.no_signal
        done = events.GroupDone(key=work.lease, group=group, discarded="no_signal" if is_dropped else None)
        self.delivering.add(work.lease)
        self.request(done, lambda _: self.give_up(work.lease))

    def give_up(self, lease):
        if turn := self.guests.pop(lease, None):
            self.departed.append(turn)
            if not turn.has_ended:
                self.reply(turn)
        if self.groups.pop(lease, None):
            self.delivering.discard(lease)
            self.unanswered = {key: one for key, one in self.unanswered.items() if key.split("/")[0] != lease}

    # As a host.

    def host(self, request):
        turn = self.guests.get(request.answer)
        if not turn or turn.call != request.call:
            turn = Turn(request.answer, request.call, request.seed, request.max_new_tokens)
            self.run.seen["lent answer" if self.borrows else "guest"] += 1
        elif turn.request.split("/")[0] != request.key.split("/")[0]:
            self.run.seen["guest with a new owner"] += 1
        self.guests[request.answer], turn.request = turn, request.key
        turn.take(request.so_far)
        if turn.has_ended:
            self.reply(turn)

    def reply(self, turn):
        self.send(events.Sampled(key=turn.request, tokens=bytes(turn.tokens)))

    # Saved tokens. Each piece has all of its turn's.

    def new_tokens(self):
        pieces = {}
        departed, self.departed = self.departed, []
        for turn in (*departed, *self.turns()):
            if turn.saved < len(turn.tokens):
                group, turn.saved = turn.name.rpartition("/")[0], len(turn.tokens)
                pieces[group] = pieces.get(group, b"") + msgpack.packb([turn.call, turn.tokens])
        return events.SaveTokens(key=f"tokens/{next(self.keys)}", pieces=pieces) if pieces else None

    def read(self, turns, data=b"", store=None):
        for turn in turns:
            turn.reads += 1
        group = turns[0].name.rpartition("/")[0]
        request = events.ReadTokens(key=f"read/{next(self.keys)}", group=group, offset=len(data))
        self.request(request, partial(self.go_on_from, turns, data, store))

    def go_on_from(self, turns, data, store, reply):
        for turn in turns:
            turn.reads -= 1
        if data and store != reply.store:
            self.read(turns)
        elif len(data := data + reply.data) < reply.size:
            self.read(turns, data, reply.store)
        else:
            for (call, tokens), turn in itertools.product(msgpack.Unpacker(io.BytesIO(data)), turns):
                if call == turn.call:
                    self.run.seen["continued answer"] += not turn.tokens
                    turn.take(tokens)


class Borrower(MovingGenerator):
    borrows = True
