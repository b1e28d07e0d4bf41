"""Putting the report's parts on one page."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2

from areal_bus.errors import UserError
from areal_bus.observe.report.charts import charts
from areal_bus.observe.report.runs import read_runs, settings
from areal_bus.observe.report.samples import samples
from areal_bus.observe.report.timeline import timeline
from areal_bus.observe.text import printable
from areal_bus.records import NOT_SAMPLED
from areal_bus.store.files import write_atomically
from areal_bus.store.folder import RunFolder


def write_report(folders: Sequence[RunFolder], output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot replace a run's own files
        raise UserError(f"--output {output}: name a file that ends in .html.")
    runs = read_runs(folders)
    headlines = [run.headline() for run in runs]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        page = templates.get_template("page.html").render(
            runs=runs,
            headlines=headlines,
            headings=list(dict.fromkeys(name for headline in headlines for name in headline)),
            charts=list(charts(runs)),
            timelines=[timeline(run) for run in runs],
            samples=[list(samples(run)) for run in runs],
            settings=settings(runs),
            not_sampled=NOT_SAMPLED,
        )
    try:
        write_atomically(output, page)
    except OSError as error:
        raise UserError(f"{output}: cannot write it: {error.strerror}. Choose another --output.") from None
