"""A real kube-apiserver over etcd, on loopback, with no nodes."""

import contextlib
import secrets
import socket
import ssl
import subprocess

import httpx

from tests.rigs.command import ROOT, wait_until

BIN = ROOT / ".venv-kubernetes/bin"
READY_S = 600
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def api_server(folder):
    """Gives a client that may do anything."""
    clients, peers, port = _free_ports(3)
    clients, peers, url = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}", f"https://127.0.0.1:{port}"
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "sa.key", "2048"], cwd=folder, check=True, capture_output=True)
    etcd = (
        f"etcd --data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients} "
        f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
    )
    server = (
        f"kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={port} --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv "
        "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
        f"--service-account-issuer={url} --service-cluster-ip-range=10.96.0.0/24 "
        "--disable-admission-plugins=ServiceAccount"
    )
    with contextlib.ExitStack() as stack:
        for name, *flags in map(str.split, (etcd, server)):
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([BIN / name, *flags], cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
        wait_until((folder / "certs/apiserver.key").exists, READY_S)
        trust = ssl.create_default_context(cafile=folder / "certs/apiserver.crt")
        headers = {"authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, headers=headers, verify=trust, timeout=READY_S, trust_env=False)
        stack.enter_context(client)
        wait_until(lambda: _answers(client, "/readyz") and _answers(client, "/api/v1/namespaces/default"), READY_S)
        yield client


def _answers(client, path):
    with contextlib.suppress(httpx.TransportError):
        return client.get(path).is_success


def install(client, crd):
    """Only its newest version, since converting between them takes the operator's webhook."""
    spec = crd["spec"]
    spec.pop("conversion", None)
    spec["versions"] = [spec["versions"][-1] | {"storage": True}]
    client.post(CRDS, json=crd).raise_for_status()
    path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
    wait_until(lambda: _answers(client, path), READY_S)


def create(client, kind, api_version, text):
    """As `kubectl create --dry-run=server --validate=strict`. The server reads the YAML itself."""
    path = f"/{'apis' if '/' in api_version else 'api'}/{api_version}/namespaces/default/{kind.lower()}s"
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    return client.post(path, params=query, content=text, headers={"content-type": "application/yaml"})
