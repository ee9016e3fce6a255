"""The main job on a real Slurm, whose hosts each have their own name and network, and no accounting."""

import re
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.rigs.command import PDRUN, SHORT_SWEEP, Pdrun, wait_until
from tests.rigs.workers.stub_worker import started_with, stub_overrides, worker_code

pytestmark = pytest.mark.slurm
SIM = ("launcher=slurm", "engine=sim")
TWO_NODES = "hardware.gpus_per_node=1"
AWKWARD = """it's "b" $(touch pwned) #1"""
SLOW_SWEEP = ("workload.isl=32", "workload.osl=2", "load.rate=[20,0.01]", "load.arrival=constant", "load.requests=4")


def where(run, name):
    """The node and GPUs that a process really has, by its network and its environment."""
    process = psutil.Process(run.planned(name)["pid"])
    host = re.search(r"127.0.1.1 (\S+)", Path(f"/proc/{process.pid}/root/etc/hosts").read_text())[1]
    return host, process.environ().get("CUDA_VISIBLE_DEVICES")


def listening(cluster):
    """Every socket on the nodes' own addresses. Slurm's are on 0.0.0.0."""
    sockets = " ".join(cluster.run("ss", "-Hltn", on=f"node{number}") for number in (1, 2, 3))
    return {(host, int(port)) for host, port in re.findall(r"(10\.[\d.]+):(\d+)", sockets)}


def test_the_main_job_on_three_nodes_that_it_shares(slurm, tmp_path):
    other = slurm.cluster.hold("--nodes=3", "--gres=gpu:3")
    words = ("topology=2p-tp2_1d-tp2", "hardware.gpus_per_node=2", "load.duration_s=2", *SHORT_SWEEP)
    with socket.create_server(("127.0.0.1", 0)) as unreachable:
        env = {"http_proxy": f"http://127.0.0.1:{unreachable.getsockname()[1]}", "SLURM_ARRAY_JOB_ID": "99"}
        run = slurm.start(*SIM, *words, f"out={AWKWARD}", f"launcher.job_name={AWKWARD}\\", env=env)
        job = run.wait_for(r"Submitted Slurm job (\d+)")[1]
        run.wait_for("router: ready")
    names = ("prefill-0", "prefill-1", "decode-0")
    assert [where(run, name) for name in names] == [(f"node{number}", "3,4") for number in (1, 2, 3)]
    assert [(run.planned(name)["node"], run.planned(name)["gpus"]) for name in names] == [
        (f"node{number}", [3, 4]) for number in (1, 2, 3)
    ]
    # The client, the router and the lead node's HTTP stay on loopback, and no control port is left open.
    exposed = {
        (f"10.77.0.{n}", port) for n, name in enumerate(names, 1) for port in run.planned(name)["ports"][n == 1 :]
    }
    assert listening(slurm.cluster) == exposed
    assert slurm.cluster.job(job, "Name") == f"{AWKWARD}\\"

    assert (run.finish().status in (0, 3), run.leftovers()) == (True, []), run.stdout + run.stderr
    assert run.stdout.splitlines()[-1] == str(tmp_path / AWKWARD / "report.html")
    assert [(row["gpus"], row["errors"], "kv_transfer" in row["flags"]) for row in run.summary()] == [
        ("6", "0", False)
    ] * 2
    assert (run.json("run.json")["hosts"], slurm.cluster.job(job, "State")) == (
        ["node1", "node2", "node3"],
        "COMPLETED",
    )
    assert not list(tmp_path.rglob("pwned"))
    slurm.cluster.run("scancel", other)


def test_a_multirun_of_70b_deployments_over_two_nodes_in_one_allocation(slurm):
    words = ("model=llama70b_fp8", "topology=4p-tp2_1d-tp8,agg-tp16", *SHORT_SWEEP, "launcher.interface=eth1")
    run = slurm.start("-m", *SIM, *words, "launcher.ip_version=6", "out=all").finish()
    assert run.status in (0, 3), run.stdout + run.stderr
    split, wide = (run.json(f"{name}/plan.json")["processes"] for name in run.json("run.json")["runs"])
    assert [(p["node"], len(p["gpus"])) for p in split] == [("node1", 2)] * 4 + [("node2", 8), ("node1", 0)]
    assert [(p["name"], p["node"]) for p in wide[:2]] == [("agg-0", "node1"), ("agg-0.1", "node2")]
    assert split[4]["url"].startswith("http://[fd77::2]:")
    assert [(row["gpus"], row["errors"]) for row in run.summary()] == [("16", "0")] * 4
    assert run.stdout.count("Submitted") == 1


