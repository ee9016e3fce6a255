"""Hydra's command line and composition, without its job runner.

That runner exits 1 on bad input, holds a multirun's errors back until the end, and picks its own output folders.
"""

import contextlib
import itertools
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, cast

from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

import conf
from engines.hardware import Hardware
from engines.problems import BadInput, Problem
from orchestrator.config.arguments import HELP, Parser
from orchestrator.config.explain import explain, unknown_key
from orchestrator.config.overrides import hydra_overrides, typed_keys
from orchestrator.config.saved import FROM, saved_runs, starting_values
from orchestrator.config.schema import Config
from orchestrator.config.secrets import defer_secrets
from orchestrator.config.sources import NamedTopologies, UserFiles
from orchestrator.terminal import step

OUR_FOLDER = Path(conf.__file__).parent
TEAM_FOLDERS = "PDRUN_CONFIG_DIR"
GROUPS = ("topology", "model", "engine", "hardware", "launcher", "workload", "load", "slo", "experiment")
MAX_RUNS = 1000


class Composer:
    def __init__(self, argv: list[str]) -> None:
        self._parser = Parser()
        self.args: Namespace = self._parser.read(argv)
        self._name = self.args.config_name or "pdrun"
        user_folders = [Path(folder).absolute() for folder in (self.args.config_dir, self.args.config_path) if folder]
        for folder in user_folders:
            if not folder.is_dir():
                fix = "give the folder that holds topology/, model/ and so on."
                raise BadInput(Problem("--config-dir", f"{folder} is not a folder.", fix))
        self.flags = [f"--config-dir={folder}" for folder in user_folders]
        """Those that a run's overrides need beside them."""
        if self.args.config_name:
            self.flags.append(f"--config-name={self._name}")
        self._hydra = _start_hydra([*user_folders, Path("conf").absolute(), *_team_folders()])

    def show_hydra_output(self) -> bool:
        """Answers --help, --info, --cfg hydra and tab completion. False if none of them was asked for."""
        args = self.args
        with self.explaining():
            if args.help:
                groups = "\n".join(f"{group}: {', '.join(self.options(group))}" for group in GROUPS)
                print(Template(HELP.read_text()).substitute(groups=groups), end="")
            elif args.hydra_help:
                self._hydra.hydra_help(self._name, self._parser, args)
            elif args.shell_completion:
                if line := os.environ.get("COMP_LINE"):  # Hydra would take the command for a bad override
                    os.environ["COMP_LINE"] = re.sub(r"^(\s*\S+\s+)(serve|predict|plan|doctor)\s", r"\1", line)
                self._hydra.shell_completion(self._name, args.overrides)
            elif args.info:
                self._hydra.show_info(args.info, self._name, self._overrides())
            elif args.cfg in ("hydra", "all"):
                self._hydra.show_cfg(self._name, self._overrides(), args.cfg, args.package, args.resolve)
            else:
                return False
        return True

    def jobs(self) -> tuple[bool, list[tuple[list[str], DictConfig]]]:
        """Whether this is a multirun, and each run's overrides and config. A bad one refuses them all."""
        with self.explaining():
            overrides = self._overrides()
            if not self.args.origin:
                return self._grid(self._name, overrides)
            runs, jobs = saved_runs(self.args.origin, self.args.trust), []
            typed = typed_keys(overrides)
            for folder, info, config in runs:
                defaults = ["schema", "_self_", *({group: None} for group in GROUPS)]
                ConfigStore.instance().store("saved", {"defaults": defaults, **starting_values(info, config, typed)})
                multirun, grid = self._grid("saved", overrides, len(runs))
                jobs += [([f"{FROM}{folder.path}", *words], composed) for words, composed in grid]
            return multirun or len(runs) > 1, jobs

    def _grid(
        self, name: str, overrides: list[str], copies: int = 1
    ) -> tuple[bool, list[tuple[list[str], DictConfig]]]:
        parse = OverridesParser.create(self._hydra.config_loader).parse_overrides
        if self.args.multirun:
            _check_grid(parse(overrides), copies)
        first = self._load(name, overrides, RunMode.MULTIRUN if self.args.multirun else RunMode.RUN)
        if not self.args.multirun and first.hydra.mode != RunMode.MULTIRUN:
            return False, [(overrides, self._typed(first))]
        typed = typed_keys(overrides)
        in_file = (first.hydra.sweeper.params or {}).items()
        parsed = parse([f"{key}={value}" for key, value in in_file if key.lstrip("+") not in typed] + overrides)
        _check_grid(parsed, copies)
        grid = BasicSweeper.split_arguments(parsed, None)[0]
        with step(f"Composing the configs of {len(grid)} runs"):
            return True, [(job, self._typed(self._load(name, job, RunMode.RUN))) for job in grid]

    def options(self, group: str) -> list[str]:
        """Straight from the sources: the loader's own method composes a config first, which is slow."""
        sources = [source for source in self._hydra.config_loader.get_sources() if source.is_group(group)]
        return sorted({name for source in sources for name in source.list(group, ObjectType.CONFIG)})

    def preset(self, group: str, name: str) -> DictConfig:
        """One file of a group, alone."""
        sources = self._hydra.config_loader.get_sources()
        source = next(source for source in sources if source.is_config(f"{group}/{name}.yaml"))
        return cast(DictConfig, source.load_config(f"{group}/{name}.yaml").config)

    def fill(self, config: DictConfig, group: str, name: str) -> None:
        """Give the group's unset keys the values of a preset. This is what `auto` comes to."""
        with self.explaining():
            node = config[group]
            blank = vars(Hardware()) if group == "hardware" else {}  # the one whose defaults are not all None
            for key, value in self.preset(group, name).items():
                if key != "defaults" and (
                    OmegaConf.is_missing(node, key) or node[key] in (None, "auto", blank.get(str(key)))
                ):
                    node[key] = value

    def to_object(self, config: DictConfig) -> Any:
        """The dataclass of the whole config, or of one group."""
        with self.explaining():
            return OmegaConf.to_object(config)

    def print_config(self, config: DictConfig) -> None:
        with self.explaining():
            package = None if self.args.package == "_global_" else self.args.package
            node = OmegaConf.select(config, package, default=KeyError) if package else config
            if node is KeyError:
                raise BadInput(unknown_key(package or ""))
            print(OmegaConf.to_yaml(node, resolve=self.args.resolve).rstrip() if OmegaConf.is_config(node) else node)

    def _load(self, name: str, overrides: list[str], mode: RunMode) -> DictConfig:
        return self._hydra.config_loader.load_configuration(name, overrides, mode)

    def _typed(self, composed: DictConfig) -> DictConfig:
        with open_dict(composed):
            del composed["hydra"]
        if OmegaConf.get_type(composed) is not Config:
            composed = cast(DictConfig, OmegaConf.merge(OmegaConf.structured(Config), composed))
        defer_secrets(composed)
        return composed

    def _overrides(self) -> list[str]:
        return hydra_overrides(self.args.overrides, self.args.multirun)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, ValueError, OverflowError, RecursionError) as error:
            raise BadInput(explain(error, self.options)) from error


