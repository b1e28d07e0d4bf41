"""The controller: it owns the data order, the buffer, the leases and the ledger.

Four loops run side by side, and what they write goes to threads, so that none of them blocks:
- the hub waits for events, and hands each to the `Coordinator`, which makes every decision;
- storage waits for the coordinator's changes, commits them, and lets out the events that rest on them;
- `keep_time` waits for the next heartbeat, to expire leases and repeat the policy version;
- tracking waits for a tracker's process to end, to start it again.
"""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial

import structlog

from areal_bus import events
from areal_bus.bus.hub import Hub
from areal_bus.bus.keys import ensure_key, key_file
from areal_bus.bus.registry import registered
from areal_bus.bus.sockets import Address, Sockets
from areal_bus.controller.coordinator import Coordinator
from areal_bus.controller.journal import Journal
from areal_bus.controller.ledger import Ledger
from areal_bus.controller.outcomes import recall
from areal_bus.controller.reordering import continue_order, given_tasks
from areal_bus.controller.resuming import open_run, resume_line
from areal_bus.controller.status import run_status
from areal_bus.controller.storage import Storage
from areal_bus.controller.teachers import record_the_teacher
from areal_bus.controller.waiting import StallReports, waiting_for
from areal_bus.errors import EndsTheRun, Fatal, describe
from areal_bus.events import BadEvent
from areal_bus.inputs import Inputs
from areal_bus.launch.file_limit import require_enough_files
from areal_bus.models.precision import precision_for_run
from areal_bus.observe.tracking import Tracking
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder
from areal_bus.store.space import naming_a_full_disk
from areal_bus.system.threads import SerialThread, race

log = structlog.get_logger()
# The end of the run is repeated until every worker has said goodbye, or for 5 s.
END_BROADCASTS, END_INTERVAL_S = 20, 0.25


class Controller:
    def __init__(self, hub: Hub, coordinator: Coordinator) -> None:
        self.inputs = coordinator.inputs
        self.config = coordinator.config
        self.hub = hub
        self.coordinator = coordinator
        self.storage, self.journal = coordinator.storage, coordinator.journal
        self.folder = coordinator.folder
        self.tracking = Tracking(self.config)
        self.dtype = self.config.dtype
        hub.limit_results(coordinator.gradings.travelling_bytes, coordinator.gradings.can_hold)

    async def run(self, stop_requested: asyncio.Event) -> None:
        try:
            with naming_a_full_disk(self.folder.path):
                await race(
                    self.hub.serve(self.reply_to_query, self.handle, self.storage.room),
                    self.storage.run(),
                    self.keep_time(stop_requested),
                    self.tracking.run(),
                )
        except* EndsTheRun as failures:  # the disk is full, or a waiting group is damaged
            self.coordinator.state, self.coordinator.error = "failed", describe(failures)
            with suppress(OSError):
                write_atomically(self.folder.status, self.status().model_dump_json())
            await self.announce_the_end()
        if self.coordinator.error:
            raise Fatal(f"the run failed: {self.coordinator.error}")

    def handle(self, sender: str, event: events.Event) -> None:
        if isinstance(event, events.ReadImage | events.KeepImage):
            self.storage.images.answer(event, partial(self.hub.send, sender))
        else:
            self.coordinator.handle(sender, event)

    def reply_to_query(self, sender: str, query: events.Event) -> events.Event:
        match query:
            case events.Join():
                return self.welcome(sender, query)
            case events.Stop():
                self.coordinator.stop(query.error)
                self.save_status()  # so that a supervisor does not restart us into running
                return self.status()
            case events.Died():
                self.coordinator.remove_dead_worker(query)
                return self.status()
            case events.OfferDevices():
                return self.coordinator.rebalancing.hear(query, self.coordinator.state == "running")
            case events.AskConfig():
                return events.Settings(config_json=self.config.model_dump_json())
            case events.AskStatus():
                return self.status()
        raise BadEvent(f"{type(query).__name__} is not a query")

    def welcome(self, name: str, join: events.Join) -> events.Event:
        if refusal := self.coordinator.join(name, join):
            return refusal
        self.hub.open_work_queue(name)
        teacher = self.inputs.teacher
        return events.Welcome(
            config_json=self.config.model_dump_json(),
            ports=self.hub.ports,
            model_fingerprint=self.inputs.exact_model_fingerprint,
            code_fingerprints=self.inputs.code_fingerprints,
            needs_sandbox=self.inputs.needs_sandbox,
            bind_host=self.hub.bind_host,
            dtype=self.dtype,
            model_commit=self.inputs.model_commit,
            teacher_fingerprint=teacher.fingerprint if teacher else None,
            teacher_commit=teacher.commit if teacher else None,
        )

    def read_dtype(self) -> None:
        """`dtype: auto` becomes the precision of the published weights, which generators may not see."""
        self.dtype = precision_for_run(self.dtype, self.folder)

    async def keep_time(self, stop_requested: asyncio.Event) -> None:
        """Returns when the run has ended and its workers know."""
        coordinator = self.coordinator
        saved, stalls = None, StallReports(self.config.recovery.report_stall_s, time.monotonic)
        while not coordinator.ended:
            if stop_requested.is_set():
                coordinator.stop()
            self.folder.lock.require_ours()
            coordinator.tick()
            if saved != (current := (coordinator.state, coordinator.versions.committed)):
                saved = current
                self.save_status()
                self.journal.write(self.read_dtype)
                running = coordinator.buffer.running.oldest_first()
                self.storage.images.tidy({*running, *coordinator.evaluations.open_versions})
            if seconds := stalls.due(coordinator.versions.committed):
                log.warning(f"no step for {seconds:.0f} s: waiting for {waiting_for(coordinator)}")
            await asyncio.sleep(self.config.bus.heartbeat_s)
        log.info("run ended", state=coordinator.state, version=coordinator.versions.committed)
        if coordinator.state == "stopped" and (missing := coordinator.training.missing_checkpoint()):
            log.warning(missing)
        coordinator.conclude()
        self.save_status()
        await self.journal.flush()
        await self.announce_the_end()
        await self.storage.flush()
        self.storage.images.conclude()
        await self.storage.flush()
        if await self.tracking.finish():
            self.save_status()
            await self.journal.flush()

    async def announce_the_end(self) -> None:
        coordinator = self.coordinator
        for _ in range(END_BROADCASTS):
            self.hub.broadcast(events.RunEnded(state=coordinator.state, error=coordinator.error))
            await asyncio.sleep(END_INTERVAL_S)
            if not coordinator.workers.by_name:
                return

    def save_status(self) -> None:
        self.journal.write(
            partial(self.storage.ledger.write_file, self.folder.status, self.status().model_dump_json())
        )

    def status(self) -> events.Status:
        run = self.coordinator
        warnings = [*self.tracking.warnings, *run.retention.warnings]
        if run.state == "stopped" and (missing := run.training.missing_checkpoint()):
            warnings.append(missing)
        return run_status(run, self.hub.ports, self.hub.rejected, warnings)