def test_parallel_jobs_keep_to_their_cap_and_a_failure_fails_its_job(slurm):
    words = ("topology=agg", "topology.agg.env.PYTHONHOME=/a,/b,''", "launcher.parallel_jobs=2", *SHORT_SWEEP)
    run = slurm.run("-m", *SIM, *words, "out=all", expect=1)
    jobs = re.findall(r"Submitted Slurm job (\d+)", run.stdout)
    assert [slurm.cluster.job(job, "State") for job in jobs] == ["FAILED", "FAILED", "COMPLETED"]
    assert slurm.cluster.job(jobs[2], "StartTime") >= slurm.cluster.job(jobs[0], "EndTime")
    assert (run.stderr.count("agg-0 on node"), len(run.summary())) == (2, 2)
    assert run.json("run.json")["status"] == "done"


def test_a_detached_server_is_queued_then_looked_after_from_another_host(slurm, machine):
    other = slurm.cluster.hold("--nodes=3", "--exclusive")
    words = ("launcher=slurm", "launcher.detach=true", TWO_NODES, "launcher.setup=export LOADED=$(echo yes)")
    env = {"PDRUN_API_KEY": "marker-key", "HF_TOKEN": "marker-token"}
    run = slurm.run("serve", *stub_overrides(machine, worker_code()), *words, env=env)
    (job,) = slurm.new_jobs() - {other}
    assert run.stdout.splitlines()[-1] == str(run.folder)

    def pdrun_on_node3(*argv):
        return slurm.cluster.run(PDRUN, *argv, run.folder, on="node3")

    wait_until(lambda: f"Slurm job {job} is queued: Resources" in pdrun_on_node3("status"))
    slurm.cluster.run("scancel", other)
    # It gets whichever nodes the other job leaves first.
    url = wait_until(lambda: re.search(r"http://10.77.0.\d:\d+/v1", pdrun_on_node3("status")))[0]
    fetch = "import httpx, sys; print(httpx.get(sys.argv[1], headers={'authorization': sys.argv[2]}).status_code)"
    for header, status in (("none", "401"), ("Bearer marker-key", "200")):
        assert slurm.cluster.run(sys.executable, "-c", fetch, f"{url}/models", header) == status
    given = started_with(run, "decode-0")
    assert given["node"] == run.json("run.json")["hosts"][1]
    assert (given["env"]["HF_TOKEN"], given["env"]["LOADED"]) == ("marker-token", "yes")
    assert "PDRUN_JOB_KEY" not in given["env"]
    assert given["env"]["TRITON_CACHE_DIR"].startswith("/tmp/pdrun-cache-")
    ours = [path for path in run.folder.rglob("*") if path.is_file() and path.stem not in ("prefill-0", "decode-0")]
    assert not any(b"marker-" in path.read_bytes() for path in ours)
    assert "==> decode-0 <==" in pdrun_on_node3("logs")
    assert "interrupted" in pdrun_on_node3("stop")
    assert (slurm.new_jobs(), run.leftovers()) == (set(), [])


def test_inside_salloc_that_allocation_is_used(slurm, tmp_path):
    with Pdrun(tmp_path, prefix=(*slurm.cluster.login, "salloc", "--nodes=2", "--gres=gpu:1")) as inside:
        run = inside.start(*SIM, *SHORT_SWEEP, "out=run").finish()
        assert run.status in (0, 3), run.stdout + run.stderr
        assert f"Granted job allocation {run.json('run.json')['slurm_job']}" in run.stderr
        assert [run.planned(name)["node"] for name in ("prefill-0", "decode-0")] == ["node1", "node2"]
        assert "has 2 x 1" in inside.run(*SIM, "topology=2p1d", expect=2).stderr


