"""What a launch gives its processes, and how it gets past a machine that is not as planned."""

import contextlib
import json
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from engines.problems import BadInput
from engines.process import NodeBinding, Process
from orchestrator.agent.rpc import Link
from orchestrator.node import addresses, environment, ports
from orchestrator.node.errors import Failed
from orchestrator.node.node import Node
from sweeps.store.run_folder import RunFolder
from tests.rigs.clients import client, complete
from tests.rigs.command import Pdrun
from tests.rigs.fake_gpus import UUIDS, FakeMachine
from tests.rigs.planning import job_for
from tests.rigs.workers.stub_worker import started_with, stub_overrides, worker_code

KEY, TOKEN = "marker-api-key", "marker-hub-token"
AWKWARD = """it's a "b" $(touch pwned) `c`; *"""
BINDS_A_SOCKET = """
import tempfile, urllib.request, uuid
socket.socket(socket.AF_UNIX).bind(os.path.join(tempfile.gettempdir(), str(uuid.uuid4())))
assert all(urllib.request.proxy_bypass(name) for name in ("0.0.0.0", "localhost", host, "corp.example"))
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One deployment in a hostile environment. Its tests run in order, and the last stops it."""
    folder = tmp_path_factory.mktemp("served")
    (deep := folder / ("t" * 150)).mkdir()
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as proxy:
        overrides = stub_overrides(FakeMachine(folder, patch), worker_code(BINDS_A_SOCKET), gpus=8)
        env = {"TMPDIR": str(deep), "PDRUN_API_KEY": KEY, "HF_TOKEN": TOKEN, "no_proxy": "corp.example"}
        env |= dict.fromkeys(("http_proxy", "ALL_PROXY"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        env["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
        with Pdrun(folder, prefix=("bash", "-c", 'ulimit -S -l 64; exec "$@"', "-")) as pdrun:
            words = ("topology=1p-dp2_1d-dp2", f"topology.decode.args.chat-template={AWKWARD}", f"out={deep / AWKWARD}")
            run = pdrun.start("serve", *overrides, *words, env=env)
            patch.undo()
            yield SimpleNamespace(run=run, url=run.url(), proxy=proxy, pdrun=pdrun)


def test_l8_workers_get_slices_of_the_inherited_gpus(served):
    given = [started_with(served.run, name)["env"]["CUDA_VISIBLE_DEVICES"] for name in ("prefill-0", "decode-0")]
    assert given == ["4,5", "6,7"]


def test_l12_no_traffic_reaches_http_proxy(served):
    served.proxy.setblocking(False)
    with pytest.raises(BlockingIOError):
        served.proxy.accept()


def test_l14_sockets_have_a_short_private_folder(served):
    scratch = Path(started_with(served.run, "decode-0")["env"]["TMPDIR"])
    assert (len(str(scratch)) < 30, scratch.stat().st_mode & 0o777) == (True, 0o700)


def test_h10_locked_memory_is_raised_and_recorded(served):
    soft, hard = started_with(served.run, "decode-0")["memlock"]
    assert soft == hard
    assert served.run.json("run.json")["memlock_bytes"] == {"localhost": None if hard < 0 else hard}


def test_arguments_and_paths_arrive_as_typed(served):
    assert AWKWARD in started_with(served.run, "decode-0")["argv"]
    assert served.run.folder.name == AWKWARD
    assert not (served.run.cwd / "pwned").exists()


def test_everything_listens_on_loopback_and_the_key_is_required(served):
    family = psutil.Process(served.run.process.pid).children(recursive=True)
    assert {c.laddr.ip for process in family for c in process.net_connections()} == {"127.0.0.1"}
    assert complete(served.url, "hi").status_code == 401
    for key, status in ((KEY, 200), ("wrong", 401)):
        assert client.get(f"{served.url}/v1/models", headers={"authorization": f"Bearer {key}"}).status_code == status


def test_status_and_logs_from_another_shell(served):
    said = served.pdrun.start("status", served.run.folder).finish().stdout
    assert all(words in said for words in ("running", "decode-0 ready", f"{served.url}/v1"))
    said = served.pdrun.start("logs", served.run.folder, "decode", "-n", "1").finish().stdout
    assert said.startswith("==> decode-0 <==")
    assert len(said.splitlines()) == 2


def test_l15_secrets_reach_the_workers_and_nothing_else(served):
    run, env = served.run, started_with(served.run, "decode-0")["env"]
    assert (env["HF_TOKEN"], env["VLLM_API_KEY"]) == (TOKEN, KEY)
    ours = [path for path in run.folder.rglob("*") if path.is_file() and path.stem not in ("prefill-0", "decode-0")]
    assert any(path.suffix == ".pkl" for path in ours)
    texts = [*map(Path.read_bytes, ours), *(str(process.cmdline()).encode() for process in run.leftovers())]

    assert served.pdrun.start("stop", run.folder).finish().status == 0
    assert (run.finish().status, run.leftovers(), Path(env["TMPDIR"]).exists()) == (0, [], False)
    texts += [path.read_bytes() for path in run.folder.rglob("*") if path.is_file()]  # the workers' logs too, by now
    assert not any(b"marker-" in text for text in [*texts, (run.stdout + run.stderr).encode()])


@pytest.mark.parametrize(
    "complaint",
    ["sys.exit('[Errno 98] Address already in use')", "print('ZMQError: Address already in use'); time.sleep(99)"],
)
def test_l2_a_port_that_is_lost_in_a_race_is_retried(pdrun, machine, complaint):
    code = worker_code(f"if not os.path.exists('lost'): open('lost', 'w').write(str(port)); {complaint}")
    run = pdrun.start("serve", "topology=agg", *stub_overrides(machine, code))
    run.url()
    assert run.planned("agg-0")["ports"] != [int(Path("lost").read_text())]
    assert "already in use" in (run.folder / "logs/agg-0.attempt1.log").read_text()


def test_l3_a_process_is_not_started_on_an_older_listeners_port(tmp_path):
    node = Node("here", addresses.loopback(None))
    node._supervisor = "unused"
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as older:
        port = older.getsockname()[1]
        assert node.start(Process("agg-0", "agg", "here", ("true",), "", (port,)), tmp_path / "log") == port


def test_l5_a_deployment_on_ipv6(pdrun):
    if not ports.is_free("::1", 0):
        pytest.skip("this machine has no IPv6 loopback")
    url = pdrun.start("serve", "launcher.ip_version=6").url()
    assert url.startswith("http://[::1]:")
    assert complete(url, "hello there").json()["usage"]["completion_tokens"] == 4


def test_l5_every_url_of_an_ipv6_plan_parses():
    job = job_for("launcher=slurm topology=1p1d hardware.gpus_per_node=1 dry_run=true")
    plan = job.plan({f"node{i}": NodeBinding(f"2001:db8::{i + 1}", 20000) for i in range(2)})
    assert [client.build_request("GET", worker.url).url.host for worker in plan.workers] == ["::1", "2001:db8::2"]


def test_l4_a_node_with_no_routable_address_is_named(monkeypatch):
    def has(**hosts):
        entries = {name: [SimpleNamespace(family=socket.AF_INET, address=host)] for name, host in hosts.items()}
        monkeypatch.setattr(addresses.psutil, "net_if_addrs", lambda: entries)

    has(lo="127.0.1.1", eth0="169.254.0.7")
    with pytest.raises(Failed, match=r"node7 has no address.*\n.*launcher.interface"):
        addresses.routable_address("node7", ["127.0.1.1"], None, None)
    has(lo="127.0.1.1", eth0="10.0.0.7", ib0="10.1.0.7")
    assert addresses.routable_address("node7", [], "ib0", None).host == "10.1.0.7"
    with pytest.raises(Failed, match=r"no address on lo.*\n.*eth0 \(10.0.0.7\), ib0"):
        addresses.routable_address("node7", [], "lo", None)


def test_l6_roles_that_report_different_settings_get_no_load(pdrun, machine, tmp_path):
    (tmp_path / "reporting.py").write_text(
        "import json\nfrom engines.vllm import Vllm\n"
        "class Reporting(Vllm):\n"
        "    self_report_path = '/info'\n"
        "    def must_agree(self, text): return {'topology.*.block_size': str(json.loads(text)['page'])}\n"
    )
    code = worker_code("report = dict(page=16 if 'kv_producer' in str(sys.argv) else 64)")
    words = (*stub_overrides(machine, code), "engine=vllm", "engine._target_=reporting.Reporting")
    run = pdrun.run("serve", *words, env={"PYTHONPATH": str(tmp_path)}, expect=1)
    assert "block_size: prefill-0 runs with 16 and decode-0 with 64" in run.stderr
    assert "POST" not in (run.folder / "logs/decode-0.log").read_text()


def test_l8_an_engine_that_cannot_read_uuids_gets_indices(machine):
    machine.set_gpus(4)
    with contextlib.closing(Node("here", addresses.loopback(None))) as node:
        assert node.claim_gpus(UUIDS[2:4], [0.9, 0.9], True).devices == [2, 3]


def test_l13_compile_caches_are_on_the_node_unless_the_user_chose(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "LOCAL_DISK", tmp_path)
    own = {"TRITON_CACHE_DIR": "/mine", "XDG_CACHE_HOME": "/home/ann/cache"}
    env = environment.inherited(
        own, NodeBinding("10.0.0.1", 1, interface="ib0"), ["10.0.0.1", "10.0.0.2"], [], True, None
    )
    assert all(env[name] == own.get(name) or Path(env[name]).is_relative_to(tmp_path) for name in environment.CACHES)
    assert (env["TRITON_CACHE_DIR"], env["HF_HOME"]) == ("/mine", "/home/ann/cache/huggingface")
    assert (env["GLOO_SOCKET_IFNAME"], env["NO_PROXY"].split(",")[-2:]) == ("ib0", ["10.0.0.1", "10.0.0.2"])


def test_a_run_waits_for_the_last_ones_gpu_memory(machine):
    machine.set_gpus(2, busy=[0, 1])
    engine = machine.engine(vllm="0.33.0", nixl="1.5")
    freed = threading.Timer(1, machine.set_gpus, [2])
    freed.start()
    assert job_for("launcher.gpu_wait_s=3600 engine.check_arguments=false", engine).devices == {"localhost": (0, 1)}
    freed.join()


def test_only_an_agent_with_the_jobs_key_is_heard():
    with socket.create_server(("127.0.0.1", 0)) as server:
        for key, heard in ((b"ours", True), (b"another job's", False)):
            with socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:
                Link(near, key, leads=False).send("hello", 1)
                with contextlib.nullcontext() if heard else pytest.raises(ConnectionError, match="not signed"):
                    assert Link(far, b"ours", leads=True).receive() == ("hello", 1)


def test_h7_runs_that_start_in_the_same_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda form: "frozen")
    with ThreadPoolExecutor(8) as threads:
        folders = list(threads.map(lambda _: RunFolder.create(None, "1p1d", {}).path, range(8)))
    assert len(set(folders)) == 8
    with pytest.raises(BadInput):
        RunFolder.create(folders[0], "1p1d", {})


def test_h8_a_job_gives_the_same_commands_in_another_process_and_folder(tmp_path):
    Path("weights").mkdir()
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    Path("weights/config.json").write_text(json.dumps(shape | {"vocab_size": 999, "max_position_embeddings": 9999}))
    job = job_for("engine=vllm dry_run=true model.path=weights topology.decode.max_num_seqs=${workload.osl}")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).plan())"
    elsewhere = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(job), cwd="/", capture_output=True)
    assert elsewhere.stdout.decode().strip() == str(job.plan())
    assert str(tmp_path / "weights") in job.plan().workers[0].argv
