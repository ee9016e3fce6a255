"""Where Hydra finds configs beyond our own files: the user's folders, and topologies spelled in their names."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engines.problems import BadInput, Problem
from engines.topology import parse_name
from orchestrator.config.explain import KEYS
from sweeps.datasets.yaml_text import load_values, read_yaml_text

LISTED_TOPOLOGIES = ["1p1d", "1p2d", "2p1d", "2p2d", "2p-tp2_1d-tp4", "agg", "2agg", "2agg-tp4"]
_SUFFIX = re.compile(r"\.ya?ml(\.gz)?$", re.IGNORECASE)


class NamedTopologies(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "topology"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path.rstrip("/") in ("", "topology")

    def is_config(self, config_path: str) -> bool:
        return self._parse(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """Only examples, for --help and tab completion."""
        if config_path == "":
            return [] if results_filter == ObjectType.CONFIG else ["topology"]
        return [] if results_filter == ObjectType.GROUP else LISTED_TOPOLOGIES

    def load_config(self, config_path: str) -> ConfigResult:
        content = OmegaConf.create(self._parse(config_path) or {})
        return ConfigResult(self.provider, self.full_path(), content, header={"package": None})

    @staticmethod
    def _parse(config_path: str) -> dict[str, Any] | None:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        roles = parse_name(name) if group == "topology" else None
        return {"name": name.lower(), **roles} if roles else None


class UserFiles(FileConfigSource):
    """YAML as people write it and editors save it. docs/input-files.md lists the spellings."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            if path.is_dir():
                if results_filter != ObjectType.CONFIG and path.name != "__pycache__":
                    names.add(path.name)
            elif results_filter != ObjectType.GROUP and _SUFFIX.search(path.name):
                names.add(_SUFFIX.sub("", path.name))
        return sorted(names)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path, "Hydra asks is_config first"
        try:
            text = read_yaml_text(path, KEYS)
            header = self._get_header_dict(re.sub(r"(?m)^---", "", text))  # Hydra would stop at ---
            content = OmegaConf.create(load_values(path, text, KEYS, _package(config_path, header["package"])))
        except yaml.MarkedYAMLError as error:
            where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else str(path)
            fix = "indent with spaces, not tabs; give each key once; quote text that holds a colon."
            raise BadInput(Problem(where, f"not valid YAML: {error.problem}.", fix)) from None
        except RecursionError:
            fix = "close its brackets, and use no alias (*name) inside the value that it names."
            raise BadInput(Problem(str(path), "its values are nested too deeply.", fix)) from None
        except (ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException) as error:
            cause = f"cannot be read: {str(error).splitlines()[0]}"
            raise BadInput(
                Problem(str(path), cause, "write plain `key: value` lines, and close each ${...}.")
            ) from None
        return ConfigResult(self.provider, self.full_path(), content, header=header)

    def _find(self, config_path: str) -> Path | None:
        stem = Path(self.path, _SUFFIX.sub("", config_path))
        spellings = (spell(suffix) for suffix in (".yaml", ".yml") for spell in (str.lower, str.upper))
        candidates = (Path(f"{stem}{suffix}{packed}") for suffix in spellings for packed in ("", ".gz", ".GZ"))
        return next((path for path in candidates if path.is_file()), None)


def _package(config_path: str, declared: str | None) -> str:
    """The dotted key under which Hydra will put the file's keys."""
    group = config_path.rpartition("/")[0].replace("/", ".")
    return (declared or group).replace("_group_", group).removeprefix("_global_").strip(".")
