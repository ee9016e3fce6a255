"""Manifests as YAML that Kubernetes reads as it was meant."""

import re
from typing import Any

import yaml

from orchestrator.export.pods import Manifest


class _Dumper(yaml.SafeDumper):
    def represent_str(self, text: str) -> yaml.ScalarNode:
        """Kubernetes takes more bare words for switches and numbers than PyYAML does, such as y and 1e3."""
        plain = re.fullmatch(r"-*[A-Za-z/][\w./:=-]+|-m", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None if plain else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(manifests: list[Manifest]) -> str:
    return yaml.dump_all(map(_pruned, manifests), Dumper=_Dumper, sort_keys=False, width=2**20)


def _pruned(value: Any) -> Any:
    """A copy without empty lists and maps. It shares no part, so the text has no aliases."""
    if isinstance(value, dict):
        return {key: _pruned(each) for key, each in value.items() if each not in ({}, [])}
    return list(map(_pruned, value)) if isinstance(value, list) else value
