"""A deployment's pods in llm-d's form: plain `vllm serve`, with a routing sidecar before decode."""

from collections.abc import Sequence
from dataclasses import replace

from engines.adapter import EngineSettings, Serving
from engines.export.pods import (
    EVERY_ADDRESS,
    Export,
    Group,
    Pod,
    backend_of,
    is_dynamo,
    own_version,
    planned,
    pod_of,
    router_notes,
)
from engines.process import Process, Worker
from engines.vllm import Vllm
from engines.vllm.worker import serves_on_each_node

PORT, BEHIND_SIDECAR = 8000, 8200
SIDECAR = "ghcr.io/llm-d/llm-d-router-disagg-sidecar:v0.10.0"
"""Its flags change from release to release. Those below are this one's."""
_SIDECAR_ARGS = (f"--port={PORT}", f"--model-server-port={BEHIND_SIDECAR}", "--secure-proxy=false")
_CONNECTORS = {"nixl": "nixlv2", "mooncake": "mooncake"}
_LEADER = "$(LWS_LEADER_ADDRESS)"
_START_RANK = "data-parallel-start-rank"


def for_llm_d(serving: Serving, versions: dict[str, str], workers: Sequence[Worker]) -> Export:
    ran = serving.engine
    backend = backend_of(ran, ["vllm"], "llm-d")
    settings = EngineSettings(
        "vllm",
        "engines.vllm.Vllm",
        router="native" if ran.transfer == "mooncake" else "builtin",
        transfer=ran.transfer,
        version=own_version(serving, versions, backend),
        tuning=ran.tuning,
    )
    processes = {process.name: process for process in planned(Vllm(replace(serving, engine=settings)), workers)}
    groups = [_group(worker, processes, _CONNECTORS[ran.transfer or "nixl"]) for worker in workers]
    notes = list(router_notes(ran, backend, "Here it is llm-d's, which is installed apart and has its own policy."))
    if is_dynamo(ran) and any(worker.settings.args for worker in workers):
        notes.append("`vllm serve` takes none of Dynamo's own flags. Check the roles' args with a run of engine=vllm.")
    return Export(backend, groups, notes)


def _group(worker: Worker, processes: dict[str, Process], connector: str) -> Group:
    role, nodes, first = worker.settings, len(worker.shares), processes[worker.name]
    sidecar = (*_SIDECAR_ARGS, f"--kv-connector={connector}") if worker.role == "decode" else ()
    port = BEHIND_SIDECAR if sidecar else PORT
    # A worker's ranks meet at its first pod.
    wiring = {"host": EVERY_ADDRESS, "port": port, "master-addr": _LEADER, "data-parallel-address": _LEADER}
    pod, follower, by_node = pod_of(first, 0, 2, role.env).rewired(wiring), None, serves_on_each_node(worker)
    if nodes > 1 and by_node:
        pod = _with_start_rank(pod, role.dp // nodes)
    elif nodes > 1:
        follower = pod_of(processes[f"{worker.name}.1"], 0, 2, role.env)
        follower = replace(follower.rewired(wiring | {"node-rank": "$(LWS_WORKER_INDEX)"}), serves=False)
    return Group(worker.role, role.workers, pod, len(first.gpus), nodes, follower, port, by_node, sidecar)


def _with_start_rank(pod: Pod, ranks_per_node: int) -> Pod:
    """Only a shell can multiply. The flags reach it as arguments, so it reads none of them."""
    script = f'exec "$@" --{_START_RANK} "$$((LWS_WORKER_INDEX * {ranks_per_node}))"'
    return replace(pod.without(_START_RANK), command=("sh", "-c", script, "sh", *pod.command))
