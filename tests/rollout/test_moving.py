"""Saving, continuing and moving answers in one process, with real engines and a stand-in for the bus."""

import asyncio
import random
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import torch

from areal_bus import Config, events
from areal_bus.bus import codec
from areal_bus.engines.protocol import Completion, ModelInput, Sampling
from areal_bus.records import Progress, Task
from areal_bus.rollout.chat import Chat
from areal_bus.rollout.episode import RolloutServices
from areal_bus.rollout.groups import roll_out
from areal_bus.rollout.moving import saving
from areal_bus.rollout.moving.answers import Answers
from areal_bus.rollout.moving.calls import Call
from areal_bus.rollout.moving.pieces import Piece, assemble, part, unpack_tokens
from areal_bus.rollout.stop_strings import ends_with_stop
from areal_bus.system.meter import Meter
from tests.support import experts, seeing
from tests.support.engines import running_engine
from tests.support.models import make_model, make_tokenizer, plain_model, worst_logprob_gap

PROMPT = [5, 9, 12, 7]
DECODE = make_tokenizer().decode


def tokens_of(ids):
    ids = list(ids)
    return Completion(ids, [-token / 4 for token in ids], [token % 3 for token in ids], [1] * len(ids))


def pieces_of(stint, inherited, ids, chance):
    cuts = [0, *sorted(chance.choices(range(len(ids)), k=4)), len(ids)]
    spans = pairwise(cuts)
    return [Piece("call", stint, inherited, start, tokens_of(ids[start:end])).pack() for start, end in spans]


@pytest.mark.parametrize("seed", range(30))
def test_pieces_give_the_last_stint_whatever_is_repeated_or_comes_between(seed):
    chance = random.Random(seed)
    first = list(range(40))
    second = [*first[:20], *range(100, 110)]  # shorter than what the first, a zombie, goes on to save
    other = [Piece("other", "a", 0, 0, tokens_of([7])).pack()]
    queues = [pieces_of("a", 0, first, chance), pieces_of("b", 20, second, chance), other]
    queues.append(pieces_of("b", 20, second, chance))  # sent again, and cut elsewhere
    sent = []
    while queues := [queue for queue in queues if queue]:
        sent.append(chance.choice(queues).pop(0))
        sent += chance.choices(sent, k=chance.randrange(2))
    assert assemble(b"".join(sent)) == {"call": tokens_of(second), "other": tokens_of([7])}


def test_tokens_after_a_gap_are_never_used():
    def piece(start, end, stint="a"):
        return Piece("call", stint, 0, start, tokens_of(range(start, end))).pack()

    assert assemble(piece(0, 3) + piece(5, 9)) == {"call": tokens_of(range(3))}
    assert assemble(piece(0, 3) + piece(3, 9, "another")) == {"call": tokens_of(range(3))}
    assert assemble(piece(0, 3) + piece(3, 9)[:-1]) == {"call": tokens_of(range(3))}
    assert assemble(piece(5, 9)) == {}
    assert assemble(piece(5, 9) + piece(0, 12)) == {"call": tokens_of(range(12))}


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_an_engine_may_give_its_arrays_scalars(array):
    tokens = tokens_of(range(5))
    given = Completion(*(list(array(values)) for values in (tokens.ids, tokens.logprobs, tokens.versions)))
    assert assemble(Call("g0", "call", given).new_piece()) == {"call": replace(tokens, nucleus_sizes=[])}


class Bus:
    """It does the controller's part. Each event passes through the codec."""

    def __init__(self, config):
        self.config, self.stored, self.hosts, self.images = config, defaultdict(bytes), {}, {}
        self.store, self.loses_replies, self.waiting = "first", False, {}

    def link(self):
        link = SimpleNamespace(config=self.config, meter=Meter(), send_heartbeat=bool)
        link.request, link.send = self.request, self.send
        return link

    async def request(self, request):
        match request := codec.decode(codec.encode("run", "generator", request)).event:
            case events.SaveTokens():
                for group, data in request.pieces.items():
                    self.stored[group] += data
                return events.Ack(key=request.key)
            case events.ReadTokens():
                data = self.stored[request.group]
                some = data[request.offset :][:200]
                return events.SavedTokens(key=request.key, data=some, size=len(data), store=self.store)
        reply = asyncio.get_running_loop().create_future()
        self.waiting[request.key] = request, reply
        self.forward(request)
        try:
            return await reply
        finally:
            del self.waiting[request.key]

    def forward(self, request):
        if host := self.hosts.get(request.answer):
            host.guests.take(request, lambda work: asyncio.create_task(work()))
        else:
            self.waiting[request.key][1].set_result(events.Sampled(key=request.key, tokens=None))

    def send(self, sampled):
        _, reply = self.waiting.get(sampled.key, (None, None))
        if reply and not reply.done() and not self.loses_replies:
            reply.set_result(sampled)

    async def get(self, digest):
        return self.images[digest]

    async def put(self, image):
        self.images[image.digest] = image

    def move(self, owned, host):
        """None is home."""
        former, self.hosts["g0/0"] = self.hosts.get("g0/0"), host
        if former:
            former.release_guests(["g0/0"])
        else:
            owned.hear(events.Move(lease=owned.work.lease, answer=0))


