"""FastDeploy: splitwise prefill and decode, or mixed workers, behind its Python router."""

import contextlib
import json
import math
from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from engines.adapter import Counter, Engine, EngineSettings, Install, Needs, Symptom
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
from engines.memory import BatchLimits, batch_limits
from engines.problems import BadInput, Problem
from engines.process import Device, Network, Process, Worker, base_url, host_port
from engines.registration import named_address, random_probes, require_ipv4, router_hosts
from engines.topology import Role
from engines.vllm_metrics import timer

CHECKED = (2, 6)
DISTRIBUTION = "fastdeploy-gpu"
NODE_GPUS = 8
"""It assumes nodes of this size, and knows a GPU by an index below it."""
QUEUE_PORTS = 2 * NODE_GPUS
KEY_BITS = 20
MAX_SEQS = 512
MIN_CONTEXT = 16
DEFAULT_BLOCK = 64
RESERVED_BLOCKS = 2
MAX_CONNECTIONS = 2**16
SPLITWISE_ROLES = {"prefill": "prefill", "decode": "decode", "agg": "mixed"}
TRANSFERS = ("ipc", "rdma", "ipc,rdma")
QUANTISED_ON_LOAD = {"fp8": "block_wise_fp8", "int8": "wint8", "int4": "wint4"}
NATIVE_FAMILIES = ("deepseek_v3", "ernie4_5", "glm4_moe", "glm_moe_dsa", "gpt_oss", "qwen2", "qwen3")
"""How the model_type begins of those that it implements itself."""

_PORT_FLAGS = ("engine-worker-queue-port", "cache-queue-port", "pd-comm-port", "rdma-comm-ports")
# Flags that placement and preflight depend on, and the key that sets each.
MANAGED_FLAGS = {
    "splitwise-role": "topology",
    "tensor-parallel-size": "{role}.tp",
    "tp": "{role}.tp",
    "data-parallel-size": "{role}.dp",
    "local-data-parallel-id": "{role}.dp",
    "ips": "{role}.dp",
    "enable-expert-parallel": "{role}.ep",
    "gpu-memory-utilization": "{role}.gpu_memory_utilization",
    "max-num-seqs": "{role}.max_num_seqs",
    "max-num-batched-tokens": "{role}.max_num_batched_tokens",
    "num-gpu-blocks-override": "{role}.kv_tokens",
    "block-size": "{role}.block_size",
    "enable-chunked-prefill": "{role}.chunked_prefill",
    "enable-prefix-caching": "{role}.prefix_caching",
    "model": "model.path",
    "served-model-name": "model.path",
    "max-model-len": "model.max_len",
    "cache-transfer-protocol": "engine.transfer",
    "config": "{role}.args",
    "api-key": "a gateway in front of the router, which passes no key on",
    **dict.fromkeys(("host", "port", "metrics-port", "controller-port", "router", *_PORT_FLAGS), "launcher.port"),
}
MANAGED_ROUTER_FLAGS = {"host": "launcher.port", "port": "launcher.port", "splitwise": "topology"}
MANAGED_ENV = ("FD_LOG_DIR", "FD_ENABLE_MULTI_API_SERVER", "FD_DISABLE_CHUNKED_PREFILL", "INFERENCE_MSG_QUEUE_ID")
NEGATABLE = (
    "enable-prefix-caching",
    "enable-output-caching",
    "enable-overlap-schedule",
    "shutdown-comm-group-if-worker-idle",
)
GRAPH_FLAG = "graph-optimization-config"

# Importing it writes logs and metrics, which would land in the user's folder.
PARSER = """
import os, tempfile
scratch = tempfile.TemporaryDirectory()
os.environ["FD_LOG_DIR"] = os.environ["PROMETHEUS_MULTIPROC_DIR"] = scratch.name
from fastdeploy.entrypoints.openai.utils import make_arg_parser
from fastdeploy.router.router import RouterArgs
from fastdeploy.utils import FlexibleArgumentParser
def parser_for(role):
    return (RouterArgs.add_cli_args if role == "router" else make_arg_parser)(FlexibleArgumentParser())
def parse(role, argv):
    parser_for(role).parse_args(argv[3:])
"""