def test_pre_emption_keeps_the_finished_point_and_resume_adds_the_other(slurm):
    run = slurm.start(*SIM, TWO_NODES, *SLOW_SWEEP[:2], "load.concurrency=[1,2]", "load.duration_s=4", "out=run")
    run.wait_for("concurrency 1: ")
    urgent = slurm.cluster.hold("--partition=urgent", "--nodes=3", "--exclusive")
    assert (run.finish().status, "was pre-empted" in run.stderr) == (1, True), run.stderr
    (first,) = run.summary()
    assert (run.folder / "report.html").exists()
    slurm.cluster.run("scancel", urgent)
    assert slurm.start("resume", "run", "launcher.partition=short").finish().status in (0, 3)
    assert (run.summary()[0], [row["concurrency"] for row in run.summary()]) == (first, ["1", "2"])


def test_a_time_limit_keeps_the_finished_point_and_writes_the_report(slurm):
    run = slurm.run(*SIM, *SLOW_SWEEP, "launcher.time_min=1", "out=run", expect=1)
    assert "time limit" in run.stderr
    assert (len(run.summary()), "time limit" in (run.folder / "report.html").read_text()) == (1, True)


def test_nodes_that_cannot_reach_each_other_start_no_engine(slurm):
    route = ("prohibit", "10.78.0.3")
    slurm.cluster.run("ip", "route", "add", *route, on="node2")
    try:
        run = slurm.run("serve", *SIM, "topology=2p1d", TWO_NODES, "launcher.interface=eth1", "out=run", expect=1)
    finally:
        slurm.cluster.run("ip", "route", "delete", *route, on="node2")
    assert "node2 cannot reach node3 at 10.78.0.3" in run.stderr
    assert not (run.folder / "plan.json").exists()


def test_a_set_up_line_that_fails_is_shown(slurm):
    run = slurm.run("serve", *SIM, "launcher.setup=modul load cuda", expect=1)
    assert "never started" in run.stderr
    assert "modul: command not found" in run.stderr


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("launcher.partition=gpus", "did you mean gpu?"),
        ("topology=4agg-tp8", "needs 4 nodes of 8 GPUs, and partition gpu has 3"),
        ("launcher.partition=short launcher.time_min=11", "at most 10"),
        ("launcher.constraint=nvlink", "launcher.constraint: Slurm refuses"),
        ("launcher.mem=9T", "launcher.mem: the job would ask for 9,216 GiB"),
        ("launcher.cpus_per_gpu=9", "18 CPUs a node, and partition gpu has at most 16"),
        ("launcher.sbatch.colour=red", "launcher.sbatch: Slurm refuses"),
    ],
)
def test_what_the_cluster_would_refuse_is_refused_first(slurm, tmp_path, override, words):
    assert words in slurm.run(*SIM, *override.split(), expect=2).stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.vllm
def test_real_vllm_moves_kv_between_two_nodes(slurm, vllm_python, tiny_checkpoint):
    words = ("model=tiny", "hardware=cpu", f"engine.python={vllm_python}", "launcher.nodes=2", "load.concurrency=[2]")
    run = slurm.run(
        "launcher=slurm", *words, "engine.check_arguments=false", env={"HF_HUB_OFFLINE": "1"}, timeout_s=900
    )
    hosts = [run.planned(name)["env"]["VLLM_NIXL_SIDE_CHANNEL_HOST"] for name in ("prefill-0", "decode-0")]
    assert hosts == ["10.77.0.1", "10.77.0.2"]
    (point,) = run.json("points.json")
    decode, sent = point["counters"]["decode"]["decode-0"], point["figures"]["requests"]
    assert [decode[name] for name in ("tokens_transferred", "tokens_computed", "failed_transfers")] == [
        128 * sent,
        0,
        0,
    ]
    assert {audit["name"]: audit["outcome"] for audit in point["audits"]}["probe"] == "passed"


def test_a_sweep_attaches_to_a_deployment_on_other_nodes(slurm):
    served = slurm.start("serve", *SIM, TWO_NODES, "out=served")
    served.url()
    for where_from in ("launcher=local", "launcher=slurm"):
        run = slurm.run("endpoint=served", where_from, *SHORT_SWEEP, "telemetry.interval_s=0.05")
        assert {(row["topology"], row["engine"], row["gpus"]) for row in run.summary()} == {("1p1d", "sim", "2")}
        audits = {audit["name"]: audit["outcome"] for audit in run.json("points.json")[0]["audits"]}
        assert [audits[name] for name in ("kv_transfer", "traffic", "router")] == ["passed"] * 3
    assert served.process.poll() is None
