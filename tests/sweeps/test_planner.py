"""`pdrun plan`: the layouts, the choice of runs and the verdict, with the virtual-time simulator for a truth."""

import json
import os
import pickle
from dataclasses import replace

import pytest

from engines.problems import BadInput
from orchestrator.commands.plan import plan
from orchestrator.commands.plan_runs import PlannerRuns, _minutes, planner_for
from orchestrator.config.compose import Composer
from orchestrator.preflight.auto import resolve_auto
from reports.verdict import verdict_tables
from sweeps.planner.belief import Measurement
from sweeps.planner.planner import CLEAR, FAILING, SPENT, STARTUP_MINUTES
from sweeps.planner.settings import Planning
from sweeps.planner.verdict import make_verdict
from sweeps.prediction.point import predict_point
from sweeps.search.capacity import MISSED, UNTRIED, capacity
from sweeps.search.next_level import next_level
from sweeps.settings import Slo
from sweeps.store.results import Run
from sweeps.store.run_folder import RunFolder

QUICK = "engine=vllm hardware=h100 load.requests=60 load.search_points=5 workload.isl=3000 workload.osl=40"
PINNED = "topology.agg.max_num_batched_tokens=8192 topology.prefill.max_num_batched_tokens=8192"


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    monkeypatch.setattr("sweeps.planner.curves.REQUESTS", 80)
    monkeypatch.setattr("sweeps.planner.lengths.REQUESTS", 30)


def planner_runs_for(line):
    composer = Composer(f"{QUICK} {line}".split())
    request = resolve_auto(composer, *composer.jobs()[1][0], [])
    return PlannerRuns(request.config, request.arguments, planner_for(request.config, request.arguments, []))


def measuring(planner, **slower):
    def measure(trial):
        question, rows = planner.question, []
        serving = replace(question.serving, topology=trial.layout.topology(question.serving.topology))
        serving = replace(serving, hardware=replace(serving.hardware, **slower))
        while level := next_level(trial.load, question.slo, rows):
            rows.append(predict_point(serving, question.material, trial.load, level, question.slo).figures)
        rows.sort(key=lambda row: row["rate"])
        return Measurement(trial.layout, capacity(rows, question.slo), rows, gpu_minutes=10, run="run")

    return measure


@pytest.fixture(scope="module")
def planner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sweeps.planner.curves.REQUESTS", 80)
        return planner_runs_for(f"gpus=3 {PINNED}").planner


def verdict_of(planner, measurements, target=None):
    return make_verdict(planner, measurements, lambda layout: layout.name, target, with_map=False)


def test_layouts_fill_the_budget_and_pass_the_engines_rules():
    layouts = planner_runs_for("gpus=12 model=llama70b topology.decode.tp=8").planner.layouts
    assert {layout.name for layout in layouts} == {
        *("6agg-tp2", "3agg-tp4", "1agg-tp8"),  # one GPU cannot hold it
        *("2p-tp2_1d-tp8", "1p-tp4_1d-tp8"),
    }
    pinned = planner_runs_for("gpus=4 topology.decode.tp=1").planner.layouts
    assert {layout.name for layout in pinned if layout.disaggregated} == {"1p3d", "2p2d", "3p1d", "1p-tp2_2d"}
    assert ["topology=3agg-tp4", "topology.agg.max_num_batched_tokens=512"] in [each.overrides for each in layouts]


def test_a_run_teaches_about_the_layouts_that_were_not_run(planner):
    measure = measuring(planner, bf16_tflops=550, memory_gb_s=1900)
    best, *others = planner.predicted
    other = next(estimate for estimate in others if estimate.layout.disaggregated != best.layout.disaggregated)
    first = measure(planner.next_trial([], Planning()))
    refitted = next(estimate for estimate in planner.rank([first]) if estimate.layout == other.layout)
    truth = measure(planner.trial(other.layout)).capacity.goodput_req_s / other.layout.gpus
    assert first.layout == best.layout
    assert abs(refitted.value - truth) < abs(other.value - truth)
    assert refitted.high / refitted.low < other.high / other.low


def test_both_kinds_are_measured_whatever_the_limit_and_a_resumed_plan_chooses_the_same(planner):
    measurements, why = planner.run(measuring(planner), Planning(gpu_minutes=1))
    assert sorted(each.layout.disaggregated for each in measurements) == [False, True]
    assert why in (SPENT, CLEAR)
    again = pickle.loads(pickle.dumps(planner)).next_trial(measurements[:1], Planning())
    assert again.layout == measurements[1].layout


def test_no_run_begins_that_would_pass_a_limit(planner):
    poor = [replace(measured(planner, name, 1), gpu_minutes=10) for name in ("3agg", "2p1d")]
    assert planner.next_trial(poor, Planning(gpu_minutes=31)).gpu_minutes <= 10
    assert planner.next_trial(poor, Planning(gpu_minutes=25)) == SPENT
    assert planner.next_trial(poor, Planning(max_runs=2)) == SPENT


