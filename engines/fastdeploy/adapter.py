"""FastDeploy: splitwise prefill and decode, or mixed workers, behind its Python router."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from engines.adapter import PORT_TAKEN_FIX, Counter, Engine, EngineSettings, Needs, Serving, Symptom, timer
from engines.fastdeploy.flags import ADDITIONS, FASTDEPLOY, PORT_FLAGS, limits_of, worker_flags
from engines.fastdeploy.rules import (
    DISTRIBUTION,
    NODE_GPUS,
    check_shares,
    setting_problems,
    setting_warnings,
    transfer_problems,
)
from engines.flags import TELEMETRY_OFF, Flags, gpu_env, json_map, passed_flags, spell_flags
from engines.flags.dialect import Dialect
from engines.flags.launch import Case, Launch
from engines.problems import BadInput, Problem
from engines.process import Device, Network, Process, Worker, base_url, host_port
from engines.registration import named_address, random_probes, require_ipv4, router_hosts
from engines.routers import router_at, routers
from engines.rules import shared_settings
from engines.stack import STACKS
from engines.topology import Role

QUEUE_PORTS = 2 * NODE_GPUS
KEY_BITS = 20
SPLITWISE_ROLES = {"prefill": "prefill", "decode": "decode", "agg": "mixed"}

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
REPORTED = {
    "block_size": "cache_config.block_size",
    "model.kv_dtype": "cache_config.cache_dtype",
    "model.max_len": "model_config.max_model_len",
}


class FastDeploy(Engine):
    counters = COUNTERS
    log_counters = LOG_COUNTERS
    gauges = GAUGES
    kv_usage = None  # its gpu_cache_usage_perc counts cached prefixes as in use
    stack = STACKS["fastdeploy"]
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
        Symptom("is already in use", PORT_TAKEN_FIX),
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

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.reported = shared_settings(serving, REPORTED)

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("fastdeploy", DISTRIBUTION, "paddle"), gpu_indices=True)

    @classmethod
    def dialect(cls, settings: EngineSettings) -> Dialect:
        return FASTDEPLOY

    def as_launched(self, role: str) -> Role:
        settings = super().as_launched(role)
        limits = limits_of(self.serving, settings)
        return replace(settings, max_num_seqs=limits.seqs, max_num_batched_tokens=limits.tokens)

    def problems(self) -> Iterator[Problem]:
        yield from self.unused_settings("router_args", "router_env")
        yield from setting_problems(self.serving)

    def role_problems(self) -> Iterator[Problem]:
        return transfer_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        return setting_warnings(self.serving)

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        require_ipv4("FastDeploy", network)
        (listen, dial), port = router_hosts(network), network.take_front_port()
        shared = {"router": host_port(dial, port), "cache-transfer-protocol": self._transfer(workers)}
        queue_ports = {node: network.take(node, QUEUE_PORTS) for node in network.bindings}
        servers = [server for worker in workers for server in self._servers(worker, network, queue_ports, shared)]
        flags = {"host": listen, "port": port, "splitwise": self.serving.topology.disaggregated}
        argv = (*self._program("router.launch"), *spell_flags(flags | passed_flags(self.serving.engine.router_args)))
        env = TELEMETRY_OFF | {"CUDA_VISIBLE_DEVICES": ""}
        router = router_at(network, listen, (port,), argv, env=env, health_path="/registered_number")
        return [*servers, *routers(self.serving.engine, network, lambda view: router)]

    def is_ready(self, process: Process, health_reply: str) -> bool:
        if process.role != "router":
            return True
        registered = json_map(health_reply)
        return all(registered.get(role) == count for role, count in self._instances().items())

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        return random_probes(math.prod(self._instances().values()))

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
        check_shares(worker)
        hosts = [named_address(network, share.node, "FastDeploy advertises nothing else") for share in worker.shares]
        ranks = role.dp // len(hosts)
        env = {
            "FD_ENABLE_MULTI_API_SERVER": str(int(role.dp > 1)),
            "FD_DISABLE_CHUNKED_PREFILL": str(int(not role.chunked_prefill)),
        }
        for node_rank, (share, host) in enumerate(zip(worker.shares, hosts, strict=True)):
            http, cache, control = (network.take(share.node, ranks) for _ in range(3))
            rdma = network.take(share.node, ranks * role.tp)
            queues = [_queue_port(queue_ports[share.node], gpu) for gpu in share.gpus[:: role.tp]]
            # A list of the wrong length is replaced by random ports, so every role gets all four.
            lists = {
                flag: _commas(ports) for flag, ports in zip(PORT_FLAGS, (queues, cache, control, rdma), strict=True)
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
                    **worker_flags(self.serving, role),
                }
                launch = Launch(FASTDEPLOY, worker, node_rank, flags, env | gpu_env(share.gpus))
                launch.add(ADDITIONS, Case(self.serving, FASTDEPLOY, worker.role, ()))
                process = launch.process(
                    self._program("entrypoints.openai.api_server"),
                    base_url(host, http[rank]),
                    (http[rank], queues[rank], cache[rank], control[rank], *rdma[own]),
                    ipc_keys=ipc_keys(queues[rank], range(own.start, own.stop) if worker.role == "prefill" else ()),
                    shm_patterns=_shm_patterns(http[rank], queues[rank], cache[rank], share.gpus[own]),
                )
                number = node_rank * ranks + rank
                name = f"{worker.name}.{number}" if number else worker.name
                yield replace(process, name=name, gpus=share.gpus[own], node_rank=0)

    def _program(self, module: str) -> tuple[str, ...]:
        return (self.serving.python, "-m", f"fastdeploy.{module}")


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