_RDMA = "check the RDMA devices and KVCACHE_RDMA_NICS; on one node at equal tp, engine.transfer=ipc needs none."
COUNTERS = {
    "requests": Counter("fastdeploy:requests_number_total"),
    "tokens_cached": Counter("fastdeploy:prefix_cache_token_num_total"),
    "tokens_generated": Counter("fastdeploy:generation_tokens_total"),
    "failed_transfers": Counter("fastdeploy:failed_recv_first_token_req_num_total"),
    **timer("admission", "fastdeploy:request_queue_time_seconds"),
    **timer("prefill", "fastdeploy:request_prefill_time_seconds"),
    **timer("first_token", "fastdeploy:time_to_first_token_seconds"),
    **timer("decode", "fastdeploy:request_decode_time_seconds"),
}
# Logged once prefill has reported every layer as written. No metric counts that.
LOG_COUNTERS = {"handoffs": "D has successfully added prefilled request"}
GAUGES = {
    "waiting": Counter("fastdeploy:num_requests_waiting"),
    "running": Counter("fastdeploy:num_requests_running"),
    "transferring": Counter("fastdeploy:decode_preallocated_req_num"),
}


class FastDeploy(Engine):
    counters = COUNTERS
    log_counters = LOG_COUNTERS
    gauges = GAUGES
    kv_usage = None  # its gpu_cache_usage_perc counts cached prefixes as in use
    recomputes = False
    needs_min_tokens = True  # it drops ignore_eos without a word
    log_folder_env = "FD_LOG_DIR"
    self_report_path = "/config-info"
    parser = PARSER
    symptoms = (
        Symptom("Out of memory error on GPU", "lower the role's gpu_memory_utilization or max_num_batched_tokens."),
        Symptom(
            "prefill_kvcache_block_num.* should be larger", "give the role more KV memory, or lower model.max_len."
        ),
        Symptom("The installation of the RDMA library failed|Failed to initialize RDMA environment", _RDMA, hangs=True),
        Symptom("is already in use", "another program took the port; run again."),
        Symptom(r"\[custom_ftok\] stat\(", "make sure that /opt and /dev/shm exist where it runs.", hangs=True),
        Symptom("Ignore them and assign new ones", "this version counts ports otherwise; use 2.6.", hangs=True),
        Symptom("only supports block-wise FP8", "use the bf16 checkpoint, and model.quantization=fp8."),
        Symptom("The tp_size of prefill and decode should be equal", "make tp equal, or decode's 1."),
        Symptom(r"write cache failed|connect to \S+ failed|prefill failed to send cache", _RDMA),
        Symptom(
            "kv signal full msg buffer", "another FastDeploy on this host shares a queue key; stop it.", hangs=True
        ),
        Symptom("error: (unrecognized arguments|argument )", "correct the role's args or engine.router_args."),
        Symptom(
            "Failed to launch worker processes|Failed to initialize FastDeploy|Worker process has died",
            "the cause is in workerlog.0 or launch_worker.log, in the folder that has this log's name.",
            hangs=True,
        ),
    )

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("fastdeploy", DISTRIBUTION, "paddle"), gpu_indices=True)

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        require_ipv4("FastDeploy", network)
        (listen, dial), port = router_hosts(network), network.take_front_port()
        shared = {"router": host_port(dial, port), "cache-transfer-protocol": self._transfer(workers)}
        queue_ports = {node: network.take(node, QUEUE_PORTS) for node in network.bindings}
        servers = [server for worker in workers for server in self._servers(worker, network, queue_ports, shared)]
        flags = {"host": listen, "port": port, "splitwise": self.serving.topology.disaggregated}
        router = Process(
            name="router",
            role="router",
            node=network.lead,
            argv=self._command("router.launch", flags | passed_flags(self.serving.engine.router_args)),
            url=base_url(listen, port),
            ports=(port,),
            env=TELEMETRY_OFF | {"CUDA_VISIBLE_DEVICES": ""},
            health_path="/registered_number",
        )
        return [*servers, router]

    def is_ready(self, process: Process, health_reply: str) -> bool:
        return process.role != "router" or +Tally(json.loads(health_reply)) == self._instances()

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return random_probes(math.prod(self._instances().values()))

    def must_agree(self, self_report: str) -> dict[str, str]:
        report = json.loads(self_report)
        shared = {
            "block_size": ("cache_config", "block_size"),
            "model.kv_dtype": ("cache_config", "cache_dtype"),
            "model.max_len": ("model_config", "max_model_len"),
        }
        return {key: str(report[part][name]) for key, (part, name) in shared.items() if name in report.get(part, {})}

    def _instances(self) -> dict[str, int]:
        """What the router should count. Each DP rank registers for itself."""
        return {SPLITWISE_ROLES[name]: role.workers * role.dp for name, role in self.serving.topology.roles.items()}

    def _transfer(self, workers: Sequence[Worker]) -> str:
        """The router asks for RDMA wherever IPC will not do, without looking whether the workers have it."""
        topology, chosen = self.serving.topology, self.serving.engine.transfer
        nodes = {share.node for worker in workers for share in worker.shares}
        if not topology.disaggregated or (len(nodes) == 1 and topology.prefill.tp == topology.decode.tp):
            return chosen or "ipc"
        if chosen == "ipc" and len(nodes) > 1:
            cause = f"{topology.label} lies on {len(nodes)} nodes, and CUDA IPC works within one."
            raise BadInput(Problem("engine.transfer", cause, "remove it, or use rdma."))
        return chosen or "ipc,rdma"

    def _servers(
        self, worker: Worker, network: Network, queue_ports: dict[str, tuple[int, ...]], shared: Flags
    ) -> Iterator[Process]:
        """A server for each DP rank, as its multi_api_server starts them; but that one never notices a death."""
        role = worker.settings
        _check_shares(worker)
        hosts = [named_address(network, share.node, "FastDeploy advertises nothing else") for share in worker.shares]
        ranks = role.dp // len(hosts)
        env = TELEMETRY_OFF | {
            "FD_MODEL_SOURCE": "HUGGINGFACE",
            "FD_ENABLE_MULTI_API_SERVER": str(int(role.dp > 1)),
            "FD_DISABLE_CHUNKED_PREFILL": str(int(not role.chunked_prefill)),
        }
        for node_rank, (share, host) in enumerate(zip(worker.shares, hosts, strict=True)):
            http, cache, control = (network.take(share.node, ranks) for _ in range(3))
            rdma = network.take(share.node, ranks * role.tp)
            queues = [_queue_port(queue_ports[share.node], gpu) for gpu in share.gpus[:: role.tp]]
            # A list of the wrong length is replaced by random ports, so every role gets all four.
            lists = {
                flag: _commas(ports) for flag, ports in zip(_PORT_FLAGS, (queues, cache, control, rdma), strict=True)
            }
            for rank in range(ranks):
                own = slice(rank * role.tp, (rank + 1) * role.tp)
                flags = {
                    "host": host,
                    "port": http[rank],
                    "splitwise-role": SPLITWISE_ROLES[worker.role],
                    "ips": _commas(hosts) if len(hosts) > 1 else None,
                    "local-data-parallel-id": rank if role.dp > 1 else None,
                    **shared,
                    **lists,
                    **self._worker_flags(role),
                }
                process = worker.process(
                    base_url(host, http[rank]),
                    (http[rank], queues[rank], cache[rank], control[rank], *rdma[own]),
                    self._command("entrypoints.openai.api_server", flags),
                    env | gpu_env(share.gpus) | passed_env(role.env),
                    node_rank,
                    ipc_keys=ipc_keys(queues[rank], range(own.start, own.stop) if worker.role == "prefill" else ()),
                    shm_patterns=_shm_patterns(http[rank], queues[rank], cache[rank], share.gpus[own]),
                )
                number = node_rank * ranks + rank
                name = f"{worker.name}.{number}" if number else worker.name
                yield replace(process, name=name, gpus=share.gpus[own], node_rank=0)

    def _command(self, module: str, flags: Flags) -> tuple[str, ...]:
        install = self.serving.install
        python = install.python if install else self.serving.engine.python or "python3"
        return (python, "-m", f"fastdeploy.{module}", *spell_flags(flags, NEGATABLE.__contains__))

    def _limits(self, role: Role) -> BatchLimits:
        """Its own default of 8 sequences would be no match for any other engine."""
        model = self.serving.model
        usual = batch_limits(model, self.serving.hardware, role)
        seqs = role.max_num_seqs or min(usual.seqs, MAX_SEQS)
        return BatchLimits(seqs, role.max_num_batched_tokens or min(usual.tokens, seqs * model.context_len))

    def _worker_flags(self, role: Role) -> Flags:
        model, limits, passed = self.serving.model, self._limits(role), passed_flags(role.args)
        graphs = {} if role.eager is None else {"use_cudagraph": not role.eager}
        return {
            "model": self.serving.weights,
            "served-model-name": model.path,
            "max-model-len": model.context_len,
            "quantization": QUANTISED_ON_LOAD.get(model.quantization or "") if model.quantised_on_load else None,
            "load-choices": "dummy" if model.dummy_weights else None,
            "tensor-parallel-size": role.tp,
            "data-parallel-size": role.dp if role.dp > 1 else None,
            "enable-expert-parallel": role.ep > 1,
            "gpu-memory-utilization": role.gpu_memory_utilization,
            "num-gpu-blocks-override": role.kv_tokens and math.ceil(role.kv_tokens / _block_size(role)),
            "block-size": role.block_size,
            "max-num-seqs": limits.seqs,
            "max-num-batched-tokens": limits.tokens,
            "enable-prefix-caching": None if role.prefix_caching else False,
            "max-concurrency": MAX_CONNECTIONS,  # beyond it, requests get 429 and do not queue
            **passed,
            GRAPH_FLAG: graphs | (passed.get(GRAPH_FLAG) or {}) or None,
        }

    def problems(self) -> Iterator[Problem]:
        serving, settings = self.serving, self.serving.engine
        if serving.hardware.is_cpu:
            yield Problem("hardware", "pdrun runs FastDeploy on GPUs only.", "use GPUs, or engine=vllm or engine=sim.")
        if serving.install:
            yield from _install_problems(serving.install)
        yield from self.unused_settings("router_args")
        yield from managed_flag_problems("engine.router_args", passed_flags(settings.router_args), MANAGED_ROUTER_FLAGS)
        if settings.router == "builtin":
            yield Problem("engine.router", "FastDeploy's workers are served by its own router only.", "remove it.")
        if settings.routing != "random":
            cause = f"FastDeploy's router picks workers at random, and has no {settings.routing} routing."
            yield Problem("engine.routing", cause, "remove it.")
        if settings.transfer not in (None, *TRANSFERS):
            yield Problem("engine.transfer", f"FastDeploy has no '{settings.transfer}' transfer.", "use ipc or rdma.")
        if settings.flush_cache:
            cause = "FastDeploy has no way to empty its prefix cache."
            yield Problem("engine.flush_cache", cause, "remove it; prompts differ between points anyway.")
        yield from self._model_problems()
        for name, role in serving.topology.roles.items():
            yield from _worker_problems(name, role)
            yield from self._limit_problems(f"topology.{name}", role)

    def role_problems(self) -> Iterator[Problem]:
        prefill, decode = self.serving.topology.prefill, self.serving.topology.decode
        sizes = f"prefill has tp={prefill.tp} and decode tp={decode.tp}"
        if decode.tp not in (1, prefill.tp):
            cause = f"{sizes}; FastDeploy's router would refuse every request."
            yield Problem(
                "topology.decode.tp", cause, f"set it to {prefill.tp} or 1." if prefill.tp > 1 else "set it to 1."
            )
        elif prefill.tp != decode.tp and self.serving.engine.transfer == "ipc":
            yield Problem("engine.transfer", f"{sizes}; IPC needs them equal.", "make them equal, or use rdma.")
        if _block_size(prefill) != _block_size(decode):
            cause = f"prefill's blocks have {_block_size(prefill)} tokens and decode's {_block_size(decode)}."
            yield Problem("topology.decode.block_size", cause, "give both roles the same block_size.")
        sent, read = (_kv_type(role) for role in (prefill, decode))
        if sent != read:
            cause = f"prefill's KV cache is {sent} and decode's {read}, so blocks would be misread."
            yield Problem("topology.decode.args", cause, "give both roles the same kv_cache_quant_type.")

    def warnings(self) -> Iterator[str]:
        install, model = self.serving.install, self.serving.model
        version = install.versions.get(DISTRIBUTION, "") if install else ""
        if release(version) > CHECKED:
            yield f"FastDeploy {version} is newer than the 2.6 that pdrun's flags and IPC keys were checked against."
        if model.shape.family and not model.shape.family.startswith(NATIVE_FAMILIES):
            yield f"FastDeploy has no {model.shape.family} model of its own, and runs it through PaddleFormers."

    def _model_problems(self) -> Iterator[Problem]:
        model = self.serving.model
        if model.dtype not in ("auto", "bfloat16"):
            yield Problem("model.dtype", f"FastDeploy has no flag for {model.dtype}.", "remove it.")
        if model.kv_dtype not in ("auto", "bfloat16"):
            cause = f"FastDeploy has no flag for a {model.kv_dtype} KV cache: it goes by the quantization config."
            yield Problem("model.kv_dtype", cause, "remove it; a role's args.quantization takes kv_cache_quant_type.")
        if model.trust_remote_code:
            yield Problem("model.trust_remote_code", "FastDeploy does not run a model's own code.", "remove it.")
        if model.quantised_on_load and model.quantization not in QUANTISED_ON_LOAD:
            cause = f"FastDeploy cannot quantise {model.name} to {model.quantization} on load."
            yield Problem("model.quantization", cause, f"use {', '.join(QUANTISED_ON_LOAD)}, or another model.path.")
        yield from block_fp8_problems("FastDeploy", model)
        if model.context_len < MIN_CONTEXT:
            yield Problem("model.max_len", f"FastDeploy needs at least {MIN_CONTEXT} tokens.", "raise it.")

    def _limit_problems(self, key: str, role: Role) -> Iterator[Problem]:
        limits, context, block = self._limits(role), self.serving.model.context_len, _block_size(role)
        if limits.seqs > MAX_SEQS:
            cause = f"FastDeploy runs at most {MAX_SEQS} sequences, not {limits.seqs:,}."
            yield Problem(f"{key}.max_num_seqs", cause, "lower it, or add workers.")
        if role.max_num_batched_tokens and not block <= limits.tokens <= limits.seqs * context:
            cause = (
                f"FastDeploy wants between a block, {block}, and max_num_seqs x model.max_len, "
                f"{limits.seqs * context:,}, not {limits.tokens:,}."
            )
            yield Problem(f"{key}.max_num_batched_tokens", cause, "bring it within those, or remove it.")
        least = context // block + RESERVED_BLOCKS
        if role.kv_tokens and math.ceil(role.kv_tokens / block) < least:
            cause = f"FastDeploy needs {least * block:,} tokens of KV for one request, not {role.kv_tokens:,}."
            yield Problem(f"{key}.kv_tokens", cause, "raise it, or lower model.max_len.")


