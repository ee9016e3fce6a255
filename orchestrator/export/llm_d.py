"""llm-d's model servers: a DisaggregatedSet, or a LeaderWorkerSet for aggregated workers."""

from engines.export.llm_d import PORT, SIDECAR
from engines.export.pods import Export, Group, Pod
from orchestrator.export.options import Options
from orchestrator.export.pods import Manifest, PodWriter

PROBE_S, STARTUP_S = 10, 7200
_NAME = "app.kubernetes.io/instance"


def manifests(export: Export, options: Options) -> list[Manifest]:
    sets = {group.role: _leader_worker_set(group, options) for group in export.groups}
    if "agg" in sets:
        group, kind, spec = "leaderworkerset", "LeaderWorkerSet", sets["agg"]
    else:
        roles = [{"name": role, "spec": spec} for role, spec in sets.items()]
        group, kind, spec = "disaggregatedset", "DisaggregatedSet", {"roles": roles}
    return [{"apiVersion": f"{group}.x-k8s.io/v1", "kind": kind, "metadata": {"name": options.name}, "spec": spec}]


def router_url(options: Options) -> str:
    return "http://ROUTER"


def pod_label(options: Options) -> str:
    """Of the pods that take requests, by which the router finds them too."""
    return f"{_NAME}={options.name}"


def _leader_worker_set(group: Group, options: Options) -> Manifest:
    templates = {"workerTemplate": _template(group, group.follower or group.pod, options)}
    if group.follower:
        templates = {"leaderTemplate": _template(group, group.pod, options)} | templates
    return {"replicas": group.replicas, "leaderWorkerTemplate": {"size": group.nodes, **templates}}


def _template(group: Group, pod: Pod, options: Options) -> Manifest:
    spec = PodWriter(options).spec(group, pod, "modelserver")
    [container] = spec["containers"]
    spec["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": options.shared_memory}})
    container["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    if not pod.serves:
        return {"spec": spec}
    container["ports"] = [{"name": "modelserver", "containerPort": group.metrics_port}]
    health = {"httpGet": {"path": "/health", "port": "modelserver"}, "periodSeconds": PROBE_S, "timeoutSeconds": 5}
    container["startupProbe"] = health | {"failureThreshold": STARTUP_S // PROBE_S}
    container |= {"readinessProbe": health, "livenessProbe": health}
    if group.sidecar:
        sidecar = {"name": "routing-proxy", "image": options.sidecar or SIDECAR, "args": list(group.sidecar)}
        sidecar_port = [{"name": "sidecar", "containerPort": PORT}]
        spec["initContainers"] = [sidecar | {"ports": sidecar_port, "restartPolicy": "Always"}]
    labels = {_NAME: options.name, "llm-d.ai/inference-serving": "true", "llm-d.ai/engine-type": "vllm"}
    labels["llm-d.ai/role"] = "prefill" if group.role == "prefill" else "decode"
    return {"metadata": {"labels": labels}, "spec": spec}