class Steps:
    """Lets a torch engine take only as many steps as it is given."""

    def __init__(self, engine):
        self.engine, self._step, self._left = engine, engine._step, 0
        engine._step = self._step_if_allowed

    def _step_if_allowed(self, arrived):
        if not self._left:
            self.engine._waiting += arrived
            return []
        before, finished = self.engine.sampled_tokens, self._step(arrived)
        self._left -= self.engine.sampled_tokens > before
        return finished

    async def take(self, count):
        self._left = count
        await until(lambda: not self._left)

    def go_on(self):
        self._left = -1


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture
async def start(tiny_model):
    """Gives a bus and generators. Each has `steps`, and an engine of its own."""
    async with AsyncExitStack() as stack:

        async def run_until_the_end(config, started):
            async with running_engine(config) as engine:
                started.set_result(engine)
                await asyncio.Future()

        async def start(count, model=tiny_model, **sections):
            sections = {"dtype": "float32", "data": {"train": "unused"}} | sections
            bus, generators = Bus(Config(model=str(model), output="unused", **sections)), []
            for _ in range(count):
                started = asyncio.get_running_loop().create_future()
                stack.callback(asyncio.create_task(run_until_the_end(bus.config, started)).cancel)
                generators.append(answers := Answers(bus.link(), engine := await started, DECODE, bus))
                answers.steps = Steps(engine)
            return bus, *generators

        yield start


def work(attempt=0, version=0, **fields):
    task, progress = (
        Task(row=0, prompt_json='"why"', columns_json="{}"),
        Progress(step=version, steps=9, epoch=0),
    )
    fields = {"continues": attempt > 0, "progress": progress, "answers": 1} | fields
    return events.Generate(lease=f"g0.{attempt}", task=task, evaluation=False, **fields)


async def begin(generator, sampling, *arguments, prompt=PROMPT, **fields):
    """A group of one answer, and the task of its one turn."""
    owned = generator.own(work(*arguments, **fields))
    await owned.read_saved()
    return owned, asyncio.create_task(owned.answers[0].generate(ModelInput.of(prompt), sampling))


async def test_a_turn_that_moves_three_times_keeps_each_tokens_logprob_version_and_nucleus(start, tmp_path):
    bus, owner, first, second = await start(3)
    folders = {0: bus.config.model, 1: make_model(tmp_path, seed=1, tie_word_embeddings=True)}
    await second.steps.engine.swap(folders[1], 1)
    owned, turn = await begin(owner, Sampling(20, 0.7, top_p=0.8, counts_nucleus=True))
    await owner.steps.take(3)
    bus.move(owned, first)
    await first.steps.take(2)
    await first.steps.engine.swap(folders[1], 1)
    await first.steps.take(2)
    assert (owner.running(), first.running()) == ({}, {"g0/0": 7})
    bus.move(owned, second)
    await second.steps.take(5)
    bus.move(owned, None)
    owner.steps.go_on()
    tokens = await turn
    assert tokens.versions == [0] * 5 + [1] * 7 + [0] * 8
    assert [generator.steps.engine.sampled_tokens for generator in (owner, first, second)] == [11, 4, 5]
    with torch.no_grad():
        logits = [plain_model(folders[n])(torch.tensor([PROMPT + tokens.ids])).logits[0, 3:] for n in (0, 1)]
    for place, version in enumerate(tokens.versions):
        chances = (logits[version][place] / 0.7).softmax(-1)
        sums = chances.sort(descending=True).values.cumsum(-1)
        size = int((sums < 0.8).sum()) + 1
        assert tokens.nucleus_sizes[place] == size
        expected = (chances[tokens.ids[place]] / sums[size - 1]).log().item()
        assert tokens.logprobs[place] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("ending", ["stop string", "stop id"])
