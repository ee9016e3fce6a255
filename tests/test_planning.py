"""`pdrun plan`: the layouts, the choice of runs and the verdict, with the virtual-time simulator for a truth."""

import json
import pickle
from dataclasses import replace

import pytest

from engines.problems import BadInput
from orchestrator.config.auto import settle
from orchestrator.config.compose import Composer
from orchestrator.plan_command import plan
from orchestrator.planning import Campaign, planner_for
from reports.plan import verdict_tables
from sweeps.capacity import capacity
from sweeps.course import next_level
from sweeps.planning.belief import Measurement
from sweeps.planning.planner import FAILING, SPENT
from sweeps.planning.settings import Planning
from sweeps.planning.verdict import make_verdict
from sweeps.prediction.point import predict_point

QUICK = "engine=vllm hardware=h100 load.requests=60 load.search_points=5 workload.isl=3000 workload.osl=40"
PINNED = "topology.agg.max_num_batched_tokens=8192 topology.prefill.max_num_batched_tokens=8192"


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    monkeypatch.setattr("sweeps.planning.curves.REQUESTS", 80)
    monkeypatch.setattr("sweeps.planning.lengths.REQUESTS", 30)


def campaign_for(line):
    composer = Composer(f"{QUICK} {line}".split())
    request = settle(composer, *composer.jobs()[1][0], [])
    return Campaign(request.config, request.arguments, planner_for(request.config, [], may_lengthen=False))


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
        patch.setattr("sweeps.planning.curves.REQUESTS", 80)
        return campaign_for(f"gpus=3 {PINNED}").planner


def verdict_of(planner, measurements, target=None):
    return make_verdict(planner, measurements, lambda layout: layout.name, target, with_map=False)


def test_layouts_fill_the_budget_and_pass_the_engines_rules():
    layouts = campaign_for("gpus=12 model=llama70b topology.decode.tp=8").planner.layouts
    assert {layout.name for layout in layouts} == {
        *("6agg-tp2", "3agg-tp4", "1agg-tp8"),  # one GPU cannot hold it
        *("2p-tp2_1d-tp8", "1p-tp4_1d-tp8"),
    }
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
    assert why in (SPENT, "the leader is clear")
    again = pickle.loads(pickle.dumps(planner)).next_trial(measurements[:1], Planning())
    assert again.layout == measurements[1].layout


def test_a_layout_that_fails_is_replaced_until_too_many_have(planner):
    measurements, why = planner.run(lambda trial: Measurement(trial.layout, None), Planning())
    assert (len({each.layout for each in measurements}), why) == (3, FAILING)
    assert verdict_of(planner, measurements)["outcome"] == "no answer"


@pytest.mark.parametrize(
    ("split_req_s", "outcome"), [(36, "disaggregate"), (30.5, "a tie"), (24, "do not disaggregate")]
)
def test_the_verdict_follows_the_interval_of_the_margin(planner, split_req_s, outcome):
    def measured(name, req_s):
        layout = next(layout for layout in planner.layouts if layout.name == name)
        found = replace(capacity([], planner.question.slo), goodput_req_s=req_s, low=req_s - 1, high=req_s + 1)
        return Measurement(layout, replace(found, limit="missed"), run=name)

    verdict = verdict_of(planner, [measured("3agg", 30), measured("2p1d", split_req_s)], target=60)
    assert (verdict["outcome"], verdict["serve"]) == (outcome, "2p1d" if split_req_s > 30 else "3agg")
    assert verdict["margin"]["share"] == pytest.approx(split_req_s / 30 - 1)
    assert verdict["ranking"][0] == verdict["winner"]
    assert f"60 takes about {5 if split_req_s == 36 else 6} GPUs" in verdict["notes"][0]


def test_without_a_valid_baseline_there_is_no_answer(planner):
    split = next(layout for layout in planner.layouts if layout.disaggregated)
    found = replace(capacity([], planner.question.slo), goodput_req_s=30, low=29, high=31)
    verdict = verdict_of(planner, [Measurement(split, found)])
    assert (verdict["outcome"], verdict["margin"], verdict["serve"]) == ("no answer", None, split.name)


def test_an_slo_out_of_reach_names_the_nearest_miss():
    planner = campaign_for(f"gpus=2 slo.tpot_ms=1 {PINNED}").planner
    measurements, _ = planner.run(measuring(planner), Planning())
    verdict = verdict_of(planner, measurements)
    assert (verdict["outcome"], verdict["nearest_miss"]["topology"]) == ("nothing meets this SLO", "1agg-tp2")
    assert (len(measurements), verdict["serve"]) == (2, None)
    assert "median TPOT" in verdict["summary"]


def test_a_dry_run_for_a_target_rate_stops_at_the_prediction(tmp_path, capsys):
    line = f"{QUICK} {PINNED} sizing.rate=20 hardware.gpus_per_node=2 dry_run=true out={tmp_path}"
    assert plan(line.split(), None) == 0
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    ranking, winner = verdict["ranking"], verdict["winner"]
    assert {entry["source"] for entry in ranking} == {"predicted"}
    assert ranking == sorted(ranking, key=lambda entry: -entry["goodput_req_s_per_gpu"])
    assert 20 <= winner["goodput_req_s_per_gpu"] * winner["gpus"] < 40
    assert verdict["serve"].startswith("pdrun serve engine=vllm hardware=h100 ")
    assert "workload" not in verdict["serve"]
    assert [row[0] for row in verdict_tables(verdict)[1][2]] == ["750 in", "3,000 in", "12,000 in"]
    assert "Expected cost" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "verdict.json"}


@pytest.mark.parametrize(
    ("line", "key"),
    [("", "gpus"), ("gpus=1 model=llama70b", "gpus"), ("gpus=2 workload.isl=999999", "workload.isl")],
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
    check_finished(run)
