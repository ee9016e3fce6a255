"""From a job's placeholders to a plan for the real nodes: their GPUs, addresses and ports."""

import secrets
import time
from dataclasses import replace
from functools import partial
from typing import Any

from engines.problems import BadInput
from engines.process import Device
from orchestrator.agent.cluster import Cluster
from orchestrator.agent.watch import Watch
from orchestrator.config.saved import since_origin
from orchestrator.job.channel import STARTING, WAITING
from orchestrator.job.inspection import inspected_on_node
from orchestrator.job.job import Job
from orchestrator.job.plan import Plan
from orchestrator.launchers import launcher_for
from orchestrator.node.addresses import loopback, routable_address
from orchestrator.node.errors import Failed
from orchestrator.node.gpu_claims import GPU_POLL_S, Busy
from orchestrator.node.logs import TAIL_BYTES, diagnose
from orchestrator.node.node import Claim, Node
from orchestrator.node.process_tree import identity
from sweeps.store.run_folder import RunFolder

ENOUGH_LOCKED_MEMORY = 2**30
UNPACK_POLL_S = 0.25


def provision(
    job: Job, folder: RunFolder, cluster: Cluster, watch: Watch, terminal_host: str
) -> tuple[Job, Plan, dict[str, Node]]:
    """Leaves a supervisor ready on each node that the job needs. Returns the job as it is really placed."""
    launcher, nodes = job.config.launcher, cluster.nodes[: len(job.devices)]
    remote = launcher_for(launcher).remote
    if remote:
        job = _inspected(job, folder, nodes, watch)
    claims = [_claim(job, node, fractions, watch) for node, fractions in zip(nodes, job.memory_fractions, strict=True)]
    watch.enter(STARTING)
    job = replace(job, devices={node.facts.name: tuple(c.devices) for node, c in zip(nodes, claims, strict=True)})
    folder.update(**_findings(job, folder.info(), nodes, claims))

    front_host = loopback(6 if ":" in nodes[0].facts.address.host else 4).host
    if job.serve and remote:  # the user's clients are on other hosts
        front_host = routable_address(
            nodes[0].facts.name, [terminal_host], launcher.interface, launcher.ip_version
        ).host
    counts = job.plan().ports_taken
    scratch = f"pdrun-{secrets.token_hex(4)}"
    # An image gets caches of its own. Outside one, a local engine's are in the user's home already.
    cache = job.container.image_id if launcher.container else "host" if remote else None
    reserved = watch.map(lambda node: node.reserve(counts[node.facts.name], launcher.port, scratch, cache), nodes)
    if len(nodes) == 1:  # though the allocation may be larger, for another run of the batch
        reserved = [replace(reserved[0], **vars(loopback(6 if ":" in reserved[0].host else 4)))]
    bindings = dict(zip(job.devices, reserved, strict=True))
    assert job.engine
    plan = job.plan(bindings, front_host, folder)
    settings = (reserved, job.engine.api_key_env, launcher.stall_timeout_s)
    watch.progress.processes[1:] = [identity(nodes[0].open(reserved[0], *settings))]
    watch.publish()
    watch.map(lambda node: node.open(bindings[node.facts.name], *settings), nodes[1:])
    return job, plan, dict(zip(job.devices, nodes, strict=True))


def _inspected(job: Job, folder: RunFolder, nodes: list[Node], watch: Watch) -> Job:
    """With its image unpacked on every node, and its engine checked on this one."""
    job = replace(job, owner=watch.progress.step or job.owner)
    _unpack(job, folder, nodes, watch)
    if not job.needs.packages:
        return job
    watch.enter(WAITING, f"Checking the engine's version and commands on {nodes[0].facts.name}")
    job, problems = watch.call(partial(inspected_on_node, job, nodes[0].facts.name))
    install, info = job.engine.serving.install if job.engine else None, folder.info()
    found = install.versions if install else {}
    news = {"rerun_of": info.get("rerun_of"), "versions": dict(found.items() - info["versions"].items())}
    warnings = list(dict.fromkeys([*info["warnings"], *job.warnings, *since_origin(news)]))
    folder.update(versions=info["versions"] | found, warnings=warnings)
    if problems:
        raise Failed(str(BadInput(*problems)))
    return job


