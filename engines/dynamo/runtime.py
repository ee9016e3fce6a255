"""How Dynamo's processes find each other: discovery, the request and event planes, and the services behind them."""

import json

from engines.adapter import Serving
from engines.dynamo.releases import ROLE_FLAG, WITHOUT_NATS, Release
from engines.flags import TELEMETRY_OFF, passed_flags, spell_value
from engines.problems import BadInput, Problem
from engines.process import Network, Process, base_url, file_path, host_port

NAMESPACE = "pdrun"  # each deployment has a store of its own, so none meets another here
PROGRAMS = {
    "etcd": "Debian and Ubuntu: apt install etcd-server",
    "nats-server": "Debian and Ubuntu: apt install nats-server",
    "mooncake_master": "pip install mooncake-transfer-engine",
}
"""With a way to get each."""
# Left to themselves, these take the address of the default route.
HOST_ENV = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
WIRING_ENV = (
    *("DYN_SYSTEM_PORT", "DYN_NAMESPACE", "DYN_DISCOVERY_BACKEND", "DYN_STORE_KV", "DYN_FILE_KV"),
    *("ETCD_ENDPOINTS", "NATS_SERVER", "DYN_VLLM_KV_EVENT_PORT", *HOST_ENV),
)
PLANES = ("DYN_REQUEST_PLANE", "DYN_EVENT_PLANE")
NATS_PAYLOAD_MB = 64  # its most; the default of 1 holds a prompt of about 150,000 tokens
STORE_CONFIG = "mooncake-store.json"


def plan_runtime(serving: Serving, network: Network) -> tuple[list[Process], dict[str, dict[str, str]]]:
    """The services, and Dynamo's variables on each node."""
    settings, nodes, release = serving.engine, len(network.bindings), Release.of(serving)
    discovery = settings.discovery or ("etcd" if nodes > 1 or not release.has(WITHOUT_NATS) else "file")
    if discovery == "file" and nodes > 1:
        cause = f"file discovery does not see what other nodes write, and this deployment has {nodes} nodes."
        raise BadInput(Problem("engine.discovery", cause, "remove it, or use engine.discovery=etcd."))
    services = []
    env = {"DYN_NAMESPACE": NAMESPACE, "DYN_DISCOVERY_BACKEND": discovery, **_planes(serving)}
    env |= {"DYN_SDK_DISABLE_ANSI_LOGGING": "1", **TELEMETRY_OFF}
    if not release.has(ROLE_FLAG):
        env["DYN_STORE_KV"] = discovery
    if discovery == "etcd":
        services.append(_etcd(program(serving, "etcd", "engine.discovery"), network))
        env["ETCD_ENDPOINTS"] = services[-1].url
    else:
        env["DYN_FILE_KV"] = f"{network.bindings[network.lead].scratch}/discovery"
    if "nats" in map(env.get, PLANES):
        services.append(_nats(program(serving, "nats-server", "engine.nats"), network, release))
        env["NATS_SERVER"] = f"nats://{host_port(network.host(network.lead), services[-1].ports[0])}"
    return services, {node: env | dict.fromkeys(HOST_ENV, network.host(node)) for node in network.bindings}


def _planes(serving: Serving) -> dict[str, str]:
    """A plane that one process is given is given to all, since they would not hear each other otherwise."""
    nats, needs_nats = serving.engine.nats, not Release.of(serving).has(WITHOUT_NATS)
    planes = dict(zip(PLANES, ("nats" if nats else "tcp", "nats" if nats or needs_nats else "zmq"), strict=True))
    for env in (serving.engine.router_env, *(role.env for role in serving.topology.roles.values())):
        planes |= {name: str(env[name]) for name in PLANES if env.get(name)}
    return planes


def program(serving: Serving, name: str, key: str) -> str:
    """Dynamo's own images have them all."""
    if serving.install is None:
        return name
    if name not in serving.install.programs:
        cause = f"this deployment needs {name}, which is neither on PATH nor beside {serving.install.python}."
        raise BadInput(Problem(key, cause, f"install it ({PROGRAMS[name]})."))
    return serving.install.programs[name]


def _etcd(program: str, network: Network) -> Process:
    node, ports = network.lead, network.take(network.lead, 2)
    clients, peers = base_url(network.host(node), ports[0]), base_url(network.http_host(node), ports[1])
    argv = (
        *(program, "--name", "default", "--data-dir", f"{network.bindings[node].scratch}/etcd"),
        *("--listen-client-urls", clients, "--advertise-client-urls", clients),
        *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", f"default={peers}"),
    )
    return Process("etcd", "service", node, argv, clients, ports)


def _nats(program: str, network: Network, release: Release) -> Process:
    node, host, ports = network.lead, network.host(network.lead), network.take(network.lead, 2)
    argv = (program, "--addr", host, "--port", str(ports[0]), "--http_port", str(ports[1]), "-c", file_path("conf"))
    streams = () if release.has(WITHOUT_NATS) else ("-js", "--store_dir", f"{network.bindings[node].scratch}/streams")
    url, files = base_url(host, ports[1]), {"conf": f"max_payload: {NATS_PAYLOAD_MB}MB\n"}
    return Process("nats", "service", node, (*argv, *streams), url, ports, health_path="/healthz", files=files)


class MooncakeStore:
    """The master of a store to which the workers offload KV, and what a worker needs to find it."""

    def __init__(self, serving: Serving, network: Network) -> None:
        node, host, ports = network.lead, network.host(network.lead), network.take(network.lead, 3)
        flags = {"rpc_address": host, "rpc_port": ports[0], "metrics_port": ports[1]}
        flags |= {"enable_http_metadata_server": True, "http_metadata_server_host": host}
        flags |= {"http_metadata_server_port": ports[2], **passed_flags(serving.engine.mooncake_master_args, "_")}
        words = (f"--{name}={spell_value(value)}" for name, value in flags.items() if value is not None)
        argv = (program(serving, "mooncake_master", "engine.mooncake_store"), *words)
        self.master = Process("mooncake", "service", node, argv, base_url(host, ports[1]), ports)
        self._address, self._metadata = host_port(host, ports[0]), f"{base_url(host, ports[2])}/metadata"
        config = serving.engine.mooncake_store
        self.files = {STORE_CONFIG: json.dumps(config | {"master_server_address": self._address})} if config else {}

    def env(self, host: str) -> dict[str, str]:
        env = {"MOONCAKE_MASTER": self._address, "MOONCAKE_TE_META_DATA_SERVER": self._metadata}
        env["MOONCAKE_LOCAL_HOSTNAME"] = host
        return env | ({"MOONCAKE_CONFIG_PATH": file_path(STORE_CONFIG)} if self.files else {})
