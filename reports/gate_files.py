"""The regression gate's verdict for machines: as JSON, and as the JUnit XML that CI servers show."""

from dataclasses import asdict
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from reports.regression import NOISE, WORSE, Verdict
from reports.wording import shorten
from sweeps.store.run_folder import replacing, write_json

JSON_FILE, JUNIT_FILE = "gate.json", "junit.xml"
MAX_TEXT = 1000


def write_gate_files(verdict: Verdict, folder: Path) -> None:
    checks = [asdict(check) | {"change": check.change} for check in verdict.checks]
    content = {"passed": not verdict.regressions, "summary": verdict.sentence, "tolerance": verdict.tolerance}
    write_json(folder / JSON_FILE, content | {"checks": checks})
    with replacing(folder / JUNIT_FILE) as scratch:
        ElementTree(_junit(verdict)).write(scratch, encoding="utf-8", xml_declaration=True)


def _junit(verdict: Verdict) -> Element:
    """A check that cannot tell is a skipped test. shorten drops the control characters that XML cannot hold."""
    outcomes = [check.outcome for check in verdict.checks]
    counts = {"tests": len(outcomes), "failures": outcomes.count(WORSE), "skipped": outcomes.count(NOISE), "errors": 0}
    root = Element("testsuites", {name: str(count) for name, count in counts.items()})
    suite = SubElement(root, "testsuite", root.attrib, name="pdrun regression gate")
    for check in verdict.checks:
        where, figure, message = (shorten(text, MAX_TEXT) for text in (check.where, check.figure, str(check)))
        case = SubElement(suite, "testcase", classname=where, name=figure)
        if tag := {WORSE: "failure", NOISE: "skipped"}.get(check.outcome):
            SubElement(case, tag, message=message)
    indent(root)
    return root
