"""`areal-bus repair`: finding what is damaged, and returning a run folder to its newest sound state."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from areal_bus.config.load import read_config
from areal_bus.config.schema import Config
from areal_bus.controller.copies import wrong_copies
from areal_bus.controller.inspection import Part, Parts, copy_of_the_ledger, final_model, wrong_kinds
from areal_bus.controller.ledger import HeldGroup, Ledger
from areal_bus.controller.lost_images import found_in_the_data, lost_images
from areal_bus.controller.rebuilding import rebuild
from areal_bus.controller.resuming import ended_as
from areal_bus.controller.rewinding import forget_missing_weights, leave_stopped, rewind
from areal_bus.errors import UserError
from areal_bus.store.damage import Damaged
from areal_bus.store.data_record import read_data_record
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder, RunInfo
from areal_bus.store.kept_images import digests_in, write_image
from areal_bus.store.set_aside import SetAside


class Plan(NamedTuple):
    step: int  # the last batch that stays
    checkpoints: list[int]  # the sound ones
    damaged: list[Part]
    damaged_groups: list[tuple[HeldGroup, Part]]


class Repair:
    def __init__(self, folder: RunFolder, say: Callable[[str], object]) -> None:
        self._folder, self._say, self._aside = folder, say, SetAside(folder)
        self._findings: list[str] = []
        self._lost_images: set[str] = set()

    def run(self) -> None:
        folder = self._folder
        folder.require_a_known_format()
        with ExitStack() as stack:
            stack.enter_context(folder.lock.held("areal-bus repair"))
            for misfit in list(wrong_kinds(folder)):
                self._report(misfit)
                self._aside.move(misfit.path)
            try:
                copy: Ledger | None = stack.enter_context(copy_of_the_ledger(folder))
            except Damaged as damage:
                copy = None
                self._report(damage)
            self._mend_small_files(copy)
            self._mend_images()
            final = final_model(folder)
            if (final.path.exists() or ended_as(folder) == "finished") and self._is_damaged(final):
                self._aside.move(final.path)
                self._say("Resuming the run writes the final model again.")
            plan = self._plan(copy) if copy else None
            if self._findings:
                self._mend_the_ledger(plan)
        if self._aside.path.exists():
            self._say(f"Nothing was deleted. What was taken out or replaced is in {self._aside.path}")
        if self._findings:
            self._say(f"{folder.path} is repaired. The command that started the run resumes it.")
        else:
            self._say(f"{folder.path} is sound, and nothing was changed.")

    def _mend_small_files(self, ledger: Ledger | None) -> None:
        for path, text, damage in list(wrong_copies(self._folder, ledger)):
            if damage:
                self._report(damage)
                if text is None and path == self._folder.run_info:
                    self._say(
                        "The next resume's model and data are taken to be those that the run began with."
                    )
                    text = RunInfo(
                        id=os.urandom(6).hex(), model_fingerprint="", data_fingerprint=""
                    ).as_text()
                self._aside.move(path, *self._half_written())
                if text is not None:
                    write_atomically(path, text)

    def _mend_images(self) -> None:
        """One that an episode added is in no data set. Its loss matters only to groups not yet trained."""
        lost, config = lost_images(self._folder), self._config()
        for damage in lost.values():
            if damage.path.exists():
                self._report(damage)
                self._aside.move(damage.path)
        restored = []
        for image in found_in_the_data(lost, config) if config else ():
            write_image(self._folder, image)
            restored.append(lost.pop(image.digest))
        if restored:
            self._report(restored[0])
            self._say(f"Images that are written again from the data: {len(restored)}.")
        if lost:
            self._say(f"Images that stored answers saw, and that are gone for good: {len(lost)}.")
        self._lost_images = set(lost)

    def _plan(self, ledger: Ledger) -> Plan:
        """Training can go on from the newest sound checkpoint, through the sound batches that follow it."""
        parts = Parts(self._folder, ledger)
        recorded, batches = parts.checkpoints(), parts.batches()
        bad_checkpoints, bad_versions, bad_batches = map(self._damaged, (recorded, parts.versions(), batches))
        groups = parts.waiting_groups()
        bad_groups = [(group, part) for group, part in groups if self._is_damaged(part)]
        # A crash can leave one that the ledger had yet to record, or had already let go.
        unrecorded = (step for step in self._folder.numbered("checkpoints") if step not in recorded)
        checkpoints = [step for step in recorded if step not in bad_checkpoints]
        if bad_checkpoints:
            checkpoints += [step for step in unrecorded if not parts.checkpoint(step).damage()]
        unwritten = {group.step for group, _ in groups} - {group.step for group, _ in bad_groups}
        step, usable = max(checkpoints, default=0), (batches.keys() - bad_batches.keys()) | unwritten
        if self._lost_images:
            usable -= {
                number for number, part in batches.items() if digests_in(part.path) & self._lost_images
            }
        while step < parts.released and step + 1 in usable:
            step += 1
        damaged = [*bad_checkpoints.values(), *bad_versions.values(), *bad_batches.values()]
        if bad_answers := list(filter(self._is_damaged, parts.evaluations())):
            self._say("An evaluation whose answers are set aside keeps its line in eval.jsonl.")
        return Plan(step, checkpoints, damaged + bad_answers, bad_groups)

    def _mend_the_ledger(self, plan: Plan | None) -> None:
        """Without a plan, it is built again."""
        folder, config = self._folder, self._config()
        (self._aside.copy if plan else self._aside.move)(*folder.ledger_files)
        self._aside.move(*self._half_written())
        self._aside.copy(folder.run_info, folder.status, folder.data_reading)
        self._aside.copy(folder.metrics, folder.evals, folder.history)
        with closing(Ledger(folder)) as ledger:
            ledger.transact([partial(self._go_to_a_sound_state, ledger, plan, config)])
            if not ledger.oldest_waiting_file():
                self._aside.move(*folder.numbered("waiting").values())
            has_finished = ended_as(folder) == "finished" and folder.final.exists()
            leave_stopped(ledger, str(folder.path.absolute()), config, keep_status=has_finished)

    def _go_to_a_sound_state(self, ledger: Ledger, plan: Plan | None, config: Config | None) -> None:
        """In one transaction, and files first. If we are killed, the next repair comes to the same plan."""
        if not plan:
            self._rebuild(ledger, config)
            plan = self._plan(ledger)
        reached = ledger.value("SELECT COUNT(checksum) FROM steps")
        self._describe(plan, reached)
        self._move_files_aside(plan, goes_back=plan.step < reached)
        self._carry_out(plan, ledger)

    def _rebuild(self, ledger: Ledger, config: Config | None) -> None:
        self._say("The ledger is built again from the folder's other files.")
        for note in rebuild(ledger, config.train.batch_size if config else 0):
            self._say(note)
        if not self._folder.data_reading.exists() and config and config.data.bad_rows == "skip":
            self._say("No record is left of skipped rows, so a few tasks may be trained twice or not at all.")

    def _move_files_aside(self, plan: Plan, goes_back: bool) -> None:
        folder = self._folder
        self._aside.move(*(part.path for part in plan.damaged))
        self._aside.copy(*{part.path for _, part in plan.damaged_groups})  # they hold sound groups too
        for kind in ("checkpoints", "weights", "rollouts"):
            self._aside.move(*(path for step, path in folder.numbered(kind).items() if step > plan.step))
        for step, path in folder.numbered("evaluations").items():
            if step > plan.step and (files := folder.evaluation_files(step)):
                self._aside.move(*files)
                with suppress(OSError):  # it also holds files of the user's
                    path.rmdir()
        if goes_back:
            self._aside.move(folder.final, folder.trackers)
            # Workers that outlived the controller hold the later weights. Another id keeps them out.
            info = folder.info()
            info.id, info.former_ids = os.urandom(6).hex(), [*info.former_ids, info.id]
            folder.write_info(info)

    def _carry_out(self, plan: Plan, ledger: Ledger) -> None:
        recorded, history = ledger.checkpoint_checksums(), ledger.history()
        ledger.forget_checkpoints(recorded)
        for step in plan.checkpoints:
            ledger.record_checkpoint(step, recorded.get(step), verified=True)
        ledger.forget_answers(group for group, _ in plan.damaged_groups)
        if plan.step < history.released or not ledger.found_format:
            rewind(ledger, plan.step, read_data_record(self._folder))
        forget_missing_weights(ledger)
        ledger.record_incarnation(history.incarnation + 1, 0, 0)  # a surviving trainer must start again
        ledger.remember_files()

    def _describe(self, plan: Plan, reached: int) -> None:
        start, step = max(plan.checkpoints, default=0), min(plan.step, reached)
        if step < reached:
            self._say(
                f"The run goes back from step {reached} to step {step}, because no sound checkpoint and "
                "batches lead further. The later steps' tasks are trained again."
            )
            if self._folder.final.exists():
                self._say("The final model is set aside, so that the run does not write over it.")
        if start < step:
            origin = f"the checkpoint of step {start}" if start else "the initial model"
            self._say(f"A resume replays the stored batches up to step {step}, starting from {origin}.")
        weights = self._folder.weights(step)
        if step and (not weights.exists() or weights in (part.path for part in plan.damaged)):
            self._say(f"A resume writes the weights of step {step} again.")
        if plan.damaged_groups:
            self._say("Damaged groups are generated again. Those that the run had dropped stay dropped.")

    def _half_written(self) -> list[Path]:
        """What a killed writer has left, which writing that file again would delete."""
        return list(self._folder.path.glob(".*.partial"))

    def _damaged(self, parts: Mapping[int, Part]) -> dict[int, Part]:
        return {step: part for step, part in parts.items() if self._is_damaged(part)}

    def _is_damaged(self, part: Part) -> bool:
        if damage := part.damage():
            self._report(damage)
        return damage is not None

    def _report(self, damage: Damaged) -> None:
        if damage.finding not in self._findings:
            self._findings.append(damage.finding)
            self._say(damage.finding)

    def _config(self) -> Config | None:
        with suppress(UserError):
            return read_config(self._folder.config)
        return None
