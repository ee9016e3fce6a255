"""Published recipes import, and plan as they are written."""

import collections
import gc
import multiprocessing
import os
import pickle
import random
import tarfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest
from omegaconf import OmegaConf, open_dict

from engines.problems import BadInput
from orchestrator.commands.import_recipes import read_experiments, read_presets, write_experiments
from orchestrator.config.compose import Composer
from orchestrator.config.sources import NamedTopologies, UserFiles
from orchestrator.preflight.auto import resolve_auto
from orchestrator.preflight.checks import preflight
from tests.orchestrator.recipes import published
from tests.rigs.command import ROOT

ARCHIVE = ROOT.parent / "shared/data/recipes.tar.gz"
SAMPLE = 4


def unpacked(folder, choose=list):
    if not ARCHIVE.exists():
        pytest.skip(f"needs the published recipes in {ARCHIVE}")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, choose([each for each in archive if each.name.endswith(".yaml")]), filter="data")
    return sorted(folder.rglob("*.yaml"))


def by_hydra(file):
    composer = Composer([f"experiment={file.stem}", "dry_run=true", f"--config-dir={file.parents[1]}"])
    return composer, composer.jobs()[1][0][1]


def over_shared_presets(file):
    """The same config in a third of the time: Hydra composes each choice of presets only once."""
    own = UserFiles("user", f"user://{file.parents[1]}").load_config(f"experiment/{file.name}").config
    groups = {key.removeprefix("override /"): name for each in own.pop("defaults") for key, name in each.items()}
    sizes = NamedTopologies("pdrun", "topology://").load_config(f"topology/{groups.pop('topology')}").config
    composer, presets = _composed(*(f"{group}={name}" for group, name in groups.items()))
    with open_dict(pickle.loads(presets)) as config:
        return composer, OmegaConf.unsafe_merge(config, {"topology": sizes}, own)


@cache
def _composed(*groups):
    composer = Composer([*groups, "~topology", "dry_run=true"])
    composer.preset = cache(composer.preset)
    return composer, pickle.dumps(composer.jobs()[1][0][1])


def outcomes(paths, compose=over_shared_presets):
    """For each variant: its source, whether it is disaggregated, and how its plan differs from it."""
    found, presets = [], read_presets()
    for path in paths:
        variants, out = published.variants(path), path.parent / f"{path.stem}.conf"
        try:
            written = write_experiments(read_experiments([path], presets), out)
        except BadInput as error:
            found += [(variant.source, variant.disaggregated, [error.problems[0].cause]) for variant in variants]
            continue
        files = {experiment.source: file for file, experiment in written.items()}
        for variant in variants:
            try:
                composer, config = compose(files[variant.source])
                job = preflight(resolve_auto(composer, [], config, []).config, [], False, [])
                wrong = list(dict.fromkeys(published.differences(variant, job)))
            except BadInput as error:
                wrong = [f"{problem.key}: {problem.cause}" for problem in error.problems]
            found.append((variant.source, variant.disaggregated, wrong))
    return found


def on_gpus(file):
    return "mocker" not in file.name


def test_a_sample_plans_as_written(tmp_path):
    def both_ways(file):
        composer, config = by_hydra(file)
        assert over_shared_presets(file)[1] == config
        return composer, config

    paths = unpacked(tmp_path, lambda files: random.Random(0).sample(list(filter(on_gpus, files)), SAMPLE))
    assert {tuple(wrong) for *_, wrong in outcomes(paths, both_ways)} == {()}


@pytest.mark.slow
def test_nearly_every_disaggregated_variant_plans_as_written(tmp_path):
    paths = unpacked(tmp_path)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork"), gc.freeze) as pool:
        found = [each for part in pool.map(outcomes, (paths[::2], paths[1::2])) for each in part]
    counts = collections.Counter((disaggregated, not wrong) for _, disaggregated, wrong in found)
    for source, _, wrong in sorted(found):
        if wrong:
            print(os.path.relpath(source, tmp_path), *wrong, sep="\n  ")
    print(f"{counts[False, True]} of {counts[False, True] + counts[False, False]} aggregated variants plan as written")
    good, bad = counts[True, True], counts[True, False]
    print(f"{good} of {good + bad} disaggregated variants plan as written")
    assert good >= 0.97 * (good + bad) > 0
