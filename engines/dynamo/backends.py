"""What runs under Dynamo: vLLM, SGLang, or its mocker."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engines.adapter import Counter, Engine, Install, Serving
from engines.flags import Flags, gpu_env, managed_flag_problems, passed_env, passed_flags, release, spell_flags
from engines.memory import batch_limits, block_size, memory_budget
from engines.problems import Problem
from engines.process import Network, Process, Worker, own_python
from engines.sglang import rules as sglang_rules
from engines.sglang import worker as sglang_worker
from engines.sglang.adapter import Sglang
from engines.sim.adapter import Simulator
from engines.topology import Role
from engines.vllm import rules as vllm_rules
from engines.vllm import worker as vllm_worker
from engines.vllm.adapter import ANY_PLATFORM, Vllm

PACKAGE = "ai-dynamo"
CHECKED = (1, 6)
PINNED = {"vllm": "0.31.0", "nixl": "1.4.1", "sglang": "0.5.21"}
"""What the extras of that release install."""


class Backend(ABC):
    """The part of an Engine that depends on what runs under Dynamo. The attributes mean what they mean there."""

    wraps: type[Engine]
    """The adapter of the engine by itself, whose metrics, symptoms, role rules, profiler and stack hold here too."""
    packages: tuple[str, ...] = ()
    flush_path: str | None = "/engine/flush_cache"
    profile_paths: tuple[str, str] | None = ("/engine/control/start_profile", "/engine/control/stop_profile")
    parser: str
    """Python that defines parse_worker(argv)."""

    def __init__(self, serving: Serving) -> None:
        self.serving, self.engine = serving, self.wraps(serving)

    @abstractmethod
    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        """One for each node of the worker, still without Dynamo's own variables and port."""

    @abstractmethod
    def problems(self) -> Iterator[Problem]: ...

    @abstractmethod
    def warnings(self) -> Iterator[str]: ...

    def hears_every_rank(self, worker: Worker) -> bool:
        """Whether the KV events of all of this worker's DP ranks can reach the frontend."""
        return True

    def _publishes_events(self, worker: Worker) -> bool:
        reads_prompts = worker.role != "decode" and worker.settings.prefix_caching
        return self.serving.engine.routing == "kv_aware" and reads_prompts and self.hears_every_rank(worker)

    def _unpinned(self, package: str) -> Iterator[str]:
        found = self.serving.version(package)
        if found and release(found, 3) != release(PINNED[package], 3):
            yield f"Dynamo 1.6 is made for {package} {PINNED[package]}, and {found} is installed."


def _events(endpoint: str) -> dict[str, Any]:
    return {"publisher": "zmq", "topic": "kv-events", "endpoint": endpoint}


class VllmBackend(Backend):
    wraps = Vllm
    packages = vllm_rules.PACKAGES
    parser = f"""{ANY_PLATFORM}
import os
from dynamo.vllm.args import parse_args as parse_worker

# Every worker is given one. Without it, the parser fails on a host that has no route out.
os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
"""

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        for launch in vllm_worker.launches(self.serving, worker, network):
            mode = None if worker.role == "agg" else worker.role
            launch.flags = {"model": self.serving.weights, "disaggregation-mode": mode, **launch.flags}
            if vllm_worker.BOOTSTRAP_PORT_ENV in launch.env:  # Dynamo sends decode to this address, by default loopback
                launch.flags["data-parallel-address"] = launch.env["VLLM_DP_MASTER_IP"] = network.host(worker.node)
            if self._publishes_events(worker) and not launch.node_rank:
                endpoint = f"ipc://{network.bindings[worker.node].scratch}/{worker.name}-events"
                if worker.settings.dp > 1:  # vLLM can number only TCP endpoints, and binds only a wildcard
                    endpoint = f"tcp://*:{launch.take(network, worker.settings.dp)}"
                launch.flags["kv-events-config"] = _events(endpoint) | {"enable_kv_cache_events": True}
            yield launch.process(program, "", ())

    def hears_every_rank(self, worker: Worker) -> bool:
        return len(worker.shares) == 1 or worker.settings.dp == 1  # the leader listens on its own node only

    def problems(self) -> Iterator[Problem]:
        if install := self.serving.install:
            yield from vllm_rules.install_problems(self.serving, install, "'ai-dynamo[vllm]'", release(PINNED["nixl"]))
            made_for_it = release(install.versions.get(PACKAGE, "")) == CHECKED
            if made_for_it and vllm_rules.installed_release(self.serving) > release(PINNED["vllm"]):
                cause = f"Dynamo 1.6 imports what vLLM {install.versions['vllm']} no longer has."
                fix = f"give Dynamo an environment of its own, with vllm=={PINNED['vllm']}."
                yield Problem("engine.python", cause, fix)
        yield from vllm_rules.worker_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        yield from self._unpinned("vllm")
        yield from vllm_rules.worker_warnings(self.serving)


