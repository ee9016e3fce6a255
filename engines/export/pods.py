"""The pods of a deployment as plain data, and how a planned process becomes one."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from engines.adapter import Engine, EngineSettings, Serving
from engines.flags import Flags, spell_flags
from engines.problems import BadInput, Problem, refuse_if_any
from engines.process import Front, Network, NodeBinding, Process, Worker

FILES = "/etc/pdrun"
"""A pod finds its files in a folder here that is named for its role."""
EVERY_ADDRESS = "0.0.0.0"
FIRST_PORT = 20000
NAMES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM", "mocker": "Dynamo's mocker"}
# Kubernetes chooses the GPUs, and a pod has a network, a /tmp and a /dev/shm to itself.
_OF_A_SHARED_HOST = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES", "VLLM_RPC_BASE_PATH"),
    *("VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_MOONCAKE_BOOTSTRAP_PORT", "TRTLLM_EPLB_SHM_NAME"),
)
_SWITCHES = ("--headless",)


@dataclass(frozen=True)
class Pod:
    """Its main container."""

    command: tuple[str, ...]
    args: tuple[str, ...]
    """These two are as Kubernetes reads them, with $(NAME) for a variable."""
    env: dict[str, str]
    own_address: tuple[str, ...] = ()
    """The variables that hold the pod's address."""
    files: dict[str, str] = field(default_factory=dict)
    serves: bool = True

    def without(self, *names: str) -> "Pod":
        """For pdrun's wiring, whose flags have one value or are among the known switches."""
        flags, kept, words = {f"--{name}" for name in names}, [], iter(self.args)
        for word in words:
            if word not in flags:
                kept.append(word)
            elif word not in _SWITCHES:
                next(words)
        return replace(self, args=tuple(kept))

    def rewired(self, flags: Flags) -> "Pod":
        """With other values for those of the flags that it has."""
        given = {name: value for name, value in flags.items() if self.has(name)}
        return replace(self, args=(*self.without(*given).args, *spell_flags(given)))

    def has(self, flag: str) -> bool:
        return f"--{flag}" in self.args


@dataclass(frozen=True)
class Group:
    """The workers of one role, or the routers."""

    role: str
    replicas: int
    pod: Pod
    gpus: int = 0
    """Of one pod."""
    nodes: int = 1
    """Pods in one worker."""
    follower: Pod | None = None
    """A worker's other pods, where they differ from its first and no operator derives them."""
    metrics_port: int = 0
    metrics_on_each_node: bool = False
    sidecar: tuple[str, ...] = ()
    """The arguments of llm-d's routing sidecar, if it stands before this server."""


@dataclass(frozen=True)
class Export:
    backend: str
    groups: list[Group]
    notes: list[str]
    """Where it differs from what was run."""
    version: str = ""
    """The release of Dynamo that the commands are for."""


def escaped(text: str) -> str:
    """Kubernetes would put a variable in place of $(NAME), and read $$ as $."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def is_dynamo(settings: EngineSettings) -> bool:
    return settings._target_ == "engines.dynamo.Dynamo"


def backend_of(settings: EngineSettings, among: Collection[str], target: str) -> str:
    """The engine that runs the model, or that the simulator imitates. An adapter that a folder names is not loaded."""
    known = {
        "engines.vllm.Vllm": "vllm",
        "engines.sglang.Sglang": "sglang",
        "engines.dynamo.Dynamo": settings.backend,
        "engines.sim.adapter.Simulator": settings.backend or "vllm",
    }
    backend = known.get(settings._target_ or "")
    if backend is None or backend not in among:
        cause = f"pdrun does not export {NAMES.get(backend or '', settings.name)} to {target}."
        fix = "use to=dynamo." if backend in NAMES else "repeat the run with engine=vllm, sglang or trtllm."
        raise BadInput(Problem("to", cause, fix))
    if settings.mooncake_store or settings.mooncake_master_args:
        cause = "its workers share a Mooncake store, whose master pdrun does not export."
        raise BadInput(Problem("engine.mooncake_store", cause, "export a dry run that has no store, and add your own."))
    return backend


def own_version(serving: Serving, versions: dict[str, str], backend: str) -> str | None:
    """That of the engine that ran the model, if it is known."""
    settings = serving.engine
    stated = settings.backend_version if is_dynamo(settings) else settings.version
    return versions.get("tensorrt_llm" if backend == "trtllm" else backend) or stated


def planned(engine: Engine, workers: Sequence[Worker]) -> list[Process]:
    """One worker of each role, named for it. Every share has a node to itself, whose address is its name."""
    refuse_if_any(problem for problem in engine.problems() if not problem.forceable)
    nodes = ["front.invalid", *(share.node for worker in workers for share in worker.shares)]
    bindings = {node: NodeBinding(node, FIRST_PORT, "/tmp", "eth0") for node in nodes}
    return [process.with_files_in(FILES) for process in engine.processes(workers, Network(bindings, Front()))]


def pod_of(process: Process, start: int, end: int, typed_env: Collection[str], wiring: Collection[str] = ()) -> Pod:
    """argv[start:end] is its command. typed_env names the user's own variables, which always stay."""
    env = {
        name: value
        for name, value in process.env.items()
        if name in typed_env or not (name in wiring or name in _OF_A_SHARED_HOST)
    }
    own_address = tuple(name for name, value in env.items() if value == process.node)
    argv = tuple(map(escaped, process.argv))
    env = {name: value for name, value in env.items() if name not in own_address}
    return Pod(argv[start:end], argv[end:], env, own_address, process.files)


def router_notes(settings: EngineSettings, backend: str, instead: str) -> Iterator[str]:
    """For a run whose router is not the exported one."""
    native = "Dynamo's frontend" if is_dynamo(settings) else f"{NAMES[backend]}'s router"
    router = native if settings.router == "native" else "pdrun's built-in proxy"
    yield f"The router differs. The run's is {router}, with {settings.routing} routing. {instead}"
    if lost := [*settings.router_args, *settings.router_env]:
        yield f"These settings of the run's router are left out: {', '.join(lost)}."
