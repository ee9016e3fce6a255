"""A DynamoGraphDeployment of nvidia.com/v1beta1."""

import re

from engines.export.dynamo import version_in
from engines.export.pods import Export, Group
from orchestrator.export.options import Options
from orchestrator.export.pods import Manifest, PodWriter

_COMPONENTS = {"router": "frontend", "prefill": "prefill", "decode": "decode", "agg": "worker"}


def manifests(export: Export, options: Options) -> list[Manifest]:
    spec: Manifest = {} if export.backend == "mocker" else {"backendFramework": export.backend}
    spec["components"] = [_component(group, export, options) for group in export.groups]
    graph = {"apiVersion": "nvidia.com/v1beta1", "kind": "DynamoGraphDeployment", "metadata": {"name": options.name}}
    return [*PodWriter(options).config_maps(export.groups), graph | {"spec": spec}]


def router_url(options: Options) -> str:
    return f"http://{options.name}-frontend:8000"


def pod_label(options: Options) -> str:
    return f"nvidia.com/dynamo-graph-deployment-name={options.name}"


def _component(group: Group, export: Export, options: Options) -> Manifest:
    kind = _COMPONENTS[group.role]
    component: Manifest = {"name": kind, "type": kind, "replicas": group.replicas}
    if version_in(options.image) != export.version:  # admission refuses an image whose tag does not tell
        component["runtimeVersionOverride"] = ".".join([*re.findall(r"\d+", export.version), "0", "0"][:3])
    if group.nodes > 1:
        component["multinode"] = {"nodeCount": group.nodes}
    if group.role != "router":
        component["sharedMemorySize"] = options.shared_memory
    return component | {"podTemplate": {"spec": PodWriter(options).spec(group, group.pod, "main")}}
