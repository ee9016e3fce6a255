"""Config files of the user's own."""

import json
from pathlib import Path

import pytest

from orchestrator.config.compose import Composer
from tests.rigs.planning import job_for, processes_for, refusal_for


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


TOPOLOGY = "# café\nprefill:\n  workers: 3\n  env: {Mixed_Case: x}\n\ndecode:\n  workers: 1\n  tp: 2\n"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("mine.yaml", TOPOLOGY),
        ("mine.yml", TOPOLOGY),
        ("mine.yaml", TOPOLOGY.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mine.yaml", TOPOLOGY.encode("utf-16")),
        ("mine.yaml", TOPOLOGY.encode("cp1252")),
        ("mine.yaml", TOPOLOGY.replace("prefill", "Prefill").replace("tp", "TP")),
    ],
)
def test_a_users_file_reads_the_same_however_it_was_saved(file, content):
    write(f"conf/topology/{file}", content)
    topology = job_for("topology=mine").config.topology
    assert (topology.label, topology.prefill.env) == ("3p_1d-tp2", {"Mixed_Case": "x"})
    assert "mine" in Composer([]).options("topology")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prefill:\n\tworkers: 1\n", "mine.yaml, line 2"),
        ("prefill: {workers: 1}\nprefill: {workers: 2}\n", "duplicate key"),
        ("prefill: {wrkers: 1}\n", "did you mean topology.prefill.workers?"),
        ("prefill: {workers: two}\n", "topology.prefill.workers (in topology/mine.yaml)"),
        ("- 2p1d\n", "not a map"),
    ],
)
def test_a_users_bad_file_is_named(content, words):
    write("conf/topology/mine.yaml", content)
    assert words in str(refusal_for("topology=mine"))


def test_a_users_model_and_cluster_come_from_config_dir():
    write("lab/model/ours.yaml", "defaults: [llama8b, _self_]\nname: ours\nkv_dtype: fp8\n")
    write("lab/hardware/rack.yaml", "name: rack\nmemory_gib: 48\ngpus_per_node: 2\n")
    line = "--config-dir lab model=ours hardware=rack engine=vllm dry_run=true"
    assert "--kv-cache-dtype" in processes_for(line)["decode-0"].argv
    assert "the node has 2" in str(refusal_for(line, "topology=2p1d"))


def test_shapes_and_format_come_from_a_folders_config_json():
    config = {"model_type": "x", "num_hidden_layers": 4, "hidden_size": 384, "num_attention_heads": 6}
    config |= {"intermediate_size": 512, "vocab_size": 5000, "max_position_embeddings": 2048}
    write(
        "weights/config.json", json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}).encode("utf-8-sig")
    )
    model = job_for("model.path=weights").config.model
    assert (model.name, model.shape.layers, model.shape.head_dim, model.quantization) == ("weights", 4, 64, "fp8")
    assert "use one of 1, 2, 3, 6" in " ".join(job_for("model.path=weights topology=agg-tp4").warnings)
    write("weights/config.json", '{\n"a": 1,,\n}')
    assert "line 2" in str(refusal_for("model.path=weights"))