def test_a_layout_that_fails_is_replaced_until_too_many_have(planner):
    measurements, why = planner.run(lambda trial: Measurement(trial.layout, None), Planning())
    assert (len({each.layout for each in measurements}), why) == (3, FAILING)
    assert verdict_of(planner, measurements)["outcome"] == "no answer"


def measured(planner, name, req_s, limit=MISSED):
    layout = next(layout for layout in planner.layouts if layout.name == name)
    found = replace(capacity([], planner.question.slo), goodput_req_s=req_s, low=req_s - 1, high=req_s + 1)
    return Measurement(layout, replace(found, limit=limit, row={"rate": req_s}), run=name)


@pytest.mark.parametrize(
    ("split_req_s", "outcome"), [(36, "disaggregate"), (30.5, "a tie"), (24, "do not disaggregate")]
)
def test_the_verdict_follows_the_interval_of_the_margin(planner, split_req_s, outcome):
    verdict = verdict_of(planner, [measured(planner, "3agg", 30), measured(planner, "2p1d", split_req_s)], target=60)
    assert (verdict["outcome"], verdict["serve"]) == (outcome, "2p1d" if split_req_s > 30 else "3agg")
    assert verdict["margin"]["share"] == pytest.approx(split_req_s / 30 - 1)
    assert verdict["ranking"][0] == verdict["winner"]
    assert f"(measured); 60 takes about {5 if split_req_s == 36 else 6} GPUs" in verdict["notes"][0]


def test_without_a_baseline_whose_limit_was_found_there_is_no_answer(planner):
    split, baseline = measured(planner, "2p1d", 30), measured(planner, "3agg", 10, UNTRIED)
    failed = replace(baseline, capacity=None)
    for runs, serve in (([split, baseline], "2p1d"), ([split, failed], "2p1d"), ([measured(planner, "2p1d", 0)], None)):
        verdict = verdict_of(planner, runs)
        assert (verdict["outcome"], verdict["margin"], verdict["serve"]) == ("no answer", None, serve)


def test_a_predicted_margin_leaves_out_the_errors_that_both_layouts_share(planner):
    verdict = verdict_of(planner, [])
    winner, margin = verdict["winner"], verdict["margin"]
    assert margin["low"] < margin["share"] < margin["high"]
    assert (1 + margin["high"]) / (1 + margin["low"]) < winner["high"] / winner["low"]


def test_an_slo_that_bounds_nothing_gives_the_throughput():
    line = f"gpus=1 slo.ttft_ms=1e9 slo.tpot_ms=1e9 load.requests=null load.seconds_per_rate=2 {PINNED}"
    assert 5 < planner_runs_for(line).planner.predicted[0].value < 30


def test_a_run_is_charged_for_its_start_up_and_not_for_the_queue(tmp_path):
    def minutes(name, **info):
        folder = RunFolder.create(tmp_path / name, name, {})
        folder.plan_file.write_text("{}")
        os.utime(folder.plan_file, (1200, 1200))
        info |= {"started": "1970-01-01T00:00:00+0000", "ended": "1970-01-01T00:30:00+0000", "slurm_job": "1"}
        return _minutes(Run(folder, info, Slo(), []))

    assert (minutes("1_agg"), minutes("0_agg")) == (30, 10 + STARTUP_MINUTES)


def test_an_slo_out_of_reach_names_the_nearest_miss():
    planner = planner_runs_for(f"gpus=2 slo.tpot_ms=1 {PINNED}").planner
    measurements, _ = planner.run(measuring(planner), Planning())
    verdict = verdict_of(planner, measurements)
    assert (verdict["outcome"], verdict["nearest_miss"]["topology"]) == ("nothing meets this SLO", "1agg-tp2")
    assert (len(measurements), verdict["serve"]) == (2, None)
    assert "median TPOT" in verdict["summary"]


def test_a_dry_run_for_a_target_rate_stops_at_the_prediction(tmp_path, capsys):
    line = f"{QUICK} {PINNED} sizing.rate=20 hardware.gpus_per_node=2 dry_run=true out={tmp_path}"
    line = line.replace("engine=vllm ", "")  # with no GPU here, it is still vLLM that the user will deploy
    assert plan(line.split(), None) == 0
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    ranking, winner = verdict["ranking"], verdict["winner"]
    assert {entry["source"] for entry in ranking} == {"predicted"}
    assert ranking == sorted(ranking, key=lambda entry: -entry["goodput_req_s_per_gpu"])
    assert 20 <= winner["goodput_req_s_per_gpu"] * winner["gpus"] < 40
    assert verdict["serve"].startswith("pdrun serve ")
    assert "engine=sim" not in verdict["serve"]
    assert "workload" not in verdict["serve"]
    assert [row[0] for row in verdict_tables(verdict)[1][2]] == ["750 in", "3,000 in", "12,000 in"]
    assert "Expected cost" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "verdict.json"}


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
