"""Hydra's command line and composition, without its job runner.

That runner exits 1 on bad input, holds a multirun's errors back until the end, and picks its own output folders.
"""

import contextlib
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
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

import conf
from engines.hardware import Hardware
from engines.problems import BadInput, Problem
from orchestrator.config.explain import explain, unknown_key
from orchestrator.config.overrides import hydra_overrides
from orchestrator.config.schema import Config
from orchestrator.config.sources import NamedTopologies, UserFiles

OUR_FOLDER = Path(conf.__file__).parent
HELP = Path(__file__).with_name("help.txt")
GROUPS = ("topology", "model", "engine", "hardware", "launcher", "workload", "load", "slo", "experiment")
MAX_RUNS = 1000


class Composer:
    def __init__(self, argv: list[str]) -> None:
        self._parser = get_args_parser()
        self._parser.prog = "pdrun"
        self.args: Namespace = self._parser.parse_intermixed_args(argv)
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
        self._hydra = _start_hydra([*user_folders, Path("conf").absolute()])

    def show_hydra_output(self) -> bool:
        """Answers --help, --info, --cfg hydra and tab completion. False if none of them was asked for."""
        args = self.args
        with self._explaining():
            if args.help:
                groups = "\n".join(f"{group}: {', '.join(self.options(group))}" for group in GROUPS)
                print(Template(HELP.read_text()).substitute(groups=groups), end="")
            elif args.hydra_help:
                self._hydra.hydra_help(self._name, self._parser, args)
            elif args.shell_completion:
                if line := os.environ.get("COMP_LINE"):  # Hydra would take the command for a bad override
                    os.environ["COMP_LINE"] = re.sub(r"^(\s*\S+\s+)(serve|predict|doctor)\s", r"\1", line)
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
        with self._explaining():
            overrides = self._overrides()
            first = self._load(overrides, RunMode.MULTIRUN if self.args.multirun else RunMode.RUN)
            if not self.args.multirun and first.hydra.mode != RunMode.MULTIRUN:
                return False, [(overrides, self._typed(first))]
            typed = {override.lstrip("+").partition("=")[0] for override in overrides}
            in_file = (first.hydra.sweeper.params or {}).items()
            from_files = [f"{key}={value}" for key, value in in_file if key.lstrip("+") not in typed]
            parsed = OverridesParser.create(self._hydra.config_loader).parse_overrides(from_files + overrides)
            grid = BasicSweeper.split_arguments(parsed, None)[0]
            return True, [(job, self._typed(self._load(job, RunMode.RUN))) for job in grid]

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
        with self._explaining():
            node = config[group]
            blank = vars(Hardware()) if group == "hardware" else {}  # the one whose defaults are not all None
            for key, value in self.preset(group, name).items():
                if key != "defaults" and (
                    OmegaConf.is_missing(node, key) or node[key] in (None, "auto", blank.get(str(key)))
                ):
                    node[key] = value

    def to_object(self, config: DictConfig) -> Any:
        """The dataclass of the whole config, or of one group."""
        with self._explaining():
            return OmegaConf.to_object(config)

    def print_config(self, config: DictConfig) -> None:
        with self._explaining():
            package = None if self.args.package == "_global_" else self.args.package
            node = OmegaConf.select(config, package, default=KeyError) if package else config
            if node is KeyError:
                raise BadInput(unknown_key(package or ""))
            print(OmegaConf.to_yaml(node, resolve=self.args.resolve).rstrip() if OmegaConf.is_config(node) else node)

    def _load(self, overrides: list[str], mode: RunMode) -> DictConfig:
        return self._hydra.config_loader.load_configuration(self._name, overrides, mode)

    def _typed(self, composed: DictConfig) -> DictConfig:
        with open_dict(composed):
            del composed["hydra"]
        if OmegaConf.get_type(composed) is Config:
            return composed
        return cast(DictConfig, OmegaConf.merge(OmegaConf.structured(Config), composed))

    def _overrides(self) -> list[str]:
        return hydra_overrides(self.args.overrides, self.args.multirun)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise BadInput(explain(error, self.options)) from error


def compose_group(group: str, overrides: list[str]) -> Any:
    """One group's dataclass. The user's own conf/ counts, as it does for a run."""
    composer = Composer(overrides)
    return composer.to_object(composer.jobs()[1][0][1][group])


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
