"""Images cross the bus once, are on disk before their groups, and stay as long as anything needs them."""

import asyncio
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import uvloop

from areal_bus import events
from areal_bus.bus.images import BusImages
from areal_bus.controller.branching import branch
from areal_bus.controller.images import ImageServer, KeptImages
from areal_bus.controller.journal import one_by_one
from areal_bus.controller.resuming import prepare_resume
from areal_bus.errors import RunFailed
from areal_bus.records import Group, ImageSpan
from areal_bus.store import kept_images
from areal_bus.store.damage import Damaged
from areal_bus.store.folder import RunFolder
from areal_bus.store.kept_images import digests_in, files_of_groups, image_files, read_image
from areal_bus.store.rollouts import read_rollouts
from tests.controller import simulation, workers
from tests.controller.damaged_runs import SOME_FAULTS, audit_accounts, repair
from tests.controller.simulation import Faults, Simulation
from tests.observe.written_runs import add_batch
from tests.support.pictures import group_seeing
from tests.support.runs import write_rows
from tests.support.vision import image

OF_ROWS = [image(seed) for seed in range(40)]
BY_DIGEST = {one.digest: one for one in OF_ROWS}
ADDED = image(100)


class AtOnce:
    """A journal with no thread."""

    is_idle = True

    def write(self, *changes, then=lambda: None):
        for change in (*changes, then):
            change()

    def call(self, change, then):
        then(change())


def on_disk(folder):
    return {digest for digest, _ in image_files(folder)}


@pytest.fixture
def bus(tmp_path):
    folder, crossed = RunFolder(tmp_path), Counter()
    server = ImageServer(KeptImages(folder, BY_DIGEST.get), AtOnce(), AtOnce())

    async def request(event):
        await asyncio.sleep(0)
        replies = []
        server.answer(event, replies.append)
        crossed[event.digest] += any(getattr(sent, "data", None) for sent in (event, *replies))
        return replies[0]

    return SimpleNamespace(folder=folder, crossed=crossed, server=server, request=request)


def test_an_image_is_fetched_once_while_the_cache_has_room_for_it(bus):
    first, second, third = OF_ROWS[:3]
    store = BusImages(bus.request, max_bytes=int(2.5 * len(first.data)))

    async def play():
        asks = [asyncio.create_task(store.get(first.digest)) for _ in range(8)]
        await asyncio.sleep(0)
        asks.pop(0).cancel()
        assert {got.data for got in await asyncio.gather(*asks)} == {first.data}
        for wanted in (second, first, third, first, second):
            assert (await store.get(wanted.digest)).data == wanted.data
        with pytest.raises(RunFailed, match="does not have the image"):
            await store.get(ADDED.digest)

    uvloop.run(play())
    assert [bus.crossed[one.digest] for one in (first, second, third)] == [1, 2, 1]


def test_other_bytes_than_the_digests_are_refused(bus):
    async def wrong(event):
        return events.ImageFile(key=event.key, data=b"other")

    with pytest.raises(RunFailed, match="arrived damaged"):
        uvloop.run(BusImages(wrong).get(ADDED.digest))
    assert not uvloop.run(bus.request(events.KeepImage(key="k", digest=ADDED.digest, data=b"other"))).kept
    assert not on_disk(bus.folder)


def test_only_what_the_controller_lacks_is_uploaded(bus):
    async def play():
        for store in (BusImages(bus.request), BusImages(bus.request)):
            await asyncio.gather(*(store.put(one) for one in (ADDED, OF_ROWS[0]) * 4))

    uvloop.run(play())
    assert +bus.crossed == {ADDED.digest: 1}
    assert all(read_image(bus.folder, one.digest).data == one.data for one in (ADDED, OF_ROWS[0]))


def test_an_image_stays_while_work_that_may_have_added_it_runs(bus, monkeypatch):
    monkeypatch.setattr(kept_images, "_BLOCK", 37)  # so that digests lie across blocks
    stored, late, folder = image(101), image(102), bus.folder
    for one in (ADDED, stored):
        uvloop.run(BusImages(bus.request).put(one))
    add_batch(folder, 1, [group_seeing(stored)])
    folder.image("0" * 32).write_text("a user's file")
    restarted = ImageServer(KeptImages(folder, BY_DIGEST.get), AtOnce(), AtOnce())
    for running in ({"g1", "g2"}, {"g2", "g3"}):
        restarted.tidy(running)
    restarted.answer(events.KeepImage(key="k", digest=late.digest, data=late.data), lambda _: None)
    assert ADDED.digest in on_disk(folder)
    restarted.tidy({"g3"})
    assert on_disk(folder) == {stored.digest, late.digest, "0" * 32}
    folder.rollouts(1).unlink()
    restarted.conclude()
    assert on_disk(folder) == {"0" * 32}


