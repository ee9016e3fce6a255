"""LightLLM: prefill and decode behind its master, or aggregated behind the built-in proxy."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from engines.adapter import PORT_TAKEN_FIX, Counter, Engine, EngineSettings, Needs, Serving, Symptom, timer
from engines.flags import Flags, gpu_env, spell_flags
from engines.flags.dialect import Dialect
from engines.flags.launch import Launch
from engines.lightllm.flags import ADDITIONS, DEFAULT_FRACTION, ENV, LIGHTLLM, case_of, is_old, role_flags
from engines.lightllm.rules import MPS_CONTROL, TRANSFER_PACKAGES, setting_problems, setting_warnings, transfer_problems
from engines.problems import BadInput, Problem
from engines.process import LOOPBACK, Network, Process, Worker, base_url
from engines.proxy.launch import proxy_process
from engines.proxy.routing import PIN_HEADER
from engines.registration import MAX_PROBES, named_address, random_probes, require_ipv4, router_hosts
from engines.routers import router_at, routers
from engines.stack import STACKS
from engines.topology import Role

ACCEPTED_LOOPBACK = "127.0.0.2"
"""A prefill or decode worker kills itself, once loaded, if its host is spelt 127.0.0.1 or localhost."""
STRATEGIES = {
    "round_robin": "round_robin",
    "least_loaded": "adaptive_load",
    "kv_aware": "cache_aware",
    "random": "random",
}
MASTER_FOLLOWS_PREFILL = ("max_image_pixels", "disable_image_resize", "tokenizer_mode")
FOLLOWER_PORT_OFFSET = 100
"""The first node of a TP group hears from node r at multinode_httpmanager_port + 100 + r."""
SPARE_PORTS = 32
SHM_ID = "[0-9a-f]" * 16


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
REPORTED = {
    "model.max_len": "max_req_total_len",
    "model.dtype": "data_type",
    "model.kv_dtype": "llm_kv_type",
    "engine.transfer": "pd_trans_mode",
    "args.pd_kv_page_size": "pd_kv_page_size",
}


class LightLlm(Engine):
    counters = COUNTERS
    log_counters = LOG_COUNTERS
    gauges = GAUGES
    stack = STACKS["lightllm"]
    flush_path = "/flush_cache"
    self_report_path = "/get_server_info"
    reported = REPORTED
    first_token_from = "prefill"
    parser = PARSER
    symptoms = (
        Symptom("client dont has same max_req_total_len", "leave the context length to model.max_len.", hangs=True),
        Symptom("prefill client must use the same", "give that flag in topology.prefill.args only.", hangs=True),
        Symptom("pd mode must specify host ip", "leave the workers' --host to pdrun."),
        Symptom(r"port \d+ has been used", PORT_TAKEN_FIX),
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
        Symptom(
            "wait decode stage time out|wait prefill prompt ids time out", "look for a transfer error in decode's log."
        ),
        Symptom("error: (unrecognized arguments|argument )", "correct the role's args or engine.router_args."),
    )

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self._is_old = is_old(serving)
        if self._is_old or not serving.topology.disaggregated:
            self.log_counters = {}

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("lightllm", *TRANSFER_PACKAGES.values()), programs=("hypercorn", MPS_CONTROL))

    @classmethod
    def dialect(cls, settings: EngineSettings) -> Dialect:
        return LIGHTLLM

    def as_launched(self, role: str) -> Role:
        settings = super().as_launched(role)
        static = settings.gpu_memory_utilization or DEFAULT_FRACTION
        return replace(settings, gpu_memory_utilization=None, static_memory_fraction=static)

    def problems(self) -> Iterator[Problem]:
        has_master = self.serving.topology.disaggregated
        yield from self.unused_settings("mps", "router_env", "router_args" if has_master else "routers")
        yield from setting_problems(self.serving)

    def role_problems(self) -> Iterator[Problem]:
        return transfer_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        return setting_warnings(self.serving)

    def processes(self, workers: Sequence[Worker], network: Network) -> list[Process]:
        require_ipv4("LightLLM", network)
        master = (*router_hosts(network), network.take_front_port()) if self.serving.topology.disaggregated else None
        groups = [list(self._servers(worker, network, master)) for worker in workers]
        servers = list(itertools.chain(*groups))

        def front(view: Network) -> Process:
            if master:
                return self._master(servers, view, master[0], master[2])
            return proxy_process(servers, view, self.serving.engine.routing)

        fronts = routers(self.serving.engine, network, front)
        used: dict[str, set[int]] = {node: set() for node in network.bindings}
        for server in (*fronts, *servers):
            used[server.node].update(server.ports)
        servers = [server for group in groups for server in _with_tp_ports(group, network, used)]
        return [*(self._with_mps(servers, network) if self.serving.engine.mps else servers), *fronts]

    def probe_routes(self, workers: Sequence[Worker]) -> Iterable[dict[str, str]]:
        if not self.serving.topology.disaggregated:
            return [{PIN_HEADER: name} for worker in workers for name in _entries(worker)]
        # A link is made on first use, between one GPU of each side, and each worker takes its GPUs in turn.
        prefill, decode = (role.workers * role.gpus_per_worker for role in self.serving.topology.roles.values())
        if self.serving.engine.routing == "round_robin":  # both sides advance together, so these pairs recur
            return [{}] * min(math.lcm(prefill, decode), MAX_PROBES)
        return random_probes(prefill * decode)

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
            flags = self._common(mode, host, ports[0]) | flags | role_flags(self.serving, role, nodes)
            launch = Launch(LIGHTLLM, worker, rank, flags, gpu_env(share.gpus))
            launch.add(ADDITIONS, case_of(self.serving, worker.role))
            process = launch.process(
                self._program,
                base_url(host, ports[0]),
                ports,
                # An old master cannot count its workers, but they register as they come up, if it is there by then.
                waits_for=("router",) if master and self._is_old else (),
                shm_patterns=(f"{SHM_ID}_{rank}_*",),
            )
            # With DP each node takes requests and keeps counts of its own.
            yield replace(process, node_rank=0) if role.dp > 1 else process

    def _master(self, servers: Sequence[Process], network: Network, host: str, port: int) -> Process:
        prefill, decode = (sum(server.role == role for server in servers) for role in ("prefill", "decode"))
        settings, prefill_flags = self.serving.engine, LIGHTLLM.given(self.serving.topology.prefill.args)
        flags = {
            "pd_master_mode": None if self._is_old else f"{prefill}p{decode}d",
            "select_p_d_node_strategy": STRATEGIES[settings.routing],
            **{name: prefill_flags.get(name) for name in MASTER_FOLLOWS_PREFILL},
        }
        argv = (*self._program, *LIGHTLLM.spell(self._common("pd_master", host, port) | flags, settings.router_args))
        shm = (f"{SHM_ID}_pd_master_*",)
        env = ENV | {"CUDA_VISIBLE_DEVICES": ""}
        # Or it would send a long output through prefill and transfer again every 2,048 tokens.
        env["LIGHTLLM_PD_SPLIT_MAX_NEW_TOKENS"] = str(self.serving.model.context_len)
        # /readiness gives 200 only with exactly the workers of pd_master_mode.
        return router_at(network, host, (port,), argv, env=env, health_path="/readiness", shm_patterns=shm)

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

    @property
    def _program(self) -> tuple[str, ...]:
        return (self.serving.python, "-m", "lightllm.server.api_server")

    def _common(self, mode: str, host: str, port: int) -> Flags:
        serving, model = self.serving, self.serving.model
        own = serving.topology.prefill.max_len if mode == "prefill" else None
        return {
            "run_mode": mode,
            "host": host,
            "port": port,
            "model_dir": serving.weights,
            "model_name": self.served_name,
            "max_req_total_len": own or model.context_len,
            "trust_remote_code": model.trust_remote_code,
        }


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
