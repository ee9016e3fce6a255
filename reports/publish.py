"""Writes what a run folder's records are viewed through."""

from reports.comparison import Comparison, load_comparison
from sweeps.store.results import write_summary
from sweeps.store.run_folder import RunFolder, replacing

ANSWER_FILE = "answer.txt"
"""The answer in one line, so that a list of runs need not load them."""


def write_views(folder: RunFolder, comparison: Comparison | None = None) -> Comparison:
    """summary.csv, the answer, the gate's files, report.html and then the figures' files, from the folder alone."""
    comparison = comparison or load_comparison(folder)
    write_summary(folder.summary_file, comparison.runs)
    with replacing(folder.path / ANSWER_FILE) as scratch:
        scratch.write_text(f"{comparison.short_answer}\n", encoding="utf-8")
    if comparison.verdict:
        from reports.gate_files import write_gate_files

        write_gate_files(comparison.verdict, folder.path)

    from reports.html import write_report

    write_report(comparison, folder.report_file)
    return comparison
