"""The report: one HTML file that needs no network. Its script only adds to a page that reads well without it."""

import os
import shlex
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote

import jinja2
import yaml

from engines.plurals import counted
from reports import wording
from reports.comparison import Comparison
from reports.figures.files import save_figures
from reports.figures.gallery import Gallery
from reports.figures.legend import Legend
from reports.figures.svg import swatch
from reports.heading import Heading
from reports.records import causes
from reports.series import Series
from reports.tables import points, runs
from sweeps.stats.metrics import MIN_REQUESTS_FOR_P99
from sweeps.store.run_folder import replacing

FIGURES_FOLDER = "figures"


def write_report(comparison: Comparison, path: Path) -> None:
    """The page, and then each of its figures as SVG and PNG in a folder beside it."""
    legend = Legend(comparison)
    gallery = Gallery.of(comparison, legend)

    def link(series: Series) -> str | None:
        own = series.run.folder.report_file
        return quote(os.fsencode(os.path.relpath(own, path.parent.resolve()))) if own.is_file() else None

    page = _environment().get_template("report.html")
    text = page.render(
        comparison=comparison,
        heading=Heading.of(comparison),
        legend=legend,
        figures=gallery.sections,
        causes=[(series, cause) for series in comparison.with_points for cause in causes(series)],
        link=link,
        plan=comparison.plan,
    )
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")
    save_figures(gallery.drawings, path.with_name(FIGURES_FOLDER))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template runs once, so folding its constants costs more than it saves
    )
    environment.globals |= {"tables": runs, "point_tables": points, "min_for_p99": MIN_REQUESTS_FOR_P99}
    environment.filters |= {
        "number": wording.number,
        "exact": wording.exact,
        "percent": wording.percent,
        "listed": wording.listed,
        "counted": counted,
        "shorten": wording.shorten,
        "load": wording.load_with_unit,
        "swatch": swatch,
        "effect_table": runs.effect_table,
        "shell": shlex.join,
        "quoted": shlex.quote,
        "yaml": partial(yaml.dump, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False),
    }
    return environment
