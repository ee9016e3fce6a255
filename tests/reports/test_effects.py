"""Which of a grid's settings mattered, and the commands that its answer suggests."""

import shlex
from itertools import product

import pytest

from orchestrator import api
from orchestrator.config.compose import Composer
from orchestrator.facts.gpus import detect_gpus
from orchestrator.preflight.auto import resolve_auto
from orchestrator.preflight.checks import preflight
from tests.rigs.results.reporting import compared
from tests.rigs.results.studies import limited, study

KEYS = ("topology.agg.prefix_caching", "topology.agg.max_num_seqs", "topology.agg.max_num_batched_tokens")


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Caching doubles the rate, and large chunks add a third only where it is off."""
    parent, folders = tmp_path_factory.mktemp("grid"), []
    for place, values in enumerate(product((True, False), (64, 256), (2048, 8192))):
        rate = 24 if values[0] else 12 * (4 / 3 if values[2] == 8192 else 1)
        varied = [f"{key}={value}" for key, value in zip(KEYS, values, strict=True)]
        folders.append(limited(parent / str(place), "2agg", rate, requests=60, varied=varied))
    return folders


def test_a_grid_says_which_settings_mattered_and_gives_its_runs_short_names(grid):
    comparison = compared(*grid)
    (answer,) = comparison.answers
    assert [series.label for series in comparison.series] == [f"2agg #{place}" for place in range(1, 9)]
    assert answer.effects[0].startswith("prefix_caching mattered: on gives +7")
    assert answer.effects[-1].startswith("max_num_seqs made no difference (within ")
    assert "prefix caching on" in answer.headline
    assert "max_num_seqs" not in answer.headline


def test_the_api_gives_each_effect_with_its_interval(grid):
    effect = api.load(*(folder.path for folder in grid)).effects.set_index("key").loc[KEYS[0]]
    assert (effect.value, effect.reference, effect.outcome) == ("True", "False", "mattered")
    assert effect.ratio_low < 3**0.5 < effect.ratio_high < 1.2 * effect.ratio_low


def dry_run(line):
    """The checks of a dry run, for each job of a suggested command."""
    words = shlex.split(line)[1:]
    serve = words[0] == "serve"
    composer, gpus = Composer([*words[serve:], "dry_run=true"]), detect_gpus()
    jobs = composer.jobs()[1]
    return [preflight(resolve_auto(composer, *job, gpus).config, gpus, serve, []) for job in jobs]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("predicted", ["predict topology=2p1d workload=rag", "predict topology=3agg workload=rag"]),
        ("predicted", [f"predict topology={name} engine.router=native name=a" for name in ("8p4d", "12agg")]),
        ("predicted", ["predict topology=2p1d topology.decode.max_num_seqs=8", "predict topology=3agg engine=sim"]),
        ("measured", [f"engine=vllm hardware=h100 topology={name} load.requests=200" for name in ("2p1d", "3agg")]),
    ],
)
def test_every_suggested_command_passes_a_dry_run(source, lines):
    folders = []
    for line, rate in zip(lines, (33, 30), strict=True):
        name, ttft_ms = line.partition("topology=")[2].split()[0], {rate: 40, rate * 1.6: 200}
        folders.append(study(name, name, ttft_ms, 60, samples=2, source=source, command=f"pdrun {line}"))
    (answer,) = compared(*folders).answers
    assert [command.title for command in answer.commands] == ["To settle it", "To deploy it"]
    launches = [line for command in answer.commands for line in command.lines if not line.startswith("pdrun report")]
    jobs = [job for line in launches for job in dry_run(line)]
    assert [job.config.topology.label for job in jobs] == [folder.path.name for folder in (*folders, folders[0])]
    assert {job.config.engine.name for job in jobs} == {"vllm"}