@pytest.mark.parametrize("is_away", [False, True])
async def test_a_continued_turn_stops_where_it_would_have(start, ending, is_away):
    """Greedy, so that the turn is known. The stop string begins before the cut, and ends after it."""
    bus, dead, heir, host = await start(3)
    heir.steps.go_on()
    host.steps.go_on()
    whole = (await heir.engine.generate(ModelInput(PROMPT), Sampling(30, 0.0))).ids
    end = next(place for place in range(4, 30) if whole[place] not in whole[:place]) + 1
    stop = (DECODE(whole[end - 3 : end]),)
    sampling = Sampling(30, 0.0, stop_ids=frozenset({whole[end - 1]}))
    if ending == "stop string":
        sampling = Sampling(30, 0.0, should_stop=partial(ends_with_stop, DECODE, stop), stop_strings=stop)
    _, lost = await begin(dead, sampling)
    await dead.steps.take(end - 1)
    await dead.saver.save()
    lost.cancel()
    bus.hosts["g0/0"], sampler = host, (host if is_away else heir).steps.engine
    before = sampler.sampled_tokens
    for attempt in (1, 2):  # the second finds the turn finished
        _, turn = await begin(heir, sampling, attempt, away=[0] * is_away)
        assert (await turn).ids == whole[:end] and sampler.sampled_tokens == before + 1
        await heir.saver.save()


async def test_a_continued_turn_draws_new_random_numbers(start):
    """At this temperature the numbers alone decide the tokens."""
    _, generator = await start(1)
    generator.steps.go_on()
    sampling, engine = Sampling(16, 1e6, seed=3), generator.engine
    first = await engine.generate(ModelInput(PROMPT), sampling)
    assert (await engine.generate(ModelInput([8]), sampling)).ids == first.ids
    second = await Call("g0", "key", part(first, 0, 4)).run(engine, ModelInput(PROMPT), sampling)
    third = await Call("g0", "key", part(second, 0, 8)).run(engine, ModelInput(PROMPT), sampling)
    assert len(third.ids) == 16 and len({tuple(third.ids[start : start + 4]) for start in (0, 4, 8)}) == 3


async def test_a_host_sees_the_owners_images(start, tmp_path):
    model = seeing.checkpoint("qwen3_vl", tmp_path, 0)
    bus, owner, host = await start(2, model)
    prompt = seeing.shown(model, 3, seeing.WIDE, 2, seeing.TALL, 1, seeing.WIDE, 4)
    owned, turn = await begin(owner, Sampling(6, seed=1), prompt=prompt)
    await owner.steps.take(2)
    bus.move(owned, host)
    host.steps.go_on()
    tokens = await turn
    with torch.no_grad():
        plain = seeing.plain_logprobs(seeing.load_plain(model), model, prompt, tokens.ids).tolist()
    assert host.steps.engine.sampled_tokens == 4 and tokens.logprobs == pytest.approx(plain, abs=1e-3)


async def test_a_moved_turn_has_the_routes_of_its_last_stint_and_they_are_saved(start, tmp_path):
    model = experts.checkpoint("qwen3_moe", tmp_path)
    bus, owner, host = await start(2, model, experts={"replay_routing": True})
    owned, turn = await begin(owner, Sampling(9, records_routing=True))
    await owner.steps.take(3)
    bus.move(owned, host)
    await host.steps.take(2)
    await host.saver.save()
    host.steps.go_on()
    tokens = await turn
    expected = experts.plain_routes(experts.plain_experts_model(model), PROMPT, tokens.ids)
    assert tokens.routing == [0] * 4 + experts.completion_with(tokens.ids, expected).routing[4:]
    assert (np.sort(np.frombuffer(tokens.routes, np.uint8).reshape(expected[4:].shape)) == expected[4:]).all()
    await host.saver.save()
    assert list((await owner.saver.read("g0")).values()) == [tokens]


