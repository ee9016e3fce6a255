"""Which folders `pdrun export` takes, and what it says of the others."""

import json
from pathlib import Path

from tests.release.released import released_folders
from tests.rigs.exporting import documents, flags_of, started
from tests.rigs.planning import VLLM_DRY_RUN

TO = "to=dynamo image=runtime:1.6.0"


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def test_a_dry_run_is_exported_and_bad_options_are_refused(answer):
    answer(f"{VLLM_DRY_RUN} topology=2p1d out=run")
    text = answer(f"export run {TO} resources.rdma/ib=2 selector.example.com/pool=fast")
    assert text.startswith("# 2p1d, exported by pdrun from a dry run: it has not been launched.\n")
    [graph] = documents(text)
    pod = graph["spec"]["components"][1]["podTemplate"]["spec"]
    assert (graph["metadata"]["name"], pod["nodeSelector"]) == ("llama8b-h100", {"example.com/pool": "fast"})
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": "1", "rdma/ib": "2"}}
    for words, said in {
        "to=dynamo": "add image=IMAGE",
        "to=llmd image=a": "did you mean llm-d",
        "to=dynamo image=docker://me:hunter22@a": "no credentials",
        f"{TO} name=My_Run": "lower-case",
        f"{TO} secret=hf_hunter22": "not what it holds",
        f"{TO} volum=a": "did you mean volume",
        f"{TO} resources.gpu=1": "no such resource",
        f"{TO} resources.memory=64GB": "64Gi",
        f"{TO} gpus_per_node=0": "at least 1",
        f"{TO} sidecar=a": "only for to=llm-d",
        f"{TO} topology=4agg": "this is a run of 2p1d",
        f"run {TO}": "one folder",
    }.items():
        refusal = answer(f"export run {words}", expect=2)
        assert said in refusal and "hunter22" not in refusal


def test_what_cannot_be_exported_is_refused_and_no_adapter_is_loaded(answer, monkeypatch):
    answer("-m engine=sglang,sim hardware=h100 dry_run=true out=both")
    assert "both/0_sglang" in answer(f"export both {TO}", expect=2)
    assert "use to=dynamo" in answer("export both/0_sglang to=llm-d image=a", expect=2)
    assert "backendFramework: vllm" in answer(f"export both/1_sim {TO}")
    config = json.loads(Path("both/1_sim/run.json").read_text())["config"]
    Path("theirs.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    edit("both/1_sim/run.json", config=config | {"engine": {"name": "theirs", "_target_": "theirs.Engine"}})
    assert "does not export theirs" in answer(f"export both/1_sim {TO}", expect=2) and not Path("ran").exists()
    edit("both/1_sim/run.json", config=config | {"endpoint": "http://127.0.0.1:1"})
    assert "did not launch" in answer(f"export both/1_sim {TO}", expect=2)


def test_a_plan_gives_its_winner_or_the_layout_that_is_named(answer, tmp_path):
    (released_folders(tmp_path) / "plan").rename("plan")
    assert answer(f"export plan {TO}").startswith("# 2agg, exported by pdrun from a simulated run")
    limited = {"topology": "1p1d", "overrides": ["topology=1p1d", "topology.decode.max_num_seqs=7"], "run": None}
    edit("plan/verdict.json", winner=None, ranking=[limited])
    assert "no winner" in answer(f"export plan {TO}", expect=2)
    text = answer(f"export plan {TO} topology=1p1d")
    assert text.startswith("# 1p1d, exported by pdrun from a plan's prediction")
    assert flags_of([*started(text)][-1])["max-num-seqs"] == 7
