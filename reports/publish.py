"""Writes what a run folder's records are viewed through."""

from reports.comparison import Comparison, load_comparison
from sweeps.store.results import write_summary
from sweeps.store.run_folder import RunFolder


def write_views(folder: RunFolder) -> Comparison:
    """summary.csv, report.html and then the figures' files, from the folder alone."""
    comparison = load_comparison(folder)
    write_summary(folder.summary_file, comparison.runs)

    from reports.html import write_report

    write_report(comparison, folder.report_file)
    return comparison
