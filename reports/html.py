"""The report: one HTML file that needs no network and no scripts."""

import shlex
import warnings
from pathlib import Path

import jinja2
import yaml

from reports.comparison import MIN_REQUESTS_FOR_P99, Comparison, level, load_text, number, percent
from reports.figures import draw
from sweeps.run_folder import replacing


def write_report(comparison: Comparison, path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": number,
        "percent": percent,
        "level": level,
        "load": load_text,
        "shell": shlex.join,
        "quoted": shlex.quote,
    }
    environment.filters["yaml"] = lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        charts = draw(comparison)
    page = environment.get_template("report.html").render(
        comparison=comparison, charts=charts, min_for_p99=MIN_REQUESTS_FOR_P99
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
