"""LightLLM: prefill and decode behind its master, or aggregated behind the built-in proxy."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from engines.adapter import Counter, Engine, EngineSettings, Install, Needs, Serving, Symptom
from engines.checkpoints import block_fp8_problems
from engines.flags import (
    TELEMETRY_OFF,
    Flags,
    gpu_env,
    managed_env_problems,
    managed_flag_problems,
    passed_env,
    passed_flags,
    release,
    spell_flags,
)
from engines.hardware import GIB
from engines.memory import RUNTIME_BYTES
from engines.problems import BadInput, Problem
from engines.process import LOOPBACK, Network, Process, Worker, base_url
from engines.proxy.launch import proxy_problems, proxy_process
from engines.proxy.routing import PIN_HEADER
from engines.registration import MAX_PROBES, named_address, random_probes, require_ipv4, router_hosts
from engines.topology import Role
from engines.vllm_metrics import timer

CHECKED = (1, 2)
"""The release that brought unequal TP, and a master that counts its workers."""
OLDEST = (1, 1)
MPS_CONTROL = "nvidia-cuda-mps-control"
ACCEPTED_LOOPBACK = "127.0.0.2"
"""A prefill or decode worker kills itself, once loaded, if its host is spelt 127.0.0.1 or localhost."""
TRANSFER_PACKAGES = {"nccl": "cupy", "nixl": "nixl"}
STRATEGIES = {
    "round_robin": "round_robin",
    "least_loaded": "adaptive_load",
    "kv_aware": "cache_aware",
    "random": "random",
}
QUANTISED_ON_LOAD = {"fp8": "fp8w8a8", "int8": "w8a8"}
CHECKPOINT_FORMATS = ("bf16", "fp8", "int4", "mxfp4")
FP8_KV = ("fp8", "fp8_e4m3")
CALIBRATION = "kv_quant_calibration_config_path"
DEFAULT_BATCH_TOKENS = 16384
KV_MARGIN_TOKENS = 36
"""LightLLM cuts a request short that comes nearer than this to filling the KV cache."""
TRANSFER_DEFAULTS = {"pd_kv_page_size": 1024, "pd_kv_page_num": 16, "llm_kv_type": "None"}
MASTER_FOLLOWS_PREFILL = ("max_image_pixels", "disable_image_resize", "tokenizer_mode")
FOLLOWER_PORT_OFFSET = 100
"""The first node of a TP group hears from node r at multinode_httpmanager_port + 100 + r."""
SPARE_PORTS = 32
SHM_ID = "[0-9a-f]" * 16

# Flags that placement and preflight depend on, and the key that sets each.
MANAGED_FLAGS = {
    "run_mode": "topology",
    "tp": "{role}.tp",
    "dp": "{role}.dp",
    "nnodes": "{role}.tp",
    "node_rank": "{role}.tp",
    "enable_ep_moe": "{role}.ep",
    "mem_fraction": "{role}.gpu_memory_utilization",
    "running_max_req_size": "{role}.max_num_seqs",
    "performance_mode": "{role}.max_num_seqs",
    "p_mode": "{role}.max_num_seqs",
    "batch_max_tokens": "{role}.max_num_batched_tokens",
    "max_total_token_num": "{role}.kv_tokens",
    "disable_chunked_prefill": "{role}.chunked_prefill",
    "disable_dynamic_prompt_cache": "{role}.prefix_caching",
    "disable_cudagraph": "{role}.eager",
    "model_dir": "model.path",
    "model_name": "model.path",
    "max_req_total_len": "model.max_len",
    "data_type": "model.dtype",
    "pd_trans_mode": "engine.transfer",
    "pd_master_mode": "topology",
    "select_p_d_node_strategy": "engine.routing",
    "enable_mps": "engine.mps=true",  # on its way out, that worker would stop MPS for the whole host
    **dict.fromkeys(("host", "port", "nccl_host", "nccl_port", "pd_master_ip", "pd_master_port"), "launcher.port"),
    **dict.fromkeys(("multinode_httpmanager_port", "multinode_router_gloo_port"), "launcher.port"),
}

# Importing the package needs torch and takes long. This one file needs only argparse.
PARSER = """
import argparse, importlib.util, os, runpy
folder = importlib.util.find_spec("lightllm").submodule_search_locations[0]
cli = runpy.run_path(os.path.join(folder, "server", "api_cli.py"))
def parser_for(role):
    return cli["add_cli_args"](argparse.ArgumentParser()) if "add_cli_args" in cli else cli["make_argument_parser"]()
