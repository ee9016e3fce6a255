"""One node's part in a deployment. The lead agent calls these methods on its own node, and on others over a link."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from engines.process import Device, NodeBinding, Process
from orchestrator.facts.gpus import detect_gpus, find_gpu, indices_of
from orchestrator.masking import mask_file
from orchestrator.node import environment, gpu_claims, logs, ports
from orchestrator.node.addresses import Address, named_address
from orchestrator.node.cleanup import IMAGE_REMOVAL_S, run_quietly
from orchestrator.node.errors import Failed
from orchestrator.node.supervisor import Report, Supervisor

REACH_TIMEOUT_S = 5


@dataclass(frozen=True)
class NodeFacts:
    name: str
    address: Address
    granted: tuple[Device, ...]
    """The GPUs that Slurm gave the job here."""
    locked_memory: int | None


@dataclass(frozen=True)
class Claim:
    devices: list[Device]
    gpu_names: Sequence[str] = ()
    passed_over: Sequence[str] = ()


class Node:
    def __init__(self, name: str, address: Address) -> None:
        words = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("NoDevFiles", "").split(",")
        granted = tuple(int(word) if word.isdigit() else word for word in words if word)
        self.facts = NodeFacts(name, address, granted, environment.locked_memory_limit())
        self._held = contextlib.ExitStack()
        self._supervisor: Supervisor | None = None
        self._logs: list[Path] = []
        self._unpacking: dict[str, subprocess.Popen[bytes]] = {}
        self._images = contextlib.ExitStack()

    def listen(self) -> int:
        """For the others to prove that they reach this node, until close()."""
        return int(self._held.enter_context(ports.listen(self.facts.address.host)).getsockname()[1])

    def first_unreachable(self, peers: Mapping[str, tuple[str, int]]) -> tuple[str, str] | None:
        for name, address in peers.items():
            try:
                socket.create_connection(address, REACH_TIMEOUT_S).close()
            except OSError as error:
                return name, error.strerror or str(error)
        return None

    def claim_gpus(self, pool: Sequence[Device] | None, fractions: Sequence[float], as_indices: bool) -> Claim:
        """From the pool, or else from all that there are. Raises Busy."""
        gpus = detect_gpus(even_if_hidden=True)
        pool = [gpu.device for gpu in gpus] if pool is None else pool
        devices, passed_over = gpu_claims.claim(pool, fractions, gpus, self._held)
        names = [gpu.name for device in devices if (gpu := find_gpu(device, gpus))]
        if as_indices:
            devices = indices_of(devices, gpus)
        return Claim(devices, names, passed_over)

    def unpack(self, image: str, command: Sequence[str], removal: Sequence[str], log: Path) -> int | None:
        """Begins to, unless this node has. Returns the exit status, or None while it is under way."""
        if image not in self._unpacking:
            self._images.callback(run_quietly, removal, IMAGE_REMOVAL_S)
            with log.open("ab") as output:
                child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            self._images.callback(child.terminate)
            self._unpacking[image] = child
        return self._unpacking[image].poll()

    def reserve(self, port_count: int, avoid: int | None, name: str, cache: str | None = None) -> NodeBinding:
        """The scratch folder has the same name on every node, so that one step can mount it on several."""
        address, scratch = self.facts.address, environment.LOCAL_DISK / name
        first = self._held.enter_context(ports.reserve(address.host, port_count, ports.ephemeral_range(), avoid))
        if not environment.make_private(scratch):
            raise Failed(f"{scratch} cannot be made on {self.facts.name}.\n  Fix: free some space there.")
        self._held.callback(shutil.rmtree, scratch, ignore_errors=True)
        caches = environment.cache_folders(cache, str(scratch)) if cache else ()
        return NodeBinding(address.host, first, str(scratch), address.interface, named_address(), caches=caches)

    def open(self, binding: NodeBinding, peers: list[NodeBinding], api_key_env: str | None, stall_s: float) -> int:
        """peers holds every node of the deployment. Returns the supervisor's pid."""
        env = environment.inherited(os.environ, binding, peers, api_key_env)
        self._supervisor = Supervisor(binding.scratch, env, stall_s)
        return self._supervisor.pid

    def start(self, process: Process, log: Path) -> int | None:
        """Returns a port of its that is already taken, if any: that listener's health would pass for its own."""
        assert self._supervisor
        everywhere = ports.everywhere(self.facts.address.host)
        if taken := next((port for port in process.ports if not ports.is_free(everywhere, port)), None):
            return taken
        log.parent.mkdir(exist_ok=True)
        _set_aside(log)
        if str(own_logs := log.with_suffix("")) in process.env.values():
            _set_aside(own_logs)
            own_logs.mkdir()
        self._logs.append(log)
        self._supervisor.start(process, log)
        return None

    def watch_health(self, process: Process) -> None:
        assert self._supervisor
        self._supervisor.watch_health(process)

    def report(self) -> Report:
        return self._supervisor.report() if self._supervisor else Report()

    # A log is read where it is written: a shared file system may show it late.
    tail, count_in_log = staticmethod(logs.tail), staticmethod(logs.count_in_log)

    def cpu_s(self, pids: Mapping[str, int]) -> dict[str, float]:
        seconds = {}
        for name, pid in pids.items():
            with contextlib.suppress(psutil.Error):
                seconds[name] = sum(psutil.Process(pid).cpu_times()[:2])
        return seconds

    def gpu_samples(self, devices: Mapping[str, Sequence[Device]]) -> dict[str, list[dict[str, Any]]]:
        from orchestrator.facts import nvml

        return {name: nvml.sample(own) for name, own in devices.items()}

    def begin_close(self) -> None:
        if self._supervisor:
            self._supervisor.begin_close()

    def close(self) -> None:
        """Ends every process, and gives up the ports and GPUs."""
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            supervisor.close()
        while self._logs:
            for file in logs.log_files(self._logs.pop()):
                mask_file(file)
        self._held.close()

    def leave(self) -> None:
        """At the end of the job, gives up what its deployments shared."""
        self.close()
        self._images.close()


def _set_aside(log: Path) -> None:
    """An earlier attempt's lines must not be taken for this one's."""
    if log.exists():
        suffix = "" if log.is_dir() else ".log"
        names = (f"{log.name.removesuffix(suffix)}.attempt{number}{suffix}" for number in itertools.count(1))
        log.rename(next(path for path in map(log.with_name, names) if not path.exists()))