def ipc_keys(queue_port: int, prefill_ranks: Iterable[int]) -> tuple[int, ...]:
    """The low bits of the System V keys: of the token queue, and of each prefill rank's signal that a layer is done."""
    return (queue_port, *((queue_port << 4 + rank) % 2**KEY_BITS for rank in prefill_ranks))


def _queue_port(block: Sequence[int], first_gpu: Device) -> int:
    """The one whose last four bits are the GPU's index and a 1.

    Every key keeps those bits, shifted by the rank. So keys differ wherever GPUs do, even between separate runs.
    """
    return next(port for port in block if port % QUEUE_PORTS == 2 * int(first_gpu) + 1)


def _shm_patterns(http: int, queue: int, cache: int, gpus: Sequence[Device]) -> tuple[str, ...]:
    by_port = ("*.{}", "*.{}_dp*", "fd_task_queue_{}.sock", "fmq_ctrl_*_{}.ipc")
    by_gpu = ("key_cache*_rank*.device{}", "value_cache*_rank*.device{}", "splitwise_complete_prefilled_*.{}")
    return (
        *(pattern.format(http) for pattern in ("{}.socket", "router_{}.ipc", "response_{}_w*.pull")),
        *(pattern.format(port) for port in (queue, cache) for pattern in by_port),
        *(pattern.format(gpu) for gpu in gpus for pattern in by_gpu),
    )


