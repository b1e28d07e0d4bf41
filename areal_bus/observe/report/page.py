"""Putting the report's parts on one page."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2

from areal_bus.errors import UserError
from areal_bus.observe.report.before_and_after import before_and_after
from areal_bus.observe.report.charts import sections
from areal_bus.observe.report.plots import smoothing_window
from areal_bus.observe.report.runs import read_runs
from areal_bus.observe.report.samples import samples
from areal_bus.observe.report.summary import run_summary, seeds_summary
from areal_bus.observe.report.thumbnails import Thumbnails
from areal_bus.observe.report.timeline import timeline
from areal_bus.observe.report.variants import compare
from areal_bus.observe.text import printable
from areal_bus.records import NOT_SAMPLED
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder


def write_report(folders: Sequence[RunFolder], output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot replace a run's own files
        raise UserError(f"--output {output}: name a file that ends in .html.")
    runs = read_runs(folders)
    variants, settings = compare(runs)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        page = templates.get_template("page.html").render(
            runs=runs,
            variants=variants,
            has_seeds=len(variants) < len(runs),
            seeds=_table([(variant.label, seeds_summary(variant)) for variant in variants]),
            headline=_table([(run.name, run_summary(run)) for run in runs]),
            sections=list(sections(variants)),
            window=smoothing_window(runs),
            changes=[list(before_and_after(run)) for run in runs],
            timelines=[timeline(run) for run in runs],
            samples=[list(samples(run)) for run in runs],
            settings=settings,
            thumbnails=Thumbnails(),
            not_sampled=NOT_SAMPLED,
        )
    try:
        write_atomically(output, page)
    except OSError as error:
        raise UserError(f"{output}: cannot write it: {error.strerror}. Choose another --output.") from None


def _printable(value: object) -> object:
    """What a macro returns is markup, whose text has been escaped already."""
    return value if hasattr(value, "__html__") else printable(str(value))


def _table(rows: Sequence[tuple[str, dict[str, str]]]) -> dict[str, object]:
    return {"rows": rows, "headings": list(dict.fromkeys(name for _, cells in rows for name in cells))}