def test_an_image_stays_for_a_group_that_waits_for_the_disk_while_its_lease_ends(tmp_path):
    kept, storing = KeptImages(RunFolder(tmp_path), BY_DIGEST.get), simulation.SteppedJournal(one_by_one)
    server = ImageServer(kept, storing, AtOnce())
    kept.keep(ADDED.digest, ADDED.data)
    server.tidy({"g1"})
    storing.write(lambda: kept.require([ADDED.digest]))
    for _ in range(3):
        server.tidy(set())
    storing.step(), storing.step()
    assert on_disk(RunFolder(tmp_path)) == {ADDED.digest}


@pytest.fixture
def seeing_run(tmp_path, monkeypatch):
    """Each simulated group has seen its row's image, and images are tidied as often as can be."""
    storage, tick, runs = simulation.Storage, Simulation.tick, []

    def group(raw_prompt_ids, answers):
        digest = OF_ROWS[raw_prompt_ids[0] % len(OF_ROWS)].digest
        span = ImageSpan(digest=digest, token=0, start=0, end=1)
        return Group(raw_prompt_ids=raw_prompt_ids, answers=answers, prompt_images=[span])

    def tick_and_tidy(run, *arguments):
        tick(run, *arguments)
        coordinator = run.coordinator
        run.storage.images.tidy(
            {*coordinator.buffer.running.oldest_first(), *coordinator.evaluations.open_versions}
        )
        assert set().union(*map(digests_in, files_of_groups(run.folder))) <= on_disk(run.folder) | run.lost

    def start(seed, faults, *settings):
        runs.append(Simulation(tmp_path / "run", seed, faults, settings))
        runs[0].lost = set()
        return runs[0]

    monkeypatch.setattr(workers, "Group", group)
    monkeypatch.setattr(simulation, "Storage", lambda *given: storage(*given, BY_DIGEST.get))
    monkeypatch.setattr(Simulation, "tick", tick_and_tidy)
    monkeypatch.setattr(simulation.SteppedJournal, "is_idle", property(lambda self: not self.queued), False)
    yield start
    runs[0].ledger.close()


@pytest.mark.parametrize("seed", range(4))
def test_stored_groups_always_have_their_images_and_pruned_ones_free_theirs(seeing_run, seed):
    run = seeing_run(seed, SOME_FAULTS, "train.steps=12", "keep.rollouts=1", "keep.checkpoints.best=0")
    folder = run.run_to_the_end().folder
    last = {digest for one in read_rollouts(folder.rollouts(12)) for digest in one.group.image_digests}
    assert last and last <= on_disk(folder) and OF_ROWS[5].digest not in on_disk(folder)


def data_with_the_images(folder):
    for one in OF_ROWS:
        (folder / f"{one.digest}.png").write_bytes(one.data)
    rows = [{"question": "Why?", "image": f"{one.digest}.png", "answer": 1} for one in OF_ROWS]
    return f"data.train={write_rows(folder / 'rows.jsonl', rows)}"


@pytest.mark.parametrize("is_in_the_data", [True, False])
def test_repair_restores_a_lost_image_or_goes_back_to_before_it(seeing_run, is_in_the_data, tmp_path):
    settings = [
        "train.checkpoint_every=10",
        "train.steps=6",
        *[data_with_the_images(tmp_path)] * is_in_the_data,
    ]
    run = seeing_run(0, Faults(), *settings)
    run.run_until_killed(3)
    (damaged,) = next(read_rollouts(run.folder.rollouts(2))).group.image_digests
    run.folder.image(damaged).write_bytes(b"other")
    with pytest.raises(Damaged, match=f"{damaged} is damaged.*areal-bus repair"):
        prepare_resume(run.config)
    said = repair(run.folder)
    assert ("written again from the data: 1" if is_in_the_data else "to step 1, because") in said
    assert "is sound" in repair(run.folder)
    if is_in_the_data:
        before = on_disk(run.folder)
        shutil.move(run.folder.image(damaged).parent, tmp_path / "moved")
        assert "goes back" not in repair(run.folder) and damaged in on_disk(run.folder) <= before
    else:
        run.lost.add(damaged)  # a file of waiting groups still holds the group that was set aside
    prepare_resume(run.config)
    audit_accounts(run.resume(*settings))


def test_a_branch_has_the_images_of_the_evaluations_that_it_copies(seeing_run, tmp_path):
    run = seeing_run(0, Faults()).run_to_the_end()
    new = RunFolder(tmp_path / "branch")
    branch(run.folder, run.config.model_copy(update={"output": str(new.path)}), None)
    assert on_disk(new) == {one.digest for one in OF_ROWS[:2]}
