"""The parts of a pod's template that both forms share: its variables, secrets, resources and volumes."""

from dataclasses import dataclass
from typing import Any

from engines.export.pods import FILES, Group, Pod, escaped
from orchestrator.export.options import Options
from orchestrator.masking import REFERENCE, holds_secret, is_secret

Manifest = dict[str, Any]
HUB_TOKEN = "HF_TOKEN"


def secret_keys(pod: Pod) -> list[str]:
    """Those that the Secret must have."""
    named = (variable for value in pod.env.values() for variable in REFERENCE.findall(value))
    return list(dict.fromkeys([*named, *(name for name, value in pod.env.items() if _is_literal_secret(name, value))]))


def _is_literal_secret(name: str, value: str) -> bool:
    """Preflight refuses these, but only those that it can recognise on the machine of the run."""
    return holds_secret(value) or (is_secret(name, value) and not REFERENCE.search(value))


@dataclass(frozen=True)
class PodWriter:
    options: Options

    def spec(self, group: Group, pod: Pod, container_name: str) -> Manifest:
        options, volumes, mounts = self.options, list[Manifest](), list[Manifest]()
        container: Manifest = {"name": container_name, "image": options.image}
        container |= {"command": list(pod.command), "args": list(pod.args), "env": self._env(pod)}
        spec: Manifest = {"containers": [container], "volumes": volumes}
        container["volumeMounts"] = mounts
        if options.volume:  # the frontend reads the tokenizer there
            claim, path = options.mount
            volumes.append({"name": "weights", "persistentVolumeClaim": {"claimName": claim}})
            mounts.append({"name": "weights", "mountPath": path})
        if pod.files:
            volumes.append({"name": "settings", "configMap": {"name": self._map_name(group)}})
            mounts.append({"name": "settings", "mountPath": f"{FILES}/{group.role}", "readOnly": True})
        if group.role != "router":
            amounts = ({"nvidia.com/gpu": str(group.gpus)} if group.gpus else {}) | options.resources
            container["resources"] = {"limits": amounts} if amounts else {}
            spec["nodeSelector"] = options.selector
            if any("/" in name for name in options.resources):  # RDMA pins memory
                container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
        return spec

    def config_maps(self, groups: list[Group]) -> list[Manifest]:
        return [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": self._map_name(group)}, "data": files}
            for group in groups
            if (files := group.pod.files)
        ]

    def _map_name(self, group: Group) -> str:
        return f"{self.options.name}-{group.role}-settings"

    def _env(self, pod: Pod) -> list[Manifest]:
        """Secrets come first, since $(NAME) stands only for a variable above it."""
        needed = secret_keys(pod)
        env = {name: self._from_secret(name) for name in needed}
        if HUB_TOKEN not in (*env, *pod.env):
            env[HUB_TOKEN] = self._from_secret(HUB_TOKEN, optional=True)
        env |= {name: {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}} for name in pod.own_address}
        if self.options.volume and "HF_HOME" not in pod.env:
            env["HF_HOME"] = {"value": escaped(self.options.mount[1])}
        entries = [{"name": name, **source} for name, source in env.items()]
        for name, value in pod.env.items():
            if not (name in needed and (value == f"${{oc.env:{name}}}" or _is_literal_secret(name, value))):
                entries.append({"name": name, "value": _with_references(value)})
        return entries

    def _from_secret(self, key: str, **more: bool) -> Manifest:
        return {"valueFrom": {"secretKeyRef": {"name": self.options.secret, "key": key, **more}}}


def _with_references(value: str) -> str:
    """Split with its one group, every second part is a variable's name. A $ before one must not join it."""
    parts = REFERENCE.split(value)
    return "".join(f"$({part})" if place % 2 else part.replace("$", "$$") for place, part in enumerate(parts))