def _commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _block_size(role: Role) -> int:
    return role.block_size or DEFAULT_BLOCK


def _kv_type(role: Role) -> str:
    config = passed_flags(role.args).get("quantization")
    with contextlib.suppress(TypeError, ValueError):
        config = json.loads(config or "")
    return str(config.get("kv_cache_quant_type", "bfloat16")) if isinstance(config, dict) else "bfloat16"


def _check_shares(worker: Worker) -> None:
    """What depends on where a worker was placed."""
    size = len(worker.shares[0].gpus)
    if len(worker.shares) > 1 and size != NODE_GPUS:
        cause = f"{worker.name} would have {size} GPUs on each of its nodes, and FastDeploy assumes {NODE_GPUS}."
        raise BadInput(Problem(f"topology.{worker.role}", cause, "keep it within a node, or use nodes of 8 GPUs."))
    for share in worker.shares:
        if unusable := [gpu for gpu in share.gpus if gpu not in range(NODE_GPUS)]:
            cause = f"{worker.name} would get GPU {unusable[0]} of {share.node}; FastDeploy takes only indices 0 to 7."
            raise BadInput(Problem("launcher.visible_devices", cause, "choose among those, or use more nodes."))


def _install_problems(install: Install) -> Iterator[Problem]:
    version = install.versions.get(DISTRIBUTION, "")
    fix = f"install {DISTRIBUTION} 2.6 from PaddlePaddle's own index, or use its makers' image, and set engine.python."
    if "fastdeploy" not in install.versions:
        yield Problem("engine.python", f"FastDeploy is not installed for {install.python}.", fix)
    elif "paddle" not in install.versions:
        cause = f"{install.python} has no Paddle, so its fastdeploy is not the engine (PyPI's is another project)."
        yield Problem("engine.python", cause, fix)
    elif () < release(version) < CHECKED:
        yield Problem("engine.python", f"FastDeploy {version} derives its IPC keys in a way that can collide.", fix)


