"""pdrun import: other launchers' recipes as experiment files."""

import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from engines.problems import BadInput, Problem, refuse_if_any
from orchestrator.commands.options import parse_options, split_arguments
from orchestrator.config.compose import Composer
from orchestrator.exit_status import DONE
from orchestrator.interrupts import Interrupts
from orchestrator.recipes.aliases import Presets
from orchestrator.recipes.experiment import Experiment, experiment_of, printable
from orchestrator.recipes.files import read_recipes

USAGE = """pdrun import RECIPE... [out=DIR]

Writes DIR/experiment/NAME.yaml for each variant of an srt-slurm recipe or a DynamoGraphDeployment, and names all
that it could not carry over. A RECIPE is a file, or a folder of them. DIR is conf by default. Nothing in a recipe is
run, and nothing is written if one of them is damaged."""


def import_recipes(argv: list[str], interrupts: Interrupts) -> int:
    paths, given = split_arguments(argv, USAGE)
    out = Path(parse_options(given, {"out": str}).get("out", "conf")).expanduser()
    written = write_experiments(read_experiments(paths), out)
    for path, experiment in written.items():
        print(f"{path}: {experiment.topology}, from {printable(experiment.source)}")
        print("".join(f"  - {note}\n" for note in experiment.left_out), end="")
    folder = "" if out == Path("conf") else f"--config-dir {shlex.quote(str(out))} "
    name = next(iter(written)).stem if len(written) == 1 else "NAME"
    print(f"To see the plan: pdrun {folder}experiment={name} dry_run=true")
    return DONE


def read_experiments(paths: list[Path], presets: tuple[Presets, Presets] | None = None) -> list[Experiment]:
    models, hardware = presets or read_presets()
    experiments: list[Experiment] = []
    problems: list[Problem] = []
    for path in dict.fromkeys(file for given in paths for file in _files(given)):
        try:
            experiments += [experiment_of(recipe, models, hardware) for recipe in read_recipes(path)]
        except BadInput as error:
            problems += error.problems
    refuse_if_any(problems)
    return experiments


def write_experiments(experiments: list[Experiment], out: Path) -> dict[Path, Experiment]:
    """A name that another recipe or the user's own file has taken gets a number."""
    folder, written, taken = out / "experiment", {}, set()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for experiment in experiments:
            names = itertools.chain([experiment.name], (f"{experiment.name}-{n}" for n in itertools.count(2)))
            paths = (folder / f"{name}.yaml" for name in names if name.lower() not in taken)
            path = next(filter(experiment.may_replace, paths))
            path.write_text(experiment.text, "utf-8")
            written[path] = experiment
            taken.add(path.stem.lower())
    except OSError as error:
        cause = f"{error.filename or folder} cannot be written: {error.strerror}."
        raise BadInput(Problem("out", cause, "give a folder that you may write to.")) from None
    return written


def _files(path: Path) -> Iterator[Path]:
    found = (
        sorted(file for file in path.rglob("*") if file.suffix.lower() in (".yaml", ".yml")) if path.is_dir() else []
    )
    yield from found or [path]


def read_presets() -> tuple[Presets, Presets]:
    """Of the models and of the hardware, the user's own included."""
    composer = Composer([])

    def of(group: str) -> dict[str, Any]:
        return {name: OmegaConf.to_container(composer.preset(group, name)) for name in composer.options(group)}

    return of("model"), of("hardware")
