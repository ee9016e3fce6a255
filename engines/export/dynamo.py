"""A deployment's pods under Dynamo's operator, which adds discovery, ports, node ranks and MPI."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from engines.adapter import EngineSettings, Serving
from engines.dynamo import Dynamo
from engines.dynamo.releases import NEWEST, PACKAGE, PINNED, dotted
from engines.dynamo.runtime import PLANES, WIRING_ENV
from engines.export.pods import (
    EVERY_ADDRESS,
    NAMES,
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
from engines.flags import release
from engines.process import Process, Worker
from engines.trtllm.dialect import NUMACTL
from engines.vllm.worker import serves_on_each_node

SYSTEM_PORT = 9090
"""Where the operator puts a worker's health and metrics."""
_OPERATORS_ENV = (*WIRING_ENV, "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS", "MASTER_ADDR", "MASTER_PORT")
_OPERATORS_FLAGS = (
    *("http-host", "http-port", "port", "nccl-port", "dist-init-addr", "nnodes", "node-rank", "master-addr"),
    *("master-port", "data-parallel-rpc-port", "data-parallel-start-rank"),
)


def version_in(image: str) -> str | None:
    """The operator takes such a tag for the release of Dynamo."""
    tag = re.search(r":v?(\d+\.\d+\.\d+)[^/:]*$", image.partition("@")[0])
    return tag[1] if tag and min(PINNED) <= release(tag[1]) else None


def for_dynamo(serving: Serving, versions: dict[str, str], workers: Sequence[Worker], version: str | None) -> Export:
    """versions are the run's, and version is that of Dynamo in the image, if it is known."""
    ran = serving.engine
    backend = backend_of(ran, NAMES, "Dynamo")
    ran_dynamo = (versions.get(PACKAGE) or ran.version) if is_dynamo(ran) else None
    version, ran_backend = version or ran_dynamo or f"{dotted(NEWEST)}.0", own_version(serving, versions, backend)
    same_release = is_dynamo(ran) and release(ran_dynamo or version) == release(version)
    kept = ran if is_dynamo(ran) else EngineSettings(routing=ran.routing, transfer=ran.transfer, tuning=ran.tuning)
    settings = replace(
        kept,
        _target_="engines.dynamo.Dynamo",
        backend=backend,
        router="native",
        version=version,
        backend_version=ran_backend if same_release else None,
        python=None,
        discovery=None,
        flush_cache=False,
    )
    engine = Dynamo(replace(serving, engine=settings))
    processes = {process.name: process for process in planned(engine, workers)}
    groups = [Group("router", settings.routers, _pod(processes["router"], settings.router_env))]
    groups += (_group(backend, worker, processes[worker.name]) for worker in workers)

    notes: list[str] = []
    if not is_dynamo(ran):
        notes += router_notes(ran, backend, f"Here it is Dynamo's frontend, with its own {ran.routing} routing.")
        if any(worker.settings.args for worker in workers):
            notes.append(
                f"Dynamo's worker takes the flags of {NAMES[backend]}'s engine, and not all those of its HTTP server. "
                "Check the roles' args with a run under engine=dynamo."
            )
    elif not same_release:
        notes.append(f"The run has Dynamo {ran_dynamo}, and these commands are for Dynamo {version}.")
    pinned = engine.release.pinned(backend)
    if ran_backend and pinned and release(ran_backend, 3) != release(pinned, 3):
        notes.append(f"The run has {NAMES[backend]} {ran_backend}, and Dynamo {version} is made for {pinned}.")
    if "nats" in map(groups[0].pod.env.get, PLANES):
        notes.append("It uses NATS, which Dynamo's platform must have been installed with.")
    for worker in workers:
        notes += _worker_notes(backend, worker, processes[worker.name])
    return Export(backend, groups, notes, version)


def _pod(process: Process, typed_env: dict[str, object]) -> Pod:
    """From the interpreter on, since the operator recognises a command by it."""
    module = next(place for place, word in enumerate(process.argv) if word.startswith("dynamo."))
    pod = pod_of(process, module - 2, module + 1, typed_env, _OPERATORS_ENV)
    return pod.without(*_OPERATORS_FLAGS).rewired({"host": EVERY_ADDRESS})


def _group(backend: str, worker: Worker, first: Process) -> Group:
    role, pod = worker.settings, _pod(first, worker.settings.env)
    if backend == "mocker":
        return Group(worker.role, role.workers, pod, metrics_port=SYSTEM_PORT)
    nodes, by_node = len(worker.shares), _serves_by_node(backend, worker)
    if nodes > 1:
        pod = replace(pod, own_address=tuple(name for name in pod.own_address if "NIXL" not in name))
    if by_node:
        pod = pod.without("data-parallel-size-local", "data-parallel-address")
        pod = replace(pod, own_address=tuple(name for name in pod.own_address if name != "VLLM_DP_MASTER_IP"))
    else:
        pod = pod.rewired({"data-parallel-address": "$(VLLM_HOST_IP)"})
    each = by_node or backend == "sglang"
    return Group(worker.role, role.workers, pod, len(first.gpus), nodes, None, SYSTEM_PORT, each)


def _serves_by_node(backend: str, worker: Worker) -> bool:
    """As the operator starts vLLM wherever only DP ranks cross nodes."""
    return backend == "vllm" and len(worker.shares) > 1 and worker.settings.dp >= len(worker.shares)


def _worker_notes(backend: str, worker: Worker, first: Process) -> Iterator[str]:
    if _serves_by_node(backend, worker) and not serves_on_each_node(worker):
        yield (
            f"The operator gives each node of a {worker.role} worker a server of its own, and the run has one for all. "
            f"To measure that, add topology.{worker.role}.args.data-parallel-hybrid-lb=true."
        )
    if first.argv[0] == NUMACTL:
        yield f"The run starts {worker.role} under numactl, and the pods do not. Use the kubelet's memory manager."
