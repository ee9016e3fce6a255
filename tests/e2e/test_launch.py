"""What a launch gives its processes, and how it gets past a machine that is not as planned."""

import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from orchestrator.node import ports
from tests.rigs.command import Pdrun
from tests.rigs.fake_gpus import FakeMachine
from tests.rigs.load.clients import client, complete
from tests.rigs.workers.stub_worker import started_with, stub_overrides, worker_code

KEY, TOKEN = "marker-api-key", "marker-hub-token"
AWKWARD = """it's a "b" $(touch pwned) `c`; *"""
LOSES_ITS_PORT_TWICE = """
attempt = len(open("lost").readlines()) if os.path.exists("lost") else 0
if attempt < 2:
    print(port, file=open("lost", "a"), flush=True)
if attempt == 0:
    sys.exit("[Errno 98] Address already in use")
if attempt == 1:
    print("ZMQError: Address already in use")
    time.sleep(99)
"""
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


def test_workers_get_slices_of_the_inherited_gpus(served):
    given = [started_with(served.run, name)["env"]["CUDA_VISIBLE_DEVICES"] for name in ("prefill-0", "decode-0")]
    assert given == ["4,5", "6,7"]


def test_no_traffic_reaches_http_proxy(served):
    served.proxy.setblocking(False)
    with pytest.raises(BlockingIOError):
        served.proxy.accept()


def test_sockets_have_a_short_private_folder(served):
    scratch = Path(started_with(served.run, "decode-0")["env"]["TMPDIR"])
    assert (len(str(scratch)) < 30, scratch.stat().st_mode & 0o777) == (True, 0o700)


def test_locked_memory_is_raised_and_recorded(served):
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


def test_secrets_reach_the_workers_and_nothing_else(served):
    run, env = served.run, started_with(served.run, "decode-0")["env"]
    assert (env["HF_TOKEN"], env["VLLM_API_KEY"]) == (TOKEN, KEY)
    ours = [path for path in run.folder.rglob("*") if path.is_file() and path.stem not in ("prefill-0", "decode-0")]
    assert any(path.suffix == ".pkl" for path in ours)
    texts = [*map(Path.read_bytes, ours), *(str(process.cmdline()).encode() for process in run.leftovers())]

    assert served.pdrun.start("stop", run.folder).finish().status == 0
    assert (run.finish().status, run.leftovers(), Path(env["TMPDIR"]).exists()) == (0, [], False)
    texts += [path.read_bytes() for path in run.folder.rglob("*") if path.is_file()]  # the workers' logs too, by now
    assert not any(b"marker-" in text for text in [*texts, (run.stdout + run.stderr).encode()])


def test_a_port_that_is_lost_in_a_race_is_retried_whether_the_worker_exits_or_hangs(pdrun, machine):
    run = pdrun.start("serve", "topology=agg", *stub_overrides(machine, worker_code(LOSES_ITS_PORT_TWICE)))
    run.url()
    assert str(run.planned("agg-0")["ports"][0]) not in Path("lost").read_text().split()
    for attempt, complaint in ((1, "Errno 98"), (2, "ZMQError")):
        assert complaint in (run.folder / f"logs/agg-0.attempt{attempt}.log").read_text()


def test_a_deployment_on_ipv6(pdrun):
    if not ports.is_free("::1", 0):
        pytest.skip("this machine has no IPv6 loopback")
    url = pdrun.start("serve", "launcher.ip_version=6").url()
    assert url.startswith("http://[::1]:")
    assert complete(url, "hello there").json()["usage"]["completion_tokens"] == 4


def test_roles_that_report_different_settings_get_no_load(pdrun, machine, tmp_path):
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
