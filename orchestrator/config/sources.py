"""Where Hydra finds configs beyond our own files: the user's folders, and topologies spelled in their names."""

import codecs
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

LISTED_TOPOLOGIES = ["1p1d", "1p2d", "2p1d", "2p2d", "2p-tp2_1d-tp4", "agg", "2agg", "2agg-tp4"]
_VERBATIM = ("args", "env", "hydra")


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
    """YAML as editors save it: with a BOM, in UTF-16 or Windows-1252, with keys in any case, or named .yml."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = (name.removesuffix(".yml") for name in super().list(config_path, results_filter))
        return [name for name in names if self.exists(f"{config_path}/{name}".lstrip("/"))]

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path, "Hydra asks is_config first"
        try:
            text = _decode(path.read_bytes())
            if not isinstance(yaml.safe_load(text), dict | None):
                raise BadInput(Problem(str(path), "the file is not a map of keys.", "write one `key: value` per line."))
            content = OmegaConf.create(_lower_keys(OmegaConf.to_container(OmegaConf.create(text))))
        except yaml.MarkedYAMLError as error:
            where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else str(path)
            fix = "indent with spaces, not tabs; give each key once; quote text that holds a colon."
            raise BadInput(Problem(where, f"not valid YAML: {error.problem}.", fix)) from None
        except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            cause = f"cannot be read: {str(error).splitlines()[0]}"
            raise BadInput(Problem(str(path), cause, "save it as plain YAML in UTF-8.")) from None
        return ConfigResult(self.provider, self.full_path(), content, header=self._get_header_dict(text))

    def _find(self, config_path: str) -> Path | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        candidates = (Path(self.path, stem + suffix) for suffix in (".yaml", ".yml", ".YAML", ".YML"))
        return next((path for path in candidates if path.is_file()), None)


def _decode(raw: bytes) -> str:
    try:
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def _lower_keys(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    lowered = {str(key).lower(): value for key, value in node.items()}
    if len(lowered) < len(node):
        raise ValueError("it gives a key twice, in different letter case")
    return {key: value if key in _VERBATIM else _lower_keys(value) for key, value in lowered.items()}