def compose_group(group: str, overrides: list[str]) -> Any:
    """One group's dataclass. The user's own conf/ counts, as it does for a run."""
    composer = Composer(overrides)
    return composer.to_object(composer.jobs()[1][0][1][group])


def _check_grid(overrides: list[Override], runs: int) -> None:
    for override in filter(Override.is_discrete_sweep, overrides):
        key, count = override.key_or_group, len(list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1)))
        if not count:
            raise BadInput(Problem(key, f"{override.input_line} has no values to sweep.", "give at least one."))
        if (runs := runs * count) > MAX_RUNS:
            fix = "sweep fewer values. Loads need no run each: list them, as in 'load.concurrency=[1,8,64]'."
            raise BadInput(Problem(key, f"with it the multirun has more than the limit of {MAX_RUNS:,} runs.", fix))


def _team_folders() -> list[Path]:
    folders = [
        Path(path).expanduser().absolute() for path in os.environ.get(TEAM_FOLDERS, "").split(os.pathsep) if path
    ]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise BadInput(Problem(TEAM_FOLDERS, f"{missing[0]} is not a folder.", "correct the variable, or unset it."))
    return folders


@cache
def _register() -> None:
    """Once, since turning the schema into a config is a third of the time that composing takes."""
    version.setbase("1.3")
    ConfigStore.instance().store(name="schema", node=Config)
    sources: tuple[Any, ...] = (NamedTopologies, UserFiles)
    for source in sources:
        Plugins.instance().register(source)


def _start_hydra(user_folders: list[Path]) -> Hydra:
    GlobalHydra.instance().clear()
    _register()
    # The first source that has a name wins, so the user's files come first.
    search_path = create_config_search_path(str(OUR_FOLDER))
    for folder in user_folders:
        if folder.is_dir() and not folder.samefile(OUR_FOLDER):
            search_path.prepend("user", f"user://{folder}", anchor=SearchPathQuery(provider="main"))
    search_path.append("pdrun", "topology://", anchor=SearchPathQuery(provider="main"))
    return Hydra.create_main_hydra2("pdrun", search_path)
