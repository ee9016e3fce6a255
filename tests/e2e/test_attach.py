"""The day after a launch: a sweep of a deployment that is still starting, and the command that checks an export."""

import shlex

from tests.rigs.command import SHORT_SWEEP, wait_until


def outcomes(run):
    return {audit["name"]: audit["outcome"] for audit in run.json("points.json")[0]["audits"]}


def test_a_sweep_waits_for_its_deployment_and_an_exports_check_audits_one(pdrun):
    served = pdrun.start("serve", "engine=sim", "topology=1p1d", "out=served")
    wait_until(lambda: (served.folder / ".job/only/handle.json").exists())
    pdrun.run("endpoint=served", *SHORT_SWEEP)

    pdrun.run("engine=vllm", "hardware=h100", "launcher=slurm", *SHORT_SWEEP, "dry_run=true", "out=chosen")
    line = pdrun.run("export", "chosen", "to=llm-d", "image=a").stderr.splitlines()[-1]
    for capitals, name in {"ROUTER": "router", "PREFILL_0:8000": "prefill-0", "DECODE_0:8200": "decode-0"}.items():
        line = line.replace(f"http://{capitals}", served.planned(name)["url"])
    check = pdrun.run(*shlex.split(line)[1:])
    assert [(row["concurrency"], row["input_tokens_mean"]) for row in check.summary()] == [("1", "64.0"), ("2", "64.0")]
    assert outcomes(check)["kv_transfer"] == "passed" and "Since" not in check.stdout