def _unpack(job: Job, folder: RunFolder, nodes: list[Node], watch: Watch) -> None:
    image, deadline = job.config.launcher.container or "", time.monotonic() + job.startup_timeout_s

    def is_unpacked(node: Node) -> bool:
        name, commands = node.facts.name, job.container.unpacking(node.facts.name)
        log = folder.log_file(f"image-{name}")
        status = node.unpack(image, *commands, log) if commands else 0
        if status or (status is None and time.monotonic() > deadline):
            why = "" if status else f" within launcher.startup_timeout_s={job.startup_timeout_s:g}"
            raise Failed(diagnose(f"{image} could not be unpacked on {name}{why}.", node.tail(log, TAIL_BYTES), log))
        return status == 0

    while nodes := [node for node, done in zip(nodes, watch.map(is_unpacked, nodes), strict=True) if not done]:
        watch.enter(WAITING, f"Unpacking {image} on each node")
        watch.sleep(UNPACK_POLL_S)


def _claim(job: Job, node: Node, fractions: list[float], watch: Watch) -> Claim:
    launcher, name = job.config.launcher, node.facts.name
    pool: tuple[Device, ...] | None = (node.facts.granted or None) if job.allocation else job.pool
    if pool is not None and len(pool) < len(fractions) and not job.config.hardware.is_cpu:
        raise Failed(
            f"Slurm gave the job {len(pool)} GPUs on {name}, and the plan needs {len(fractions)}.\n"
            "  Fix: set hardware.gpus_per_node to what each node has, or try the other launcher.gpu_request."
        )
    if job.config.hardware.is_cpu:
        return Claim([])
    if job.simulated:
        return Claim(list(pool or range(len(fractions)))[: len(fractions)])
    deadline = time.monotonic() + launcher.gpu_wait_s
    while True:
        try:
            return watch.call(lambda: node.claim_gpus(pool, fractions, job.needs.gpu_indices))
        except Busy as busy:
            if not str(busy):
                fix = "use fewer workers; on Slurm, check launcher.gpu_request against `sinfo -o %G`."
                raise Failed(f"{name} has too few GPUs for the {len(fractions)} of the plan.\n  Fix: {fix}") from None
            if time.monotonic() > deadline:
                fix = "end what holds them, choose other GPUs, or raise launcher.gpu_wait_s."
                raise Failed(f"Too few GPUs are free on {name}: {busy}.\n  Fix: {fix}") from None
            watch.enter(WAITING, f"Waiting up to {launcher.gpu_wait_s:g} s for GPUs on {name}: {busy}")
            watch.sleep(GPU_POLL_S)


def _findings(job: Job, info: dict[str, Any], nodes: list[Node], claims: list[Claim]) -> dict[str, Any]:
    """For run.json."""
    warnings = [f"{obstacle}, so it is not used." for claim in claims for obstacle in claim.passed_over]
    limits = {node.facts.name: node.facts.locked_memory for node in nodes}
    low = {name: limit for name, limit in limits.items() if limit is not None and limit < ENOUGH_LOCKED_MEMORY}
    if low and len(nodes) > 1 and not job.simulated and not job.config.hardware.is_cpu:
        name, limit = min(low.items(), key=lambda item: item[1])
        warnings.append(
            f"The memlock limit on {name} is {limit // 1024:,} KiB, too low for RDMA. Have it raised in slurmd."
        )
    findings: dict[str, Any] = {"memlock_bytes": limits}
    if job.allocation:
        findings["hosts"] = list(limits)
    # A measurement is never labelled with a GPU that it did not run on.
    hardware, found = job.config.hardware, sorted({name for claim in claims for name in claim.gpu_names})
    if len(found) > 1 and job.allocation and not job.config.force:
        raise Failed(
            f"Slurm gave the job different GPUs, {' and '.join(found)}, and one result would mix them.\n"
            "  Fix: choose one kind with launcher.gpu_type or launcher.constraint; or measure anyway with force=true."
        )
    if not all(map(hardware.describes, found)):
        findings["hardware"] = " and ".join(found)
        warnings.append(f"The plan was checked for hardware={hardware.name}, and the GPUs are {findings['hardware']}.")
    return findings | {"warnings": list(dict.fromkeys([*info["warnings"], *warnings]))}
