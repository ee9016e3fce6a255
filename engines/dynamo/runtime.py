"""How Dynamo's processes find each other: discovery, the request and event planes, and the services behind them."""

from engines.adapter import Serving
from engines.flags import TELEMETRY_OFF
from engines.problems import BadInput, Problem
from engines.process import Network, Process, base_url, host_port

NAMESPACE = "pdrun"  # each deployment has a store of its own, so none meets another here
PROGRAMS = {"etcd": "etcd-server", "nats-server": "nats-server"}
"""With the Debian package of each."""
# Left to themselves, these take the address of the default route.
HOST_ENV = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")


def plan_runtime(serving: Serving, network: Network) -> tuple[list[Process], dict[str, dict[str, str]]]:
    """The services, and Dynamo's variables on each node."""
    settings, nodes = serving.engine, len(network.bindings)
    discovery = settings.discovery or ("etcd" if nodes > 1 else "file")
    if discovery == "file" and nodes > 1:
        cause = f"file discovery does not see what other nodes write, and this deployment has {nodes} nodes."
        raise BadInput(Problem("engine.discovery", cause, "remove it, or use engine.discovery=etcd."))
    services = []
    env = {
        "DYN_NAMESPACE": NAMESPACE,
        "DYN_DISCOVERY_BACKEND": discovery,
        "DYN_REQUEST_PLANE": "nats" if settings.nats else "tcp",
        "DYN_EVENT_PLANE": "nats" if settings.nats else "zmq",
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
        **TELEMETRY_OFF,
    }
    if discovery == "etcd":
        services.append(_etcd(_program(serving, "etcd", "engine.discovery"), network))
        env["ETCD_ENDPOINTS"] = services[-1].url
    else:
        env["DYN_FILE_KV"] = f"{network.bindings[network.lead].scratch}/discovery"
    if settings.nats:
        services.append(_nats(_program(serving, "nats-server", "engine.nats"), network))
        env["NATS_SERVER"] = f"nats://{host_port(network.host(network.lead), services[-1].ports[0])}"
    return services, {node: env | dict.fromkeys(HOST_ENV, network.host(node)) for node in network.bindings}


def _program(serving: Serving, name: str, key: str) -> str:
    """Dynamo's own images have both."""
    if serving.install is None:
        return name
    if name not in serving.install.programs:
        cause = f"this deployment needs {name}, which is neither on PATH nor beside {serving.install.python}."
        raise BadInput(Problem(key, cause, f"install it (Debian and Ubuntu: apt install {PROGRAMS[name]})."))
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


def _nats(program: str, network: Network) -> Process:
    node, host, ports = network.lead, network.host(network.lead), network.take(network.lead, 2)
    argv = (program, "--addr", host, "--port", str(ports[0]), "--http_port", str(ports[1]))
    return Process("nats", "service", node, argv, base_url(host, ports[1]), ports, health_path="/healthz")