def parse(role, argv):
    parser_for(role).parse_args(argv[3:])
"""

_PAGE_RECEIVED = "trans task ret success:"
_MORE_MEMORY = "raise the role's tp or gpu_memory_utilization, or lower model.max_len."
_LESS_MEMORY = "lower the role's gpu_memory_utilization: batches and the transfer buffer come out of what it leaves."
COUNTERS = {
    "requests": Counter("lightllm_request_count_total", lazy=True),
    "tokens_cached": Counter("lightllm_cache_length_sum", lazy=True),
    "tokens_generated": Counter("lightllm_generation_tokens_total", lazy=True),
    **timer("first_token", "lightllm_request_first_token_duration"),
}
# No metric counts transfers. Decode logs each page of KV that it has taken in.
LOG_COUNTERS = {
    "tokens_transferred": _PAGE_RECEIVED + r".*start_kv_index=(\d+), end_kv_index=(\d+)",
    "transfers": _PAGE_RECEIVED + ".*cost time",
    "transfer_s": _PAGE_RECEIVED + r".*cost time: (\d[\d.e-]*)",
    "failed_transfers": "trans task ret fail:",
}
GAUGES = {"waiting": Counter("lightllm_queue_size"), "running": Counter("lightllm_num_running_reqs")}


class LightLlm(Engine):
    counters = COUNTERS
    log_counters = LOG_COUNTERS
    gauges = GAUGES
    recomputes = False
    flush_path = "/flush_cache"
    self_report_path = "/get_server_info"
    first_token_from = "prefill"
    parser = PARSER
    symptoms = (
        Symptom("client dont has same max_req_total_len", "leave the context length to model.max_len.", hangs=True),
        Symptom("prefill client must use the same", "give that flag in topology.prefill.args only.", hangs=True),
        Symptom("pd mode must specify host ip", "leave the workers' --host to pdrun."),
        Symptom(r"port \d+ has been used", "another program took the port; run again."),
        Symptom("max_total_token_num must be", _MORE_MEMORY),
        Symptom("check max len infer fail|CUDA out of memory", _LESS_MEMORY),
        Symptom("No such file or directory: 'hypercorn'", "install hypercorn in the engine's environment."),
        Symptom("can not allocate NCCL control port", "check that `hostname -i` is an address of this node."),
        Symptom(
            r"Fatal error happened in kv trans process|Failed start kv trans process|kv trans process for .* dead",
            "the error above it has the cause; engine.transfer chooses between nccl and nixl.",
            hangs=True,
        ),
        Symptom("kv transfer error|trans task ret fail", "check that the nodes reach each other, over NCCL or UCX."),
        Symptom("wait decode stage time out|wait prefill prompt ids time out", "see the workers' logs."),
        Symptom("error: (unrecognized arguments|argument )", "correct the role's args or engine.router_args."),
    )

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self._version = serving.install.versions.get("lightllm", "") if serving.install else ""
        self._is_old = () < release(self._version) < CHECKED
        if self._is_old or not serving.topology.disaggregated:
            self.log_counters = {}

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("lightllm", *TRANSFER_PACKAGES.values()), programs=("hypercorn", MPS_CONTROL))

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        require_ipv4("LightLLM", network)
        master = (*router_hosts(network), network.take_front_port()) if self.serving.topology.disaggregated else None
        groups = [list(self._servers(worker, network, master)) for worker in workers]
        servers = list(itertools.chain(*groups))
        if master:
            router = self._master(servers, network.lead, master[0], master[2])
        else:
            router = proxy_process(servers, network, self.serving.engine.routing)
        used = {node: set(router.ports if node == network.lead else ()) for node in network.bindings}
        for server in servers:
            used[server.node].update(server.ports)
        servers = [server for group in groups for server in _with_tp_ports(group, network, used)]
        return [*(self._with_mps(servers, network) if self.serving.engine.mps else servers), router]

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        if not self.serving.topology.disaggregated:
            return [{PIN_HEADER: name} for worker in workers for name in _entries(worker)]
        # A link is made on first use, between one GPU of each side, and each worker takes its GPUs in turn.
        prefill, decode = (role.workers * role.gpus_per_worker for role in self.serving.topology.roles.values())
        if self.serving.engine.routing == "round_robin":  # both sides advance together, so these pairs recur
            return [{}] * min(math.lcm(prefill, decode), MAX_PROBES)
        return random_probes(prefill * decode)

    def must_agree(self, self_report: str) -> dict[str, str]:
        shared = {
            "model.max_len": "max_req_total_len",
            "model.dtype": "data_type",
            "model.kv_dtype": "llm_kv_type",
            "engine.transfer": "pd_trans_mode",
            "args.pd_kv_page_size": "pd_kv_page_size",
        }
        report = json.loads(self_report)
        return {key: str(report[name]) for key, name in shared.items() if name in report}

    def _servers(self, worker: Worker, network: Network, master: tuple[str, str, int] | None) -> Iterator[Process]:
        role, nodes = worker.settings, len(worker.shares)
        if nodes > 1 and role.dp % nodes and (master or role.dp > 1):
            cause = f"tp={role.tp} crosses nodes, which LightLLM allows only an aggregated worker with dp=1."
            raise BadInput(Problem(f"topology.{worker.role}.tp", cause, "keep tp within a node, and grow with dp."))
        (store_port,) = network.take(worker.node, 1)
        for rank, share in enumerate(worker.shares):
            host = network.http_host(share.node)
            ports = (*network.take(share.node, 1), *(() if rank else (store_port,)))
            flags: Flags = {"nccl_host": network.host(worker.node), "nccl_port": store_port}
            if nodes > 1:
                flags |= {"nnodes": nodes, "node_rank": rank}
            if master:
                host = ACCEPTED_LOOPBACK if network.host(share.node) == LOOPBACK else network.host(share.node)
                flags |= {"pd_master_ip": master[1], "pd_master_port": master[2]}
                if self.serving.engine.transfer == "nccl":
                    named_address(
                        network, share.node, "LightLLM's NCCL channel advertises it", ", or use engine.transfer=nixl"
                    )
                if not self._is_old:
                    flags["pd_trans_mode"] = self.serving.engine.transfer
                elif worker.role == "decode":
                    ports += network.take(share.node, 1)
                    flags["pd_decode_rpyc_port"] = ports[-1]
            elif rank and role.dp == 1:
                named_address(network, share.node, "LightLLM sends requests there")
            mode = "normal" if worker.role == "agg" else worker.role
            process = worker.process(
                base_url(host, ports[0]),
                ports,
                self._command(mode, host, ports[0], flags | self._role_flags(role, nodes) | _passed(role)),
                self._env() | gpu_env(share.gpus) | passed_env(role.env),
                rank,
                # An old master cannot count its workers, but they register as they come up, if it is there by then.
                waits_for=("router",) if master and self._is_old else (),
                shm_patterns=(f"{SHM_ID}_{rank}_*",),
            )
            # With DP each node takes requests and keeps counts of its own.
            yield replace(process, node_rank=0) if role.dp > 1 else process

    def _master(self, servers: Sequence[Process], node: str, host: str, port: int) -> Process:
        prefill, decode = (sum(server.role == role for server in servers) for role in ("prefill", "decode"))
        settings, prefill_flags = self.serving.engine, _passed(self.serving.topology.prefill)
        flags = {
            "pd_master_mode": None if self._is_old else f"{prefill}p{decode}d",
            "select_p_d_node_strategy": STRATEGIES[settings.routing],
            **{name: prefill_flags.get(name) for name in MASTER_FOLLOWS_PREFILL},
            **passed_flags(settings.router_args, "_"),
        }
        return Process(
            name="router",
            role="router",
            node=node,
            argv=self._command("pd_master", host, port, flags),
            url=base_url(host, port),
            ports=(port,),
            env={
                **self._env(),
                "CUDA_VISIBLE_DEVICES": "",
                # Or it would send a long output through prefill and transfer again every 2,048 tokens.
                "LIGHTLLM_PD_SPLIT_MAX_NEW_TOKENS": str(self.serving.model.context_len),
            },
            health_path="/readiness",  # 200 only with exactly the workers of pd_master_mode
            shm_patterns=(f"{SHM_ID}_pd_master_*",),
        )

    def _with_mps(self, servers: Sequence[Process], network: Network) -> Iterator[Process]:
        """A daemon of the run's own on each node. Its clients number the GPUs by their place in its list."""
        programs = self.serving.install.programs if self.serving.install else {}
        for node in dict.fromkeys(server.node for server in servers):
            clients = [server for server in servers if server.node == node]
            gpus, name = [gpu for client in clients for gpu in client.gpus], f"mps-{node}"
            env = dict.fromkeys(("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), network.bindings[node].scratch)
            argv = (programs.get(MPS_CONTROL, MPS_CONTROL), "-f")
            yield Process(name, "service", node, argv, "", (), env=env | gpu_env(gpus), on_host=True)
            for client in clients:
                seen = gpu_env(gpu if isinstance(gpu, str) else gpus.index(gpu) for gpu in client.gpus)
                yield replace(client, env=client.env | env | seen, waits_for=(*client.waits_for, name))

    def _command(self, mode: str, host: str, port: int, flags: Flags) -> tuple[str, ...]:
        serving, model = self.serving, self.serving.model
        common = {
            "run_mode": mode,
            "host": host,
            "port": port,
            "model_dir": serving.weights,
            "model_name": model.path,
            "max_req_total_len": model.context_len,
            "trust_remote_code": model.trust_remote_code,
        }
        python = serving.install.python if serving.install else serving.engine.python or "python3"
        return (python, "-m", "lightllm.server.api_server", *spell_flags(common | flags))

    def _env(self) -> dict[str, str]:
        return TELEMETRY_OFF | {"LIGHTLLM_LOG_LEVEL": "info"}

    def _role_flags(self, role: Role, nodes: int) -> Flags:
        model, batch_tokens = self.serving.model, role.max_num_batched_tokens
        if role.chunked_prefill and role.kv_tokens and role.kv_tokens <= DEFAULT_BATCH_TOKENS // role.dp:
            batch_tokens = batch_tokens or role.kv_tokens - 1
        return {
            "tp": role.tp * role.dp,  # all of its GPUs, which dp then divides
            "dp": role.dp if role.dp > 1 else None,
            "enable_ep_moe": role.ep > 1,
            "mem_fraction": role.gpu_memory_utilization,
            "max_total_token_num": role.kv_tokens,
            # The DP ranks of a node share its request slots.
            "running_max_req_size": role.max_num_seqs and role.max_num_seqs * max(1, role.dp // nodes),
            "graph_max_batch_size": role.max_num_seqs,
            "batch_max_tokens": batch_tokens,
            "disable_chunked_prefill": not role.chunked_prefill,
            "disable_dynamic_prompt_cache": not role.prefix_caching,
            "disable_cudagraph": bool(role.eager),
            "data_type": None if model.dtype == "auto" else model.dtype,
            "llm_kv_type": "fp8kv_sph" if model.kv_dtype in FP8_KV else None,
            "quant_type": QUANTISED_ON_LOAD.get(model.quantization or "") if model.quantised_on_load else None,
            "enable_rl": self.serving.engine.flush_cache,  # it opens other control routes too, so only when asked
        }

    def problems(self) -> Iterator[Problem]:
        serving = self.serving
        if serving.hardware.is_cpu:
            yield Problem("hardware", "LightLLM does not run on a CPU.", "use GPUs, or engine=vllm or engine=sim.")
        if serving.install:
            yield from self._install_problems(serving.install)
        yield from self._router_problems()
        yield from self._model_problems()
        for name, role in serving.topology.roles.items():
            yield from self._worker_problems(name, role)

    def role_problems(self) -> Iterator[Problem]:
        prefill, decode = self.serving.topology.prefill, self.serving.topology.decode
        if self._is_old and prefill.tp != decode.tp:
            cause = (
                f"prefill has tp={prefill.tp} and decode tp={decode.tp}; "
                f"LightLLM {self._version} cannot move KV between them, and ends with `kv move time out`."
            )
            yield Problem("topology.decode.tp", cause, "make them equal, or use LightLLM 1.2 or later.")
        sent, read = self._transfer_flags(prefill), self._transfer_flags(decode)
        for flag in ("llm_kv_type", "pd_kv_page_size"):
            if str(sent[flag]) != str(read[flag]):
                cause = f"prefill has {flag} {sent[flag]} and decode {read[flag]}, so KV pages would be misread."
                yield Problem("topology.decode.args", cause, "give both roles the same one.")
        if str(read["llm_kv_type"]).startswith("int"):
            cause = f"LightLLM does not transfer the scales of an {read['llm_kv_type']} cache."
            yield Problem("topology.decode.args", cause, "remove llm_kv_type, or use an aggregated topology.")

    def warnings(self) -> Iterator[str]:
        if self._is_old:
            yield (
                f"LightLLM {self._version} picks some ports itself, does not count its workers and gives no proof of "
                "transfer. pdrun is made for 1.2."
            )
        elif release(self._version) > CHECKED:
            yield f"LightLLM {self._version} is newer than the 1.2 that pdrun's flags were checked against."

    def _transfer_flags(self, role: Role) -> Flags:
        flags = self._role_flags(role, 1) | _passed(role)
        return {name: flags.get(name) or default for name, default in TRANSFER_DEFAULTS.items()}

    def _install_problems(self, install: Install) -> Iterator[Problem]:
        settings = self.serving.engine
        fix = "install 1.2 from github.com/ModelTC/LightLLM, or use its makers' image, and set engine.python."
        if "lightllm" not in install.versions:
            yield Problem("engine.python", f"LightLLM is not installed for {install.python}.", fix)
            return
        if () < release(self._version) < OLDEST:
            yield Problem("engine.python", f"LightLLM {self._version} is too old (so is the one on PyPI).", fix)
        wanted = TRANSFER_PACKAGES.get(settings.transfer or "") if self.serving.topology.disaggregated else None
        if wanted and self._is_old and wanted == "nixl":
            yield Problem("engine.transfer", f"pdrun cannot set up NIXL for LightLLM {self._version}.", fix)
        elif wanted and not self._is_old and wanted not in install.versions:
            cause = (
                f"{wanted}, which LightLLM's {settings.transfer} transfer needs, is not installed for {install.python}."
            )
            yield Problem("engine.python", cause, "install LightLLM's requirements.txt there.")
        if "hypercorn" not in install.programs:
            cause = f"hypercorn, which serves LightLLM's HTTP, is neither beside {install.python} nor on PATH."
            yield Problem("engine.python", cause, f"{install.python} -m pip install hypercorn")
        if settings.mps and MPS_CONTROL not in install.programs:
            yield Problem(
                "engine.mps", f"{MPS_CONTROL} is not on PATH.", "it comes with NVIDIA's driver; or remove it."
            )

    def _router_problems(self) -> Iterator[Problem]:
        settings = self.serving.engine
        if settings.transfer not in TRANSFER_PACKAGES:
            yield Problem("engine.transfer", f"LightLLM has no '{settings.transfer}' transfer.", "use nccl or nixl.")
        if self.serving.topology.disaggregated:
            yield from self.unused_settings("mps", "router_args")
            yield from managed_flag_problems(
                "engine.router_args", passed_flags(settings.router_args, "_"), MANAGED_FLAGS
            )
            if settings.router == "builtin":
                yield Problem("engine.router", "LightLLM's prefill and decode obey only its master.", "remove it.")
        else:
            yield from self.unused_settings("mps")
            yield from proxy_problems(settings)
            if settings.router == "native":
                cause = "LightLLM has no router for aggregated workers."
                yield Problem("engine.router", cause, "remove it, and they get the built-in proxy.")

    def _model_problems(self) -> Iterator[Problem]:
        model = self.serving.model
        if model.dummy_weights:
            yield Problem("model.dummy_weights", "LightLLM cannot make up weights.", "remove it.")
        if model.quantization not in (QUANTISED_ON_LOAD if model.quantised_on_load else (None, *CHECKPOINT_FORMATS)):
            cause = f"LightLLM cannot load {model.name} as {model.quantization}."
            yield Problem("model.quantization", cause, "quantise a bf16 checkpoint to fp8 or int8, or take an AWQ one.")
        yield from block_fp8_problems("LightLLM", model)
        if model.kv_dtype not in ("auto", model.dtype, *(() if model.shape.kv_lora_rank else FP8_KV)):
            cause = f"LightLLM has no {model.kv_dtype} KV cache for {model.name} with model.dtype={model.dtype}."
            yield Problem("model.kv_dtype", cause, "remove it, and the cache follows model.dtype.")

    def _worker_problems(self, name: str, role: Role) -> Iterator[Problem]:
        key, model, passed = f"topology.{name}", self.serving.model, _passed(role)
        yield from managed_flag_problems(f"{key}.args", passed, MANAGED_FLAGS)
        yield from managed_env_problems(f"{key}.env", role.env)
        if role.pp > 1:
            yield Problem(f"{key}.pp", f"LightLLM has no pipeline parallelism (pp={role.pp}).", "use tp in its place.")
        if role.dp > 1 and not model.shape.experts:
            cause = f"LightLLM's dp is for attention in models with experts, and {model.name} has none."
            yield Problem(f"{key}.dp", cause, "use more workers in its place.")
        if role.ep not in (1, role.tp * role.dp):
            cause = f"LightLLM spreads experts over all {role.tp * role.dp} GPUs or not at all, not over {role.ep}."
            yield Problem(f"{key}.ep", cause, f"set it to {role.tp * role.dp} or 1, or change tp or dp.")
        if model.shape.family == "llama" and role.tp > model.shape.kv_heads:
            cause = f"LightLLM cannot split the {model.shape.kv_heads} KV heads of {model.name} over tp={role.tp}."
            yield Problem(f"{key}.tp", cause, f"use at most {model.shape.kv_heads}.")
        if role.block_size not in (None, 1):
            cause = f"LightLLM's KV cache is kept by the token, not in blocks of {role.block_size}."
            yield Problem(f"{key}.block_size", cause, "remove it.")
        if model.kv_dtype in FP8_KV and not model.shape.kv_lora_rank and not passed.get(CALIBRATION):
            cause = "LightLLM's fp8 KV cache needs a file of scales for the model."
            yield Problem("model.kv_dtype", cause, f"give it as {key}.args.{CALIBRATION}, or remove model.kv_dtype.")
        if name == "decode" and passed.get("enable_cpu_cache"):
            yield Problem(f"{key}.args", "LightLLM refuses enable_cpu_cache on decode.", "give it to prefill only.")
        if name == "decode" and str(role.env.get("LIGHTLLM_LOG_LEVEL", "info")).lower() not in ("info", "debug"):
            cause = "LightLLM's only proof of a transfer is a line in decode's log, which this level would hide."
            yield Problem(f"{key}.env", cause, "set LIGHTLLM_LOG_LEVEL to info or debug.")
        yield from self._memory_problems(name, role)

    def _memory_problems(self, name: str, role: Role) -> Iterator[Problem]:
        key, model, memory_gib = f"topology.{name}", self.serving.model, self.serving.hardware.memory_gib
        least = max(model.context_len + KV_MARGIN_TOKENS, (role.max_num_batched_tokens or 0) + 1)
        if role.kv_tokens and role.kv_tokens < least:
            cause = f"LightLLM needs {least:,} tokens of KV, more than a batch or a request, not {role.kv_tokens:,}."
            yield Problem(f"{key}.kv_tokens", cause, "raise it, or lower model.max_len and max_num_batched_tokens.")
        if role.gpu_memory_utilization == 1:
            cause = "LightLLM's batches come out of the memory that this leaves."
            yield Problem(f"{key}.gpu_memory_utilization", cause, "use less than 1, such as 0.9.")
        elif name != "agg" and memory_gib and not role.kv_tokens and not self._is_old:
            pages, size = (self._transfer_flags(role)[flag] for flag in ("pd_kv_page_num", "pd_kv_page_size"))
            if not (str(pages).isdigit() and str(size).isdigit()):
                cause = f"pd_kv_page_num and pd_kv_page_size must be whole numbers, not {pages} and {size}."
                yield Problem(f"{key}.args", cause, "correct them.")
                return
            # Every GPU's buffer holds all KV heads, and is filled by a second process with a CUDA context of its own.
            needed_gib = (int(pages) * int(size) * model.kv_bytes_per_token(1) + RUNTIME_BYTES) / GIB
            if (left_gib := (1 - role.gpu_memory_utilization) * memory_gib) < needed_gib:
                cause = (
                    f"LightLLM's transfer needs {needed_gib:.1f} GiB of each GPU outside the memory fraction, "
                    f"and {role.gpu_memory_utilization:g} leaves {left_gib:.1f} GiB."
                )
                yield Problem(f"{key}.gpu_memory_utilization", cause, f"lower it, or lower {key}.args.pd_kv_page_num.")


def _passed(role: Role) -> Flags:
    return passed_flags(role.args, "_")


def _entries(worker: Worker) -> list[str]:
    """The processes of a worker that take requests."""
    others = range(1, len(worker.shares) if worker.settings.dp > 1 else 0)
    return [worker.name, *(f"{worker.name}.{rank}" for rank in others)]


def _with_tp_ports(group: Sequence[Process], network: Network, used: dict[str, set[int]]) -> Iterator[Process]:
    """A TP group across nodes opens the same two ports on each, so they must also miss the others' own blocks."""
    head, *followers = group
    if not any(follower.node_rank for follower in followers):
        yield from group
        return
    offsets = [0, 1, *(FOLLOWER_PORT_OFFSET + follower.node_rank for follower in followers)]
    candidates = network.take(head.node, SPARE_PORTS + offsets[-1])[:SPARE_PORTS]
    taken = set().union(*(used[process.node] for process in group))
    first = next(port for port in candidates if taken.isdisjoint(port + offset for offset in offsets))
    flags = tuple(spell_flags({"multinode_httpmanager_port": first, "multinode_router_gloo_port": first + 1}))
    for process in group:
        ports = tuple(first + offset for offset in (offsets[:2] if process.node_rank else offsets))
        used[process.node].update(ports)
        yield replace(process, argv=process.argv + flags, ports=process.ports + ports)
