"""Published recipes import, and plan as they are written."""

import collections
import multiprocessing
import os
import tarfile
from concurrent.futures import ProcessPoolExecutor

import pytest

from engines.problems import BadInput
from orchestrator.commands.import_recipes import read_experiments, write_experiments
from tests.orchestrator.recipes import published
from tests.rigs.command import ROOT
from tests.rigs.planning import job_for

ARCHIVE = ROOT.parent / "shared/data/recipes.tar.gz"
SAMPLE = ("h200/8k1k/bs128-1p1d-dep-mtp.yaml", "qwen3-32b-fp8/trtllm/disagg/deploy.yaml")


def unpacked(folder, wanted=lambda name: True):
    if not ARCHIVE.exists():
        pytest.skip(f"needs the published recipes in {ARCHIVE}")
    with tarfile.open(ARCHIVE) as archive:
        members = [each for each in archive if each.name.endswith((".yaml", ".yml")) and wanted(each.name)]
        archive.extractall(folder, members, filter="data")
    return sorted(folder.rglob("*.y*ml"))


def outcomes(paths):
    """For each variant: its source, whether it is disaggregated, and how its plan differs from it."""
    found = []
    for path in paths:
        variants, out = published.variants(path), path.parent / f"{path.stem}.conf"
        try:
            files = {each.source: file for file, each in write_experiments(read_experiments([path]), out).items()}
        except BadInput as error:
            found += [(variant.source, variant.disaggregated, [error.problems[0].cause]) for variant in variants]
            continue
        for variant in variants:
            try:
                job = job_for(f"experiment={files[variant.source].stem} dry_run=true", f"--config-dir={out}")
                wrong = list(dict.fromkeys(published.differences(variant, job)))
            except BadInput as error:
                wrong = [f"{problem.key}: {problem.cause}" for problem in error.problems]
            found.append((variant.source, variant.disaggregated, wrong))
    return found


def test_a_sample_plans_as_written(tmp_path):
    paths = unpacked(tmp_path, lambda name: name.endswith(SAMPLE))
    assert [wrong for *_, wrong in outcomes(paths)] == [[]] * len(SAMPLE)


@pytest.mark.slow
def test_nearly_every_disaggregated_variant_plans_as_written(tmp_path):
    paths = unpacked(tmp_path)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        found = [each for part in pool.map(outcomes, (paths[start::20] for start in range(20))) for each in part]
    counts = collections.Counter((disaggregated, not wrong) for _, disaggregated, wrong in found)
    for source, _, wrong in found:
        if wrong:
            print(os.path.relpath(source, tmp_path), *wrong, sep="\n  ")
    for kind, disaggregated in (("disaggregated", True), ("aggregated", False)):
        good, bad = counts[disaggregated, True], counts[disaggregated, False]
        print(f"{good} of {good + bad} {kind} variants plan as written")
        assert good >= 0.97 * (good + bad) > 0