async def main(inputs: Inputs, bind: Address, stop_requested: asyncio.Event) -> None:
    require_enough_files(inputs.config)
    config, folder, disk = inputs.config, RunFolder(inputs.config.output), SerialThread("ledger")
    with naming_a_full_disk(folder.path), folder.locked(), Sockets(ensure_key()) as sockets:
        info = open_run(inputs)
        hub = Hub(sockets, info.id, bind, info.ports)
        ledger = await disk(Ledger, folder)
        try:
            await disk(ledger.transact, [ledger.adopt_restored_version])
            await disk(record_the_teacher, inputs.teacher, info, ledger)
            history = await disk(ledger.history)
            await disk(ledger.rebuild_files)
            task_memory = await disk(recall, ledger)
            order = await disk(continue_order, inputs, history, given_tasks(ledger), task_memory)
            journal, max_bytes = Journal(ledger.transact, disk), (config.buffer.memory_mb << 20) // 2
            storage = Storage(ledger, journal, max_bytes, row_images=inputs.image)
            coordinator = Coordinator(inputs, history, storage, hub, time.monotonic, order, task_memory)
            info.pid, info.address, info.ports = os.getpid(), str(hub.address), hub.ports
            folder.write_info(info)
            await disk(ledger.transact, [ledger.remember_files])
            write_atomically(folder.address, f"{hub.address}\n")
            version = coordinator.versions.committed
            log.info("listening", output=config.output, version=version, key=str(key_file()))
            if history.released:
                log.info(resume_line(version, history.checkpoint))
            roles = "|".join(coordinator.workers.roles)
            log.info(f"join with: areal-bus run --role {roles} --controller {hub.address}")
            controller = Controller(hub, coordinator)
            await disk(controller.read_dtype)
            with registered(hub.address, config.output):
                await controller.run(stop_requested)
        finally:
            await disk(ledger.close)
            disk.close()