@pytest.mark.parametrize("is_told", [True, False], ids=["told", "every message lost"])
async def test_an_owner_goes_on_from_what_a_lost_host_had_saved(start, is_told):
    bus, owner, host = await start(2, bus={"heartbeat_s": 1e-6})
    bus.hosts["g0/0"] = host
    owned, turn = await begin(owner, Sampling(12), away=[0])
    await host.steps.take(5)
    await host.saver.save()
    await host.steps.take(2)
    (call,) = host.guests.calls()
    del bus.hosts["g0/0"]
    if is_told:
        owned.hear(events.HostLost(lease="g0.0", answer=0))
    else:
        bus.forward(next(iter(bus.waiting.values()))[0])
    owner.steps.go_on()
    assert (await turn).ids[:5] == call.tokens().ids[:5] and owner.steps.engine.sampled_tokens == 7


async def test_a_new_owner_finds_the_turn_running_on_its_host(start):
    bus, dead, heir, host = await start(3)
    bus.hosts["g0/0"] = host
    _, lost = await begin(dead, Sampling(12), away=[0])
    await host.steps.take(3)
    await host.saver.save()
    lost.cancel()
    await host.steps.take(4)
    _, turn = await begin(heir, Sampling(12), 1, away=[0])
    await until(lambda: any(key.startswith("g0.1") for key in bus.waiting))
    host.steps.go_on()
    assert len((await turn).ids) == 12 == host.steps.engine.sampled_tokens


async def test_after_the_controllers_restart_a_host_sends_its_tokens_and_its_reply_again(start):
    bus, owner, host = await start(2)
    bus.hosts["g0/0"], bus.loses_replies = host, True
    _, turn = await begin(owner, Sampling(6), away=[0])
    await host.steps.take(6)
    await until(lambda: not host.steps.engine.busy)
    await host.saver.save()
    bus.stored.clear()
    bus.loses_replies = False
    assert not turn.done()
    host._link.on_connect()
    await host.saver.save()
    assert list((await owner.saver.read("g0")).values()) == [await turn]


async def test_a_read_starts_over_when_the_controller_restarts_under_it(start):
    bus, generator = await start(1)
    bus.stored["g0"] = Piece("call", "a", 0, 0, tokens_of(range(50))).pack()

    async def restart_after_one(request):
        reply = await bus.request(request)
        bus.store, bus.stored["g0"] = "second", Piece("call", "b", 0, 0, tokens_of(range(9, 70))).pack()
        return reply

    generator._link.request = restart_after_one
    assert await generator.saver.read("g0") == {"call": tokens_of(range(9, 70))}


async def test_each_token_is_sent_once_in_events_of_bounded_size(start, monkeypatch):
    monkeypatch.setattr(saving, "_EVENT_BYTES", 1)
    bus, generator = await start(1)
    sent = []
    generator._link.request = lambda request: sent.append(request) or bus.request(request)
    owned = generator.own(work(answers=3))
    calls = (
        answer.generate(ModelInput(PROMPT), Sampling(6, seed=n)) for n, answer in enumerate(owned.answers)
    )
    turns = asyncio.gather(*calls)
    for count in (2, 0, 4):
        await generator.steps.take(count)
        await generator.saver.save()
    pieces = [Piece(*msgpack.unpackb(request.pieces["g0"])) for request in sent]
    assert [(piece.start, len(unpack_tokens(piece.tokens).ids)) for piece in pieces] == [(0, 2)] * 3 + [
        (2, 4)
    ] * 3
    assert sorted(tokens.ids for tokens in assemble(bus.stored["g0"]).values()) == sorted(
        tokens.ids for tokens in await turns
    )


@pytest.mark.parametrize("saves", [True, False])
async def test_a_guest_that_leaves_is_saved_once_more_and_then_forgotten(start, saves):
    bus, dead, host = await start(2, generator={"save_tokens": saves})
    bus.hosts["g0/0"] = host
    _, lost = await begin(dead, Sampling(12), away=[0])
    await host.steps.take(3)
    lost.cancel()
    host.release_guests(["g0/0"])
    await host.saver.save()
    assert [len(tokens.ids) for tokens in assemble(bus.stored["g0"]).values()] == [3] * saves
    assert not host.saver._departed and not host.running()
    await until(lambda: not host.steps.engine.busy)


async def test_a_group_that_starts_afresh_takes_no_tokens_of_an_older_version(start):
    _, dead, heir = await start(2)
    _, lost = await begin(dead, Sampling(12))
    await dead.steps.take(5)
    await dead.saver.save()
    lost.cancel()
    heir.steps.go_on()
    await (await begin(heir, Sampling(12), 1, 3))[1]
    assert heir.steps.engine.sampled_tokens == 12


