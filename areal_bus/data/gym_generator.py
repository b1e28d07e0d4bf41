"""The process that runs a generator of reasoning-gym, and prints a row for each task."""

import dataclasses
import datetime
import difflib
import functools
import itertools
import json
import random
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import xxhash

from areal_bus.data.own_scoring import GYM
from areal_bus.errors import UserError
from areal_bus.system.processes import die_with_parent

_HELD_OUT_ONE_IN = 5
_MOST_MISSES = 200  # in a row
_SEED_STRIDE = 1_000_003  # the library seeds task i with seed + i, so close seeds would share their tasks


class _FixedDate(datetime.date):
    @classmethod
    def today(cls) -> Any:
        return cls(2025, 1, 1)


def generate(name: str, options: dict[str, Any], size: int, seed: int, held_out: bool) -> Iterator[Any]:
    """A question's own text decides whether it is held out, so no question is in both kinds of set."""
    made = misses = 0
    for entry in _entries(name, options, size, seed * _SEED_STRIDE % 2**31):
        if isinstance(entry, Exception) or entry["answer"] == "" or _is_held_out(entry) != held_out:
            misses += 1
            if misses == _MOST_MISSES:
                why = f"fails with {entry!r}" if isinstance(entry, Exception) else "has too few questions"
                raise UserError(f"with these options, the generator {why}.")
            continue
        scoring = {"name": name, "options": options, "metadata": entry["metadata"]}
        yield {"question": entry["question"], "answer": entry["answer"], GYM: scoring}
        made, misses = made + 1, 0
        if made == size:
            return


def _is_held_out(entry: dict[str, Any]) -> bool:
    return xxhash.xxh32_intdigest(entry["question"].encode()) % _HELD_OUT_ONE_IN == 0


def _entries(name: str, options: dict[str, Any], chunk: int, first_seed: int) -> Iterator[Any]:
    """Without end. Some generators give up on a few seeds, and then the entry is their error."""
    reasoning_gym = _library()
    _require_known(name, options, reasoning_gym.factory.DATASETS)
    for seed in itertools.count(first_seed, chunk):
        _seed_globals(seed)
        try:
            dataset = reasoning_gym.create_dataset(name, size=chunk, seed=seed, **options)
        except Exception as error:
            raise UserError(f"the generator refuses these options: {' '.join(str(error).split())}") from None
        for index in range(chunk):
            _seed_globals(seed + index)
            try:
                yield dataset[index]
            except Exception as error:
                yield error


@functools.cache
def _library() -> Any:
    import reasoning_gym

    reasoning_gym.arithmetic.time_intervals.date = _FixedDate  # or a run could not resume on another day
    rule = reasoning_gym.cognition.number_sequences.PatternRule
    apply = rule.apply

    def apply_to_a_small_term(self: Any, sequence: list[int], position: int) -> Any:
        """The generator discards a sequence that passes 1,000, but first it may square it for hours."""
        if abs(sequence[position]) > 1000:
            raise OverflowError
        return apply(self, sequence, position)

    rule.apply = apply_to_a_small_term
    return reasoning_gym


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def _require_known(name: str, options: dict[str, Any], generators: dict[str, Any]) -> None:
    if name == "composite":
        raise UserError("to mix generators, give data.train a list of them.")
    if name not in generators:
        close = difflib.get_close_matches(name, generators)
        names = ", ".join(close or sorted(generators.keys() - {"composite"}))
        raise UserError(f"no such generator. {'The closest are' if close else 'There are'}: {names}.")
    known = [field.name for field in dataclasses.fields(generators[name][1])]
    if unknown := [option for option in options if option not in known]:
        raise UserError(f'{name} has no option "{unknown[0]}". It has: {", ".join(known)}.')


def main() -> None:
    die_with_parent()
    output = sys.stdout
    try:
        with redirect_stdout(sys.stderr):  # some generators print
            for row in generate(**json.loads(sys.argv[1])):
                print(json.dumps(row, default=str), file=output)
    except UserError as error:
        sys.exit(f"\n{error}")


if __name__ == "__main__":
    main()
