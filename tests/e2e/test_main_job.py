"""The command from end to end, on the simulator and on scripted endpoints."""

import json
import shlex

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from tests.rigs.command import Pdrun
from tests.rigs.load.scripted_server import all_at_once, closed_port, healthy_stream, scripted_server
from tests.rigs.planning import job_for
from tests.rigs.results.reporting import pdrun_report

LATENCIES = [f"{name}_ms_{stat}" for name in ("ttft", "tpot", "itl", "e2e") for stat in ("mean", "p50", "p90", "p99")]
CONTRACT = ["topology", "engine", "model", "source", "gpus", "concurrency", "rate", "requests", "errors", *LATENCIES]
CONTRACT += ["output_tok_s", "output_tok_s_per_gpu", "goodput_req_s", "valid", "flags"]
MANY_USERS = ("workload.isl=8", "workload.osl=2", "load.concurrency=400", "load.requests=400", "load.warmup_per_user=0")
MARKUP = "=<img src=x onerror=alert(1)> [bold]$x^{$"


@pytest.fixture(scope="module")
def visit(chromium):
    """Opens a report offline, and fails on any request, dialog or console message."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_report(run, width=1280):
            page, events = browser.new_page(offline=True, viewport={"width": width, "height": 800}), []
            for event in ("console", "pageerror", "dialog", "request"):
                page.on(event, lambda what: events.append(getattr(what, "url", what)))
            page.goto(url := (run.folder / "report.html").as_uri())
            assert events == [url]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield open_report


@pytest.fixture(scope="module")
def multirun(tmp_path_factory):
    """An open loop of conversations. One run is refused, and in the next a worker dies."""
    folder = tmp_path_factory.mktemp("multirun")
    (folder / "conf/topology").mkdir(parents=True)
    (folder / "conf/topology/broken.yaml").write_text("name: broken\nagg: {workers: 1, env: {PYTHONHOME: /nowhere}}\n")
    workload = ("workload.isl=256", "workload.osl=4", "workload.turns=2", "engine.flush_cache=true")
    load = ("load.rate=[20,40]", "load.duration_s=0.4", "load.clients=2")
    with Pdrun(folder) as pdrun:
        yield pdrun.run("-m", "topology=1p1d,agg-tp3,broken,agg", *workload, *load, "out=all", expect=1)


def test_a_simulated_run_says_so_first_and_last(main_job):
    lines = main_job.stdout.splitlines()
    assert lines[0].startswith("SIMULATED")
    assert lines[-2].startswith("SIMULATED")
    assert lines[-1] == str(main_job.folder / "report.html")


def test_the_summary_follows_the_contract_and_the_requests(main_job):
    rows, requests = main_job.summary(), pd.read_parquet(main_job.folder / "requests.parquet")
    assert list(rows[0])[: len(CONTRACT)] == CONTRACT
    assert [[row[key] for key in CONTRACT[:9]] + [row["valid"], row["flags"]] for row in rows] == [
        ["2p1d", "sim", "llama8b", "simulated", "3", users, "", count, "0", "True", ""]
        for users, count in (("1", "6"), ("8", "24"))
    ]
    assert (set(requests.input_tokens), set(requests.output_tokens), requests.error.count()) == ({512}, {8}, 0)
    assert requests.warmup.sum() == 1 + 8
    for row, (_, measured) in zip(rows, requests[~requests.warmup].groupby("point"), strict=True):
        seconds = (measured.start_s + measured.duration_s).max() - measured.start_s.min()
        assert float(row["ttft_ms_p90"]) == pytest.approx(measured.ttft_ms.quantile(0.9))
        assert float(row["tpot_ms_mean"]) == pytest.approx(((measured.e2e_ms - measured.ttft_ms) / 7).mean())
        assert float(row["output_tok_s_per_gpu"]) == pytest.approx(8 * len(measured) / seconds / 3)


def test_the_folder_records_what_ran(main_job):
    info, processes = main_job.json("run.json"), main_job.json("plan.json")["processes"]
    assert (info["format_version"], info["status"], info["config"]["model"]["max_len"]) == (1, "done", 776)
    assert {"pdrun", "python"} <= info["versions"].keys()
    assert all(process["pid"] for process in processes)
    assert {log.stem for log in (main_job.folder / "logs").iterdir()} == {"agent", *(p["name"] for p in processes)}
    counters = main_job.json("points.json")[1]["counters"]
    assert counters["decode"]["decode-0"]["tokens_transferred"] == 24 * (512 - 128)


def test_the_recorded_command_repeats_the_run_on_any_machine(main_job, machine):
    machine.set_gpus(8, "NVIDIA B200")
    config = job_for("", *shlex.split(main_job.json("run.json")["command"])[1:]).config
    assert (config.engine.name, config.hardware.name, config.load.concurrency) == ("sim", "h100", [1, 8])


def test_the_report_in_a_browser(main_job, visit):
    page = visit(main_job, 390)
    assert "simulator" in page.inner_text("#source")
    charts = page.locator("figure")
    assert page.locator("#figure-ttft, #figure-pareto, #figure-ttft-breakdown, #bottlenecks").count() == 4
    assert all("simulated" in text for text in charts.all_text_contents())
    assert page.locator(".worker").count() == 4
    assert page.inner_text("#command pre").startswith("pdrun topology=2p1d model=llama8b")


def test_a_multirun_goes_on_past_failures(multirun):
    assert [(row["topology"], row["gpus"]) for row in multirun.summary()] == [("1p1d", "2")] * 2 + [("agg", "1")] * 2
    members = multirun.json("run.json")["runs"]
    assert [multirun.json(f"{name}/run.json")["status"] for name in members] == ["done", "refused", "failed", "done"]
    assert all((multirun.folder / name / "report.html").exists() for name in members[::2])
    assert "Skipped: Run 2 of 4" in multirun.stderr


def test_the_comparison_shows_each_failures_cause(multirun, visit):
    page = visit(multirun)
    refused, failed = page.locator(".banner.bad").all_inner_texts()
    assert "tp=3 does not divide" in refused
    assert "agg-0 exited with status 1" in failed
    assert all(name in page.inner_text("#figure-pareto") for name in ("1p1d", "agg"))


def test_report_rescores_and_compares_without_touching_the_runs(main_job, multirun):
    before = (main_job.folder / "summary.csv").read_bytes()
    run = pdrun_report(main_job.folder, multirun.folder, "slo.ttft_ms=0.001", "out=both")
    assert [row["goodput_req_s"] for row in run.summary()] == ["0.0"] * 6
    assert "different workloads" in run.text
    assert "different workloads" in run.page
    assert (main_job.folder / "summary.csv").read_bytes() == before


def under_file_limit(folder, flag):
    return Pdrun(folder, prefix=("sh", "-c", f'ulimit {flag} 256; exec "$@"', "sh"))


@pytest.fixture(scope="module")
def bad_endpoint(tmp_path_factory):
    """It fails every measured request, once they are all open."""
    when_all_are_open = all_at_once(400)

    def reply(body):
        if len(body["prompt"]) != 8:
            return healthy_stream(body)
        when_all_are_open(body)
        return 500, {"error": f"{MARKUP} hunter2"}

    nowhere = f"http://127.0.0.1:{closed_port()}"
    env = {"PDRUN_API_KEY": "hunter2", "TEAM_KEY": "hunter2b"}
    env |= {"http_proxy": nowhere, "HTTP_PROXY": nowhere, "no_proxy": "", "NO_PROXY": ""}
    headers = ("workload.headers.X-Team=serving", "workload.header_env.X-Key=TEAM_KEY")
    with (
        scripted_server(reply, model=MARKUP) as server,
        under_file_limit(tmp_path_factory.mktemp("endpoint"), "-Sn") as pdrun,
    ):
        return server, pdrun.run(f"endpoint={server.url}", *MANY_USERS, *headers, env=env, expect=3)


def test_a_bad_endpoint_gives_exit_3_and_its_text_stays_text(bad_endpoint, visit):
    server, run = bad_endpoint
    row = run.summary()[0]
    assert [row[key] for key in ("model", "source", "gpus", "ttft_ms_p50", "valid")] == [
        f"'{MARKUP}",
        "measured",
        "",
        "",
        "False",
    ]
    assert {headers["authorization"] for headers, _ in server.requests} == {"Bearer hunter2"}
    assert {(headers["x-team"], headers["x-key"]) for headers, _ in server.requests} == {("serving", "hunter2b")}
    errors = json.dumps(list(pd.read_parquet(run.folder / "requests.parquet").error))
    files = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert b"hunter2" not in files + (errors + run.stdout + run.stderr).encode()
    assert MARKUP in run.stdout
    page = visit(run)
    assert MARKUP in page.inner_text("h1")
    assert MARKUP in page.inner_text(".banner.bad")


def test_an_open_loop_of_conversations_on_the_simulator(multirun, visit):
    rows = [(row["concurrency"], row["rate"], row["requests"], row["flags"]) for row in multirun.summary()[2:]]
    assert rows == [("", "20.0", "8", ""), ("", "40.0", "16", "")]
    assert multirun.json("3_agg/points.json")[1]["counters"]["agg"]["agg-0"]["tokens_cached"] == 8 * 256
    assert "offered load (requests/s)" in visit(multirun, 390).text_content("#figure-goodput")


def test_a_low_soft_limit_on_open_files_is_raised(bad_endpoint):
    _, run = bad_endpoint
    assert run.summary()[0]["peak_concurrency"] == "400"


def test_a_low_hard_limit_on_open_files_is_refused_where_the_client_may_not_split(tmp_path):
    with scripted_server() as server, under_file_limit(tmp_path, "-n") as pdrun:
        refusal = pdrun.run(f"endpoint={server.url}", *MANY_USERS, "load.clients=1", expect=2).stderr
    assert "hard limit here is 256" in refusal and "load.clients" in refusal
    assert not server.requests
