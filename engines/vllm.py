"""vLLM: prefill and decode over NixlConnector, or aggregated, behind the built-in proxy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from engines.adapter import Engine, EngineSettings, Install, Needs, Symptom
from engines.flags import (
    managed_env_problems,
    managed_flag_problems,
    passed_flags,
    release,
)
from engines.memory import block_size
from engines.problems import Problem
from engines.process import Network, Process, Worker, base_url
from engines.proxy.launch import pinned_routes, proxy_process
from engines.topology import Role
from engines.vllm_metrics import COUNTERS, FLUSH_PATH, KV_USAGE
from engines.vllm_worker import CPU_ENV as CPU_ENV
from engines.vllm_worker import launches, spell

OLDEST, NEWEST = (0, 32), (0, 35)
OLDEST_NIXL, NIXL_REQUIREMENT = (1, 5), "'nixl>=1.5'"
REQUIREMENT = "'vllm>={}.{},<{}.{}' {}".format(*OLDEST, NEWEST[0], NEWEST[1] + 1, NIXL_REQUIREMENT)
QUANTISED_ON_LOAD = ("fp8",)

# Flags that placement and preflight depend on, and the key that sets each.
MANAGED_FLAGS = {
    "tensor-parallel-size": "{role}.tp",
    "pipeline-parallel-size": "{role}.pp",
    "data-parallel-size": "{role}.dp",
    "tp": "{role}.tp",
    "pp": "{role}.pp",
    "dp": "{role}.dp",
    "ep": "{role}.ep",
    "nnodes": "{role}.tp",
    "prefill-context-parallel-size": "{role}.tp",
    "device-ids": "launcher.visible_devices",
    "enable-expert-parallel": "{role}.ep",
    "gpu-memory-utilization": "{role}.gpu_memory_utilization",
    "max-num-seqs": "{role}.max_num_seqs",
    "max-num-batched-tokens": "{role}.max_num_batched_tokens",
    "kv-cache-memory-bytes": "{role}.kv_tokens",
    "block-size": "{role}.block_size",
    "enable-chunked-prefill": "{role}.chunked_prefill",
    "enable-prefix-caching": "{role}.prefix_caching",
    "enforce-eager": "{role}.eager",
    "model": "model.path",
    "served-model-name": "model.path",
    "max-model-len": "model.max_len",
    "dtype": "model.dtype",
    "kv-cache-dtype": "model.kv_dtype",
    "quantization": "model.quantization",
    "host": "launcher.port",
    "port": "launcher.port",
    "data-parallel-rpc-port": "launcher.port",
}
MANAGED_ENV = ("VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_NIXL_SIDE_CHANNEL_HOST")
WATCHED_ENV = ("PYTORCH_CUDA_ALLOC_CONF",)

_PORT_TAKEN = "another program took the port; run again."
_MORE_MEMORY = "raise the role's tp or gpu_memory_utilization, or lower model.max_len."


class Vllm(Engine):
    api_key_env = "VLLM_API_KEY"
    counters = COUNTERS
    kv_usage = KV_USAGE
    flush_path = FLUSH_PATH
    profile_paths = ("/start_profile", "/stop_profile")
    symptoms = (
        Symptom("Free memory on device", "free that GPU, or choose others with launcher.visible_devices."),
        Symptom("CUDA out of memory", "lower the role's gpu_memory_utilization or max_num_batched_tokens."),
        Symptom("not enough GPU memory|No available memory for the cache blocks", _MORE_MEMORY),
        Symptom("To serve at least one request with the model's max seq len", _MORE_MEMORY),
        Symptom("ZMQError: Address already in use", _PORT_TAKEN, hangs=True),  # the side channel's thread dies alone
        Symptom(r"Address already in use(?!\. Retrying)|EADDRINUSE", _PORT_TAKEN),
        Symptom("RuntimeError: NIXL is not available", "install nixl in the engine's environment."),
        Symptom("NIXL compatibility hash mismatch", "give prefill and decode the same attention back end and flags."),
        Symptom("NIXL transfer failure", "check UCX_TLS and UCX_NET_DEVICES in the roles' env."),
        Symptom(
            "error: (unrecognized arguments|argument )", "correct the role's args; `vllm serve --help=all` lists them."
        ),
    )

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("vllm", "nixl", "torch"), command="vllm", watched_env=WATCHED_ENV)

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        servers = [process for worker in workers for process in self._servers(worker, network)]
        return [*servers, proxy_process(servers, network, self.serving.engine.routing)]

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return pinned_routes(workers)

    def profiled(self, process: Process, tool: Literal["torch", "nsys"], folder: str) -> Process | None:
        config = {"profiler": "torch", "torch_profiler_dir": folder} if tool == "torch" else {"profiler": "cuda"}
        env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"} if tool == "nsys" else {}  # Nsight loses forked ranks
        return replace(process, argv=(*process.argv, *spell({"profiler-config": config})), env=env | process.env)

    def _servers(self, worker: Worker, network: Network) -> Iterator[Process]:
        program = (*self._program(), "serve", self.serving.weights)
        host, (port,) = network.http_host(worker.node), network.take(worker.node, 1)
        leader, *followers = launches(self.serving, worker, network)
        leader.flags = {"host": host, "port": port, **leader.flags, "disable-uvicorn-access-log": True}
        leader.env["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = "600"  # longer than a router keeps an idle connection
        if self.serving.engine.flush_cache:  # it opens other debugging routes too, so only when asked
            leader.env["VLLM_SERVER_DEV_MODE"] = "1"
        yield leader.process(program, base_url(host, port), (port,))
        yield from (follower.process(program, "", ()) for follower in followers)

    def _program(self) -> tuple[str, ...]:
        install = self.serving.install
        if install and install.command:
            return (install.command,)
        python = install.python if install else self.serving.engine.python
        return (python, "-m", "vllm.entrypoints.cli.main") if python else ("vllm",)

    def problems(self) -> Iterator[Problem]:
        serving, model = self.serving, self.serving.model
        if serving.install:
            yield from self._install_problems(serving.install)
        if model.quantised_on_load and model.quantization not in QUANTISED_ON_LOAD:
            yield Problem(
                "model.quantization",
                f"{model.name} has no {model.quantization} checkpoint, and vLLM can only quantise it to fp8 on load.",
                f"set model.path to a checkpoint in {model.quantization}, or use model.quantization=fp8.",
            )
        for name, role in serving.topology.roles.items():
            yield from _role_problems(f"topology.{name}", role)

    def role_problems(self) -> Iterator[Problem]:
        return self._transfer_problems(self.serving.topology.prefill, self.serving.topology.decode)

    def warnings(self) -> Iterator[str]:
        version = self.serving.install.versions.get("vllm") if self.serving.install else None
        if version and not OLDEST <= release(version) <= NEWEST:
            yield f"vLLM {version} is outside the range that pdrun's flags were checked against ({REQUIREMENT})."

    def _install_problems(self, install: Install) -> Iterator[Problem]:
        version, on_cpu = install.versions.get("vllm"), self.serving.hardware.is_cpu
        cpu_build = "install vLLM's own CPU build (docs.vllm.ai, Installation, CPU) and nixl, and set engine.python."
        gpu_build = f"pip install {REQUIREMENT}, or set engine.python to an interpreter that has them."
        if version is None:
            fix = f"{cpu_build if on_cpu else gpu_build} engine=sim needs no install."
            yield Problem("engine.python", f"vLLM is not installed for {install.python}.", fix)
            return
        if on_cpu != ("cpu" in version or install.platform == "darwin"):  # how vLLM itself tells
            cause = f"vLLM {version} for {install.python} is not a {'CPU' if on_cpu else 'GPU'} build."
            yield Problem("engine.python", cause, cpu_build if on_cpu else gpu_build)
        nixl = install.versions.get("nixl")
        if self.serving.topology.disaggregated and (nixl is None or () < release(nixl) < OLDEST_NIXL):
            state = f"is too old ({nixl})" if nixl else "is not installed"
            cause = f"nixl, which moves the KV cache and does not come with vLLM, {state} for {install.python}."
            yield Problem("engine.python", cause, f"{install.python} -m pip install {NIXL_REQUIREMENT}")

    def _allocator_problems(self, name: str, role: Role) -> Iterator[Problem]:
        env = (self.serving.install.env if self.serving.install else {}) | role.env
        for variable in WATCHED_ENV:
            if "expandable_segments:True" in str(env.get(variable)) and not passed_flags(role.args).get(
                "enable-cumem-allocator"
            ):
                fix = f"unset it, or add topology.{name}.args.enable-cumem-allocator=true."
                yield Problem(variable, f"vLLM refuses expandable_segments:True on a {name} worker.", fix)

    def _transfer_problems(self, prefill: Role, decode: Role) -> Iterator[Problem]:
        """NIXL's rules. vLLM finds most of them out only at the first request."""
        shape, hardware = self.serving.model.shape, self.serving.hardware
        if self.serving.engine.transfer != "nixl":
            cause = f"'{self.serving.engine.transfer}' is not a transfer that pdrun can set up for vLLM."
            yield Problem("engine.transfer", cause, "use engine.transfer=nixl.")
        for name, role in (("prefill", prefill), ("decode", decode)):
            yield from self._allocator_problems(name, role)
            if role.pp > 1:
                cause = f"NixlConnector cannot transfer KV with pipeline parallelism (pp={role.pp})."
                yield Problem(f"topology.{name}.pp", cause, "use tp in its place, or an aggregated topology.")
        sizes = f"prefill has tp={prefill.tp} and decode tp={decode.tp}"
        if max(prefill.tp, decode.tp) % min(prefill.tp, decode.tp):
            yield Problem("topology.decode.tp", f"{sizes}; NIXL needs one to divide the other.", "make them equal.")
        elif prefill.tp != decode.tp and self.serving.model.kv_dtype == "nvfp4" and not shape.kv_lora_rank:
            yield Problem(
                "model.kv_dtype", f"{sizes}; an nvfp4 KV cache cannot be resplit.", "make them equal, or use fp8."
            )
        elif prefill.tp > max(decode.tp, shape.kv_heads) and not shape.kv_lora_rank:
            yield Problem(
                "topology.prefill.tp",
                f"{sizes}; NIXL cannot gather from more ranks than the model's {shape.kv_heads} KV heads.",
                f"use a prefill tp of at most {max(decode.tp, shape.kv_heads)}.",
            )
        sent, received = block_size(hardware, prefill), block_size(hardware, decode)
        if received % sent or (hardware.is_cpu and sent != received):
            cause = f"NIXL cannot move prefill's blocks of {sent} tokens into decode's blocks of {received}."
            yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")
        sent_by, read_by = (passed_flags(role.args).get("attention-backend") for role in (prefill, decode))
        if sent_by and read_by and sent_by != read_by:
            cause = f"prefill has attention-backend {sent_by} and decode {read_by}; NIXL needs them equal."
            yield Problem("topology.decode.args", cause, "give both roles the same one.")


def _role_problems(key: str, role: Role) -> Iterator[Problem]:
    if role.ep not in (1, role.tp * role.dp):
        cause = f"vLLM spreads experts over all tp x dp = {role.tp * role.dp} GPUs or not at all, not over {role.ep}."
        yield Problem(f"{key}.ep", cause, f"set it to {role.tp * role.dp} or 1, or change tp or dp.")
    passed = passed_flags(role.args)
    yield from managed_flag_problems(f"{key}.args", passed, MANAGED_FLAGS)
    if not isinstance(passed.get("kv-transfer-config", {}), dict):
        fix = "write it as a map, such as {kv_connector_extra_config:{num_threads:8}}."
        yield Problem(f"{key}.args", "kv-transfer-config is merged into pdrun's own, so it cannot be text.", fix)
    yield from managed_env_problems(f"{key}.env", role.env, MANAGED_ENV)
