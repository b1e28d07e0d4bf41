"""The real controller, ledger and bus under stand-in workers, beside release 739afa5.

usage: python -m tools.bench.scale [workers] [throughput] [broadcasts] [memory] [ageing] [--rounds N]

With no piece named, all run. It needs Linux, the repository's history, and 10 GB in the temporary folder.
"""

import argparse
import os
import tempfile
from pathlib import Path

import transformers

from tests.support.models import make_model
from tools.bench.figures import ratios, spread
from tools.bench.scale_runs import CHECKOUT, NOT_SAVING, Figures, Load, Side, running, unpack_release
from tools.bench.scale_workers import peak_bytes

RELEASE = "739afa5"
GENERATORS, GRADERS = 256, 4
PAPERS_BATCH = 512
CHECKPOINT_MB = 1024
SMALL = Load(steps=1, answers=1, tokens=8, max_lag=1)


def between(start: Figures, end: Figures, figure: str) -> float:
    return float(end[figure] - start[figure])


def group_ms(start: Figures, end: Figures, groups: int) -> float:
    return 1000 * between(start, end, "controller_s") / groups


class Benchmark:
    def __init__(self, home: Path, rounds: int) -> None:
        self._home, self._rounds = home, rounds
        self._model = make_model(home / "model", max_position_embeddings=1 << 14)
        self._release: Side | None = None

    def workers(self) -> None:
        load, costs_ms = SMALL._replace(steps=7, batch=1024, max_concurrent=1), []
        for count in (100, 1000):
            figures = self._run(CHECKOUT, load, count - GRADERS - 1, marks=[2, 6])
            start, end = figures["marks"]
            costs_ms.append(group_ms(start, end, 4 * load.batch))
            print(
                f"{count:,} workers under a soft limit of {CHECKOUT.file_limit:,} open files: all joined in "
                f"{figures['joining_s']:.1f} s and finished a run. The controller had {end['files']:,} files "
                f"open, and a small group cost it {costs_ms[-1]:.2f} ms, heartbeats included."
            )

    def throughput(self) -> None:
        load = Load(steps=8)
        release, *ours = sides = [*self._sides(), NOT_SAVING]
        rates: dict[Side, list[float]] = {side: [] for side in sides}
        for turn in range(self._rounds):
            for side in sides[:: -1 if turn % 2 else 1]:
                start, end = self._run(side, load, GENERATORS, marks=[0, load.steps])["marks"]
                rates[side].append(load.all_tokens / between(start, end, "wall_s") / 1e6)
                print(
                    f"  {side.name}: {rates[side][-1]:.1f}M tokens/s, with "
                    f"{between(start, end, 'controller_s'):.1f} s of the controller's processor time and "
                    f"{between(start, end, 'workers_s'):.1f} s of the stand-ins'"
                )
        print(f"{GENERATORS} generators, 16 answers of 8,000 tokens, in million tokens a second:")
        for side, side_rates in rates.items():
            print(f"  {side.name}: {spread(side_rates, 1)}")
        for side in ours:
            print(f"  {side.name}, over {RELEASE}: {ratios(rates[side], rates[release])}")

    def broadcasts(self) -> None:
        load = Load(steps=4, batch=PAPERS_BATCH, max_lag=1)
        print(f"batches of {PAPERS_BATCH} groups, and a checkpoint of {CHECKPOINT_MB:,} MB each step:")
        for side in self._sides():
            with running(side, self._model, load) as run:
                run.start_workers(generators=GENERATORS, graders=GRADERS)
                run.start_workers(checkpoint_mb=CHECKPOINT_MB)
                figures = run.finish(load)
            print(
                f"  {side.name}: a repeated PolicyVersion was at most {figures['late_s']:.2f} s late, and "
                f"a new one came at most {figures['commit_s']:.2f} s after StepDone"
            )

    def memory(self) -> None:
        """All five batches start at once, and their answers wait for the graders, which join late."""
        load = Load(steps=5, batch=PAPERS_BATCH, max_concurrent=256)
        groups = load.steps * load.batch
        with running(CHECKOUT, self._model, load) as run:
            run.start_workers(generators=GENERATORS)
            while run.status().running_groups < groups:
                run.pause(0.5)
            run.pause(10)
            peaks = [peak_bytes(run.controller.pid)]
            run.start_workers(graders=GRADERS)
            while run.status().ready_groups < groups:
                run.pause(0.5)
            peaks.append(peak_bytes(run.controller.pid))
            run.start_workers(marks=[load.steps])
            peaks.append(run.finish(load)["marks"][0]["peak_bytes"])
        print(f"the controller's peak memory, with {load.steps} batches of {PAPERS_BATCH} groups:")
        for when, peak in zip(
            ("waiting for graders", "waiting for the trainer", "trained"), peaks, strict=True
        ):
            print(f"  {when}: {peak / 1e6:.0f} MB")

    def ageing(self) -> None:
        young, old, deep, batch = [], [], [], SMALL.batch
        for _ in range(self._rounds):
            marks = self._run(CHECKOUT, SMALL._replace(steps=102), 4, marks=[2, 12, 90, 100])["marks"]
            young.append(group_ms(marks[0], marks[1], 10 * batch))
            old.append(group_ms(marks[2], marks[3], 10 * batch))
            # Over a whole run, because a trainer that computes nothing empties the buffer as fast as it can.
            load = SMALL._replace(steps=64, max_lag=63)
            with running(CHECKOUT, self._model, load) as run:
                run.start_workers(generators=4, graders=GRADERS)
                while run.status().ready_groups < load.max_lag * batch:
                    run.pause(0.5)
                run.start_workers(marks=[load.steps])
                deep.append(1000 * run.finish(load)["marks"][0]["controller_s"] / (load.steps * batch))
        print(f"controller's time for a small group: {spread(young)} ms")
        print(f"  after 11,520 groups: {ratios(old, young)} times that")
        print(
            f"  with 8,192 groups in the buffer, not 256, start-up included: {ratios(deep, young)} times that"
        )

    def _sides(self) -> list[Side]:
        self._release = self._release or unpack_release(RELEASE, self._home / "release")
        return [self._release, CHECKOUT]

    def _run(self, side: Side, load: Load, generators: int, marks: list[int]) -> Figures:
        with running(side, self._model, load) as run:
            run.start_workers(generators=generators, graders=GRADERS, marks=marks)
            return run.finish(load)


def main() -> None:
    pieces = ["workers", "throughput", "broadcasts", "memory", "ageing"]
    parser = argparse.ArgumentParser(usage=str(__doc__).partition("usage: ")[2])
    parser.add_argument("pieces", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.pieces) - set(pieces):
        parser.error(f"there is no piece called {min(unknown)}")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(CUDA_VISIBLE_DEVICES="", XDG_CONFIG_HOME=home, OMP_NUM_THREADS="1")
        os.environ.pop("AREAL_BUS_KEY_FILE", None)
        benchmark = Benchmark(Path(home), options.rounds)
        for piece in options.pieces or pieces:
            getattr(benchmark, piece)()


if __name__ == "__main__":
    main()
