"""`pdrun plan` as a command: its dry run, what it refuses, and whole plans."""

import json
import os
import shlex

import pytest

from engines.problems import BadInput
from orchestrator.commands.plan import plan
from orchestrator.commands.plan_runs import _minutes
from orchestrator.commands.predict import predict
from reports.comparison import load_comparison
from reports.verdict import load_verdict, verdict_tables
from sweeps.planner.planner import STARTUP_MINUTES
from sweeps.settings import Slo
from sweeps.store.results import Run, load_run
from sweeps.store.run_folder import RunFolder
from tests.rigs.planning import job_for
from tests.rigs.results.planners import PINNED, QUICK, planner_runs_for, shorten_curves


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    shorten_curves(monkeypatch)


def dry_run(folder, line):
    assert plan(shlex.split(f"{line} dry_run=true out={folder}"), None) == 0
    return json.loads((folder / "verdict.json").read_text())


def test_a_dry_run_for_a_target_rate_stops_at_the_prediction(tmp_path, capsys):
    line = f"{QUICK} {PINNED} sizing.rate=20 hardware.gpus_per_node=2"
    verdict = dry_run(tmp_path, line.replace("engine=vllm ", ""))  # with no GPU here, the user still deploys vLLM
    ranking = verdict["ranking"]
    assert {entry["source"] for entry in ranking} == {"predicted"}
    assert ranking == sorted(ranking, key=lambda entry: -entry["goodput_req_s"])
    assert 20 <= verdict["winner"]["served_req_s"] < 40
    assert verdict["serve"].startswith("pdrun serve ")
    assert "engine=vllm" in verdict["serve"]
    assert "workload" not in verdict["serve"]
    assert [row[0] for row in verdict_tables(verdict)[1][2]] == ["750 in", "3,000 in", "12,000 in"]
    assert "Expected cost" in capsys.readouterr().out
    assert "not measured on GPUs" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """A dry run on two nodes, for a trace that comes in bursts of eight. Its folder, verdict and arguments."""
    folder = tmp_path_factory.mktemp("traced")
    rows = (
        {"timestamp": 2000 * (n // 8), "input_length": 2000 + 40 * (n % 50), "output_length": 20} for n in range(96)
    )
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"hardware=h100 hardware.gpus_per_node=1 workload.trace={folder}/trace.jsonl workload.isl_max=3800 {PINNED}"
    with pytest.MonkeyPatch.context() as patch:
        shorten_curves(patch)
        return folder / "plan", dry_run(folder / "plan", f"{line} gpus=2 sizing.multiple=30 plan.map=false"), line


def test_a_plan_replays_a_traces_bursts_as_predict_does(traced, tmp_path):
    _, verdict, line = traced
    winner = verdict["winner"]
    words = [word for word in line.split() if not word.startswith("topology.")]
    search = ["load.search=true", "load.duration_s=300", "load.search_tolerance=0.02", f"out={tmp_path}"]
    assert predict([*words, *winner["overrides"], *search], None) == 0
    found = load_run(RunFolder(tmp_path)).capacity()
    assert winner["goodput_req_s"] == pytest.approx(found.goodput_req_s, rel=0.1)


def test_the_page_of_a_dry_run_sizes_for_a_multiple_and_keeps_the_warnings(traced):
    folder, verdict, _ = traced
    comparison = load_comparison(RunFolder(folder))
    [answer] = comparison.answers
    assert f"30 times today's traffic needs {verdict['sizing']['gpus']} GPUs." in answer.facts
    assert [command.title for command in answer.commands][1:] == ["To deploy it"]
    assert "The rate that it serves is" in str(answer)
    assert any("clipped" in each for each in answer.assumptions)
    assert any("trace_spread" in each for each in comparison.warnings)


def test_the_commands_that_a_verdict_suggests_pass_a_dry_run(traced, tmp_path):
    _, verdict, _ = traced
    served = job_for(verdict["serve"].removeprefix("pdrun serve "), "dry_run=true", serve=True)
    assert (served.config.topology.label, served.config.engine.name) == (verdict["winner"]["topology"], "vllm")
    planner_runs = planner_runs_for(f"{verdict['settle'].removeprefix('pdrun plan ')} dry_run=true")
    assert {planner_runs.job_for(trial).gpus for trial in planner_runs.first_trials} == {2}


@pytest.mark.parametrize(
    "damage",
    [
        lambda verdict: [verdict],
        lambda verdict: verdict | {"ranking": None},
        lambda verdict: verdict | {"gpus": 0},
        lambda verdict: verdict | {"winner": verdict["winner"] | {"low": "none"}},
        lambda verdict: verdict | {"margin": {"share": 0.1}},
    ],
)
def test_a_damaged_verdict_is_named_with_a_fix(traced, tmp_path, damage):
    (tmp_path / "verdict.json").write_text(json.dumps(damage(traced[1])))
    with pytest.raises(BadInput) as refusal:
        load_verdict(tmp_path)
    [problem] = refusal.value.problems
    assert problem.key.endswith("verdict.json")
    assert "pdrun resume" in problem.fix


def test_force_takes_a_model_that_is_thought_not_to_fit_and_says_so(tmp_path, capsys):
    line = f"{QUICK} {PINNED} gpus=1 model=qwen32b topology.agg.gpu_memory_utilization=0.8 plan.map=false"
    with pytest.raises(BadInput):
        dry_run(tmp_path, line)
    verdict = dry_run(tmp_path, f"{line} force=true")
    assert any("force=true" in warning for warning in verdict["warnings"])
    assert "force=true" in capsys.readouterr().out


def test_a_plan_is_named_after_the_checkpoint_that_it_was_given(tmp_path, capsys):
    (checkpoint := tmp_path / "own-model").mkdir()
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    shape |= {"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 8192}
    (checkpoint / "config.json").write_text(json.dumps(shape))
    dry_run(tmp_path / "plan", f"{QUICK} {PINNED} gpus=1 model.path={checkpoint} plan.map=false")
    for text in (capsys.readouterr().out, (tmp_path / "plan/report.html").read_text()):
        assert "own-model on" in text or "own-model with" in text
        assert "llama8b" not in text


def test_a_run_is_charged_for_its_start_up_and_not_for_the_queue(tmp_path):
    def minutes(name, **info):
        folder = RunFolder.create(tmp_path / name, name, {})
        folder.plan_file.write_text("{}")
        os.utime(folder.plan_file, (1200, 1200))
        info |= {"started": "1970-01-01T00:00:00+0000", "ended": "1970-01-01T00:30:00+0000", "slurm_job": "1"}
        return _minutes(Run(folder, info, Slo(), []))

    assert (minutes("1_agg"), minutes("0_agg")) == (30, 10 + STARTUP_MINUTES)


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("", "gpus"),
        ("gpus=1 model=llama70b", "gpus"),
        ("gpus=2 workload.isl=999999", "workload.isl"),
        ("gpus=4 topology.decode.tp=3", "topology.decode.tp"),
        ("gpus=0", "gpus"),
    ],
)
def test_a_plan_that_cannot_be_made_is_refused(tmp_path, line, key):
    with pytest.raises(BadInput) as refusal:
        plan(f"engine=vllm hardware=h100 dry_run=true out={tmp_path}/plan {line}".split(), None)
    assert [problem.key for problem in refusal.value.problems] == [key]
    assert not (tmp_path / "plan").exists()


SIMULATED = (
    *("plan", "gpus=2", "engine=sim", "plan.max_runs=2", "plan.map=false", "out=plan", "workload.isl=2000"),
    *("workload.osl=8", "load.requests=20", "load.search_points=2", *PINNED.split()),
)


def check_finished(run):
    """On a busy machine a run may fail its audits, and is then listed as failed."""
    verdict = run.json("verdict.json")
    ran = [entry for entry in verdict["ranking"] if entry["run"]]
    assert all(entry["source"] == "simulated" for entry in ran)
    assert {row["run"] for row in run.summary()} == {entry["run"] for entry in (*ran, *verdict["failed"])}
    assert {row["topology"] for row in run.summary()} >= {"2agg", "1p1d"}
    assert 'id="verdict"' in (run.folder / "report.html").read_text()
    assert run.json("run.json")["status"] == "done"


@pytest.mark.slow
def test_an_interrupted_plan_resumes_to_its_verdict(pdrun):
    first = pdrun.start(*SIMULATED)
    first.wait_for("^Run 2", timeout_s=300)
    first.ctrl_c()
    assert first.finish().status == 130
    finished = (next(first.folder.glob("0_*")) / "points.json").read_bytes()
    resumed = pdrun.start("resume", "plan").finish(300)
    assert resumed.status in (0, 3), resumed.stdout + resumed.stderr
    assert first.json("verdict.json")["summary"] in resumed.stdout
    assert (next(first.folder.glob("0_*")) / "points.json").read_bytes() == finished
    check_finished(first)


@pytest.mark.slurm
def test_a_plan_takes_one_slurm_job(slurm):
    run = slurm.start(*SIMULATED, "launcher=slurm").finish(300)
    assert run.status in (0, 3), run.stdout + run.stderr
    assert run.stdout.count("Submitted Slurm job") == 1
    jobs = [run.json(f"{name}/run.json")["slurm_job"] for name in run.json("run.json")["runs"]]
    assert jobs == [jobs[0]] * max(2, len(jobs))
    check_finished(run)


@pytest.mark.vllm
@pytest.mark.slow
def test_a_plan_on_real_vllm_says_that_a_cpu_cannot_rank_topologies(pdrun, vllm_python):
    run = pdrun.start(
        *("plan", "gpus=2", "model=tiny", "engine=vllm", "hardware=cpu", f"engine.python={vllm_python}", "out=plan"),
        *("engine.check_arguments=false", "slo.ttft_ms=3000", "slo.tpot_ms=500", "plan.map=false"),
        *("load.requests=8", "load.search_points=3"),
    ).finish(1800)
    assert run.status in (0, 3), run.stdout + run.stderr  # a search may flood the server
    ranking = run.json("verdict.json")["ranking"]
    assert {(entry["topology"], entry["source"]) for entry in ranking} == {("2agg", "measured"), ("1p1d", "measured")}
    for text in (run.stdout, (run.folder / "report.html").read_text()):
        assert "cannot rank topologies" in text