async def test_an_engine_that_shows_no_unfinished_tokens_starts_a_moved_turn_again(start):
    bus, owner, host = await start(2)
    generate = owner.steps.engine.generate
    owner.steps.engine.generate = lambda prompt, sampling: generate(prompt, replace(sampling, on_start=None))
    owned, turn = await begin(owner, Sampling(8))
    await owner.steps.take(5)
    bus.move(owned, host)
    host.steps.go_on()
    assert len((await turn).ids) == 8 == host.steps.engine.sampled_tokens


async def test_a_turn_ends_where_its_hosts_engine_ends_it(start):
    bus, owner, host = await start(2)
    generate, bus.hosts["g0/0"] = host.steps.engine.generate, host
    host.steps.engine.generate = lambda prompt, sampling: generate(
        prompt, replace(sampling, max_new_tokens=3)
    )
    host.steps.go_on()
    _, turn = await begin(owner, Sampling(8), away=[0])
    assert len((await asyncio.wait_for(turn, 60)).ids) == 3


async def test_an_owner_saves_the_last_tokens_of_a_turn_that_has_just_moved(start):
    bus, owner, host = await start(2)
    owned, turn = await begin(owner, Sampling(8))
    await owner.steps.take(5)
    bus.move(owned, host)
    await until(lambda: bus.waiting)
    turn.cancel()
    await owner.saver.save()
    assert [len(tokens.ids) for tokens in assemble(bus.stored["g0"]).values()] == [5]


async def test_concurrent_calls_with_one_context_move_apart_and_a_cancelled_one_stays_cancelled(start):
    bus, owner, host, heir = await start(3)
    owned, first = await begin(owner, Sampling(10, seed=0))
    second, third = (
        asyncio.create_task(owned.answers[0].generate(ModelInput(PROMPT), Sampling(10, seed=seed)))
        for seed in (1, 2)
    )
    await until(lambda: len(owner.steps.engine._waiting) == 3)
    await owner.steps.take(4)
    begun = [call.tokens().ids for call in owned.calls()]
    third.cancel()
    bus.move(owned, host)  # in the same turn of the loop, so it must not swallow that
    await until(lambda: len(bus.waiting) == 2)
    host.steps.go_on()
    turns = [await first, await second]
    assert third.cancelled() and host.steps.engine.sampled_tokens == 12
    assert [turn.ids[:4] for turn in turns] == begun[:2] and begun[0] != begun[1]
    await host.saver.save()
    owned, again = await begin(heir, Sampling(10), 1)
    assert [await again, await owned.answers[0].generate(ModelInput(PROMPT), Sampling(10))] == turns


@pytest.mark.parametrize(("second_result", "reused"), [("two", 4 + 4 + 2), ("other", 4 + 4)])
async def test_an_episode_is_played_again_and_keeps_each_turn_whose_context_is_unchanged(
    start, monkeypatch, second_result, reused
):
    bus, dead, heir = await start(2)
    monkeypatch.setattr(Chat, "stop_ids_for", lambda *_: frozenset())
    chat, used = Chat(Path(bus.config.model), bus.config.data), []

    async def play(generator, attempt, results):
        async def agent(episode):
            for result in results:
                await episode.generate(4)
                used.append(result)
                await episode.append(result)
            await episode.generate(4)
            return 1.0

        services = RolloutServices(bus.config, generator.steps.engine, chat, agent, 999, None)
        owned = generator.own(work(attempt))
        await owned.read_saved()
        return (await roll_out(services, owned.work, owned)).group

    lost = asyncio.create_task(play(dead, 0, ["one", "two"]))
    await dead.steps.take(10)
    await dead.saver.save()
    saved = [token for call in dead.owned["g0.0"].calls() for token in call.tokens().ids]
    lost.cancel()
    heir.steps.go_on()
    group = await play(heir, 1, ["one", second_result])
    (answer,) = group.answers
    assert used == ["one", "two", "one", second_result]
    assert heir.steps.engine.sampled_tokens == 12 - reused and heir.ended() == {"g0.1/0": 12}
    assert answer.ids[answer.versions >= 0][:reused].tolist() == saved[:reused]
    tokens = group.prompt_ids, answer.ids, answer.logprobs, answer.versions
    assert worst_logprob_gap({0: bus.config.model}, *tokens) < 1e-4