class SglangBackend(Backend):
    wraps = Sglang
    packages = ("sglang", *dict.fromkeys(module for module, _ in sglang_rules.TRANSFERS.values()), "torch")
    # Dynamo's own parse_args would download the model. These are its three parsers, in its order.
    parser = """
import argparse
from dynamo.sglang import args as theirs
own, engine = argparse.ArgumentParser(), argparse.ArgumentParser()
theirs.DynamoRuntimeArgGroup().add_arguments(own)
theirs.DynamoSGLangArgGroup().add_arguments(own)
theirs.ServerArgs.add_cli_args(engine)
theirs.add_sglang_cli_compat(engine)

def parse_worker(argv):
    return engine.parse_args(theirs.parse_worker_router_config(own.parse_known_args(argv)[1])[1])
"""

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        serving = self.serving  # SGLang's flags differ by version, and an image of Dynamo has the pinned one
        serving = replace(serving, install=serving.install or Install(program[0], versions=PINNED))
        for rank, launch in enumerate(sglang_worker.launches(serving, worker, network)):
            flags: Flags = {"engine-route": "flush_cache:tm" if serving.engine.flush_cache else None}
            ports = launch.ports
            if self._publishes_events(worker):  # each DP rank adds its number in the whole worker to the port
                ports += network.take(worker.shares[rank].node, worker.settings.dp)
                flags["kv-events-config"] = _events(f"tcp://*:{ports[-worker.settings.dp]}")
            argv = (*program, *spell_flags(flags | launch.flags))
            yield worker.process("", ports, argv, launch.env, rank, shm_patterns=sglang_worker.SHM_PATTERNS)

    def problems(self) -> Iterator[Problem]:
        return sglang_rules.worker_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        yield from self._unpinned("sglang")
        yield from sglang_rules.worker_warnings(self.serving)


class MockerBackend(Backend):
    wraps = Simulator
    flush_path = None
    profile_paths = None
    parser = "from dynamo.mocker.args import parse_args as parse_worker\n"

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.engine.counters = {"requests": Counter("dynamo_component_requests_total", {"dynamo_endpoint": "generate"})}
        self.engine.gauges = {name: self.engine.gauges[name] for name in ("waiting", "running")}

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        """The first share simulates the whole worker. The others only stand where an engine's ranks would."""
        role = worker.settings
        flags = {"disaggregation-mode": worker.role, **self._flags(role)} | passed_flags(role.args)
        argv = (*program, *spell_flags(flags, lambda name: name.startswith("enable-")))
        for rank, share in enumerate(worker.shares):
            env = gpu_env(share.gpus) | passed_env(role.env)
            if rank:
                yield worker.process("", (), own_python("import signal; signal.pause()"), env, rank, on_host=True)
            else:
                yield worker.process("", (), argv, env)

    def problems(self) -> Iterator[Problem]:
        settings = self.serving.engine
        if settings.flush_cache:
            yield Problem("engine.flush_cache", "Dynamo's mocker cannot empty its prefix cache.", "remove it.")
        if settings.transfer != "nixl":
            yield Problem("engine.transfer", "Dynamo's mocker moves no KV, by any means.", "remove it.")
        for name, role in self.serving.topology.roles.items():
            for key, given in {"pp": role.pp > 1, "ep": role.ep > 1, "eager": role.eager}.items():
                if given:
                    yield Problem(f"topology.{name}.{key}", "Dynamo's mocker has no such setting.", "remove it.")
            yield from managed_flag_problems(f"topology.{name}.args", passed_flags(role.args), _MOCKER_FLAGS)

    def warnings(self) -> Iterator[str]:
        yield "Dynamo's mocker takes the same time for any model, GPU and tp, which set only the size of its KV pool."

    def _flags(self, role: Role) -> Flags:
        model, hardware = self.serving.model, self.serving.hardware
        limits, block = batch_limits(model, hardware, role), block_size(hardware, role)
        return {
            "model-path": self.serving.weights,
            "model-name": model.path,
            "max-model-len": model.context_len,
            "data-parallel-size": role.dp if role.dp > 1 else None,
            "block-size": block,
            "num-gpu-blocks-override": math.ceil(memory_budget(model, hardware, role).kv_tokens / block),
            "kv-bytes-per-token": math.ceil(model.kv_bytes_per_token(1)),
            "max-num-seqs": limits.seqs,
            "max-num-batched-tokens": limits.tokens,
            "enable-chunked-prefill": None if role.chunked_prefill else False,
            "enable-prefix-caching": None if role.prefix_caching else False,
        }


_MOCKER_FLAGS = vllm_rules.MANAGED_FLAGS | {
    "model-path": "model.path",
    "model-name": "model.path",
    "num-gpu-blocks-override": "{role}.kv_tokens",
    "num-workers": "{role}.workers",
}
BACKENDS: dict[str, type[Backend]] = {"vllm": VllmBackend, "sglang": SglangBackend, "mocker": MockerBackend}