def _worker_problems(name: str, role: Role) -> Iterator[Problem]:
    key, passed = f"topology.{name}", passed_flags(role.args)
    yield from managed_flag_problems(f"{key}.args", passed, MANAGED_FLAGS)
    yield from managed_env_problems(f"{key}.env", role.env, MANAGED_ENV)
    if role.pp > 1:
        yield Problem(f"{key}.pp", f"FastDeploy has no pipeline parallelism (pp={role.pp}).", "use tp in its place.")
    if role.tp > NODE_GPUS:
        cause = f"FastDeploy cannot run tp={role.tp}: a TP group must lie within {NODE_GPUS} GPUs of one node."
        yield Problem(f"{key}.tp", cause, "lower it, and grow with dp and ep.")
    if role.ep not in (1, role.tp * role.dp):
        cause = f"FastDeploy spreads experts over all {role.tp * role.dp} GPUs or not at all, not over {role.ep}."
        yield Problem(f"{key}.ep", cause, f"set it to {role.tp * role.dp} or 1, or change tp or dp.")
    if name == "prefill" and role.eager is False:
        cause = "FastDeploy turns CUDA graphs off on prefill."
        yield Problem(f"{key}.eager", cause, f"remove it; {key}.args.{GRAPH_FLAG} takes cudagraph_only_prefill.")
    if not isinstance(passed.get(GRAPH_FLAG) or {}, dict):
        cause = f"{GRAPH_FLAG} is merged into pdrun's own, so it cannot be text."
        yield Problem(f"{key}.args", cause, "write it as a map, such as {graph_opt_level:1}.")
