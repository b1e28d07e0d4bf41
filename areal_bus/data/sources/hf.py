"""Data sets on the Hugging Face hub: `hf:OWNER/NAME[:SUBSET[:SPLIT]]`."""

from collections.abc import Iterator
from typing import Any

from areal_bus.errors import UserError


def rows(source: str, held_out: bool) -> Iterator[dict[str, Any]]:
    name, subset, split, *_ = [*source.split(":"), "", ""]
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name}: no such file. For a Hugging Face data set, install the [datasets] extra."
        ) from None
    try:
        splits = datasets.load_dataset(name, subset or None)
    except Exception as error:  # its errors, the hub's and the HTTP client's have no common base
        raise UserError(
            f"{name}: no such file, and Hugging Face did not provide it "
            f"({' '.join(str(error).split())[:300]}). The form is OWNER/NAME[:SUBSET[:SPLIT]]."
        ) from None
    usual = [*(("test", "validation") if held_out else ("train",)), *(splits if len(splits) == 1 else ())]
    chosen = split or next((choice for choice in usual if choice in splits), "")
    if chosen not in splits:
        raise UserError(f"{name}: name one of its splits ({', '.join(splits)}), as in {name}:{subset}:SPLIT.")
    # Few at a time, because a row may hold images.
    for batch in splits[chosen].with_format("arrow").iter(64):
        yield from batch.to_pylist()
