"""`areal-bus rollouts`: reading and exporting what the model wrote."""

from typing import Annotated

import structlog
import typer

from areal_bus.errors import UserError
from areal_bus.observe.export import STDOUT, answers_writer
from areal_bus.observe.rollouts import group_rows
from areal_bus.observe.stored_groups import Selection, StoredGroup, stored_groups
from areal_bus.observe.text import one_line
from areal_bus.observe.turn_lines import group_lines
from areal_bus.observe.vocabularies import require_vocabulary
from areal_bus.store.folder import RunFolder

log = structlog.get_logger()


def rollouts(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    text: Annotated[bool, typer.Option("--text", help="Add the prompt and the response as text.")] = False,
    evaluation: Annotated[
        bool, typer.Option("--eval", help="The evaluations' answers, not training's.")
    ] = False,
    step: Annotated[
        list[str] | None, typer.Option(metavar="STEPS", help="Only these steps: 3, 3-7, 3-, first or last.")
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option("--source", "--set", metavar="NAME", help="Only this source of a mix, or held-out set."),
    ] = None,
    row: Annotated[list[int] | None, typer.Option(min=0, metavar="N", help="Only this task.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only rewards of at least this.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Only rewards of at most this.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Print conversations for reading, not JSON.")] = False,
    output: Annotated[
        str, typer.Option(metavar="FILE", show_default=False, help="Write a .parquet or .jsonl file.")
    ] = STDOUT,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where the model's tokenizer is, if it has moved.")
    ] = None,
) -> None:
    """Print a run's stored answers as JSON Lines. It can add their text, filter them and write Parquet."""
    if show and output != STDOUT:
        raise UserError("--show prints for reading, and --output writes rows. Give one of them.")
    if tokenizer and not (text or show):
        raise UserError("--tokenizer is for --text or --show. Add one of them.")
    folder = RunFolder.existing(run)
    selection = Selection(evaluation, step or (), source or (), row or (), min_reward, max_reward)
    groups = stored_groups(folder, selection, log.warning)
    with answers_writer(output) as write:
        vocabulary = require_vocabulary(folder, tokenizer) if text or show else None
        for stored in groups:
            if show and vocabulary:
                files = (
                    one_line(f"image: {folder.image(name)}") for name in sorted(stored.group.image_digests)
                )
                print(_heading(stored), *files, *group_lines(stored.group, vocabulary), "", sep="\n")
            else:
                for answer in group_rows(stored, vocabulary, folder):
                    write(answer)


def _heading(stored: StoredGroup) -> str:
    origin = f"set {stored.set}" if stored.set is not None else stored.group.source
    words = f"step {stored.step}", origin, f"row {stored.row}", stored.fate
    return one_line(f"== {', '.join(filter(None, words))}")
