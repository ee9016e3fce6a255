"""What the pods of an export run, against what pdrun itself would start."""

import pytest

from engines.problems import BadInput
from tests.rigs.engines.grids import across_nodes
from tests.rigs.exporting import (
    POD_IP,
    config_for,
    documents,
    exported,
    flags_of,
    imported,
    started,
    templates,
    workers,
)

WIDE = "model=deepseek_r1 topology=2p-tp4_1d-tp16 topology.decode.max_num_seqs=48 topology.prefill.env.MINE=y"
ADDRESSES = {"host", "port", "master-addr", "master-port", "nccl-port", "dist-init-addr", "extra-engine-args"}
RANKS = {"nnodes", "node-rank"}


def less(flags, names):
    return {name: value for name, value in flags.items() if name not in names and not name.endswith("-port")}


@pytest.mark.parametrize("backend", ["vllm", "sglang", "trtllm"])
def test_a_graph_has_the_planned_workers_less_their_wiring_and_is_imported_again(backend):
    line = f"engine=dynamo engine.backend={backend} {WIDE} engine.routers=2 engine.routing=kv_aware"
    (text, notes), (planned, _) = exported(config_for(line), "dynamo"), across_nodes(line)
    _, prefill, decode = started(text)
    assert workers(text)[0] == [2, 2, 1]
    assert [(len(pod.gpus), pod.node) for pod in (prefill, decode)] == [(4, "1"), (8, "2")]
    ignored = {*ADDRESSES, *RANKS, "kv-events-config", ""}
    for pod in (prefill, decode):
        own = planned[f"{pod.role}-0"]
        assert less(flags_of(pod), ignored) == less(flags_of(own), ignored)
        assert all(own.env[name] == value for name, value in pod.env.items() if value != POD_IP)
        assert not RANKS & flags_of(pod).keys() and not {"CUDA_VISIBLE_DEVICES", "ETCD_ENDPOINTS"} & pod.env.keys()
    assert [each["data"] for each in documents(text)[:-1]] == [
        planned[name].files for name in ("prefill-0", "decode-0") if backend == "trtllm"
    ]
    assert prefill.env["MINE"] == "y" and "value: 'y'" in text and ".invalid" not in text
    assert "router differs" not in notes
    assert workers(exported(*imported(text), "dynamo")[0]) == workers(text)


def test_llm_d_has_the_planned_workers_and_routes_only_to_those_that_serve():
    line = f"engine=vllm {WIDE}"
    (text, notes), (planned, _) = exported(config_for(line), "llm-d"), across_nodes(line)
    for pod, name in zip(started(text), ("prefill-0", "decode-0", "decode-0.1"), strict=True):
        assert less(flags_of(pod), ADDRESSES) == less(flags_of(planned[name]), ADDRESSES)
        assert pod.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == POD_IP
    found = [
        (each.get("metadata", {}).get("labels", {}).get("llm-d.ai/role"), "initContainers" in each["spec"])
        for *_, each in templates(text)
    ]
    assert found == [("prefill", False), ("decode", True), (None, False)]
    assert "The run's is pdrun's built-in proxy" in notes and ".invalid" not in text


@pytest.mark.parametrize("to", ["dynamo", "llm-d"])
def test_the_users_text_arrives_as_written_and_secrets_are_references(to):
    config = config_for("engine=vllm model=deepseek_r1 topology=agg-dp16 topology.agg.args.dph=true")
    awkward = "$(VLLM_HOST_IP) $$ `id` $((1+1)) \"'\n# on: 1e3$"
    config.topology.agg.args["chat-template"] = awkward
    config.topology.agg.env |= {"TEXT": awkward, "HEADER": "Key $${oc.env:MINE}", "MINE": "${oc.env:MINE}"}
    config.topology.agg.env["MY_PASSWORD"] = "hunter22"
    text, notes = exported(config, to, secret="keys")
    *_, pod = started(text, {"MINE": "marker", "MY_PASSWORD": "from the cluster"})
    assert pod.argv[pod.argv.index("--chat-template") + 1] == pod.env["TEXT"] == awkward
    assert (pod.env["HEADER"], pod.env["MINE"], pod.env["MY_PASSWORD"]) == ("Key $marker", "marker", "from the cluster")
    assert "hunter22" not in text and "The Secret keys must hold MINE, MY_PASSWORD." in notes
    config.topology.agg.args["chat-template"] = "https://me:hunter22@example.invalid/"
    with pytest.raises(BadInput, match="looks like a secret"):
        exported(config, to)


def test_the_commands_are_for_the_release_of_dynamo_in_the_image():
    config = config_for("engine=dynamo engine.version=1.6.0")
    text, notes = exported(config, "dynamo", image="vllm-runtime:0.9.1")
    assert "--is-prefill-worker" in text and "runtimeVersionOverride" not in text
    assert "The run has Dynamo 1.6.0, and these commands are for Dynamo 0.9.1" in notes
    assert "runtimeVersionOverride: '1.6.0'" in exported(config, "dynamo", image="mine:latest")[0]


def test_the_operator_is_given_the_interpreter_without_numactl_or_the_mpi_launcher():
    text, notes = exported(config_for("engine=trtllm hardware=gb200 topology=1p1d"), "dynamo")
    assert [pod.argv[:3] for pod in started(text)][1:] == [("python3", "-m", "dynamo.trtllm")] * 2
    assert "The run starts prefill under numactl" in notes


def test_the_notes_name_what_the_cluster_must_supply():
    config = config_for("engine=vllm model=deepseek_r1 topology=1p-tp8_1d-dp16 topology.decode.env.NCCL_IB_HCA=mlx5")
    notes = exported(config, "dynamo", weights="/data/r1")[1]
    for words in ("No volume holds /data/r1", "no RDMA device", "Check NCCL_IB_HCA", "hybrid-lb", "tokens are refused"):
        assert words in notes
    cluster = {"volume": "weights:/data", "resources": {"rdma/ib": "1"}, "gpus_per_node": 4}
    text, notes = exported(config, "dynamo", weights="/data/r1", **cluster)
    assert "No volume" not in notes and "RDMA" not in notes
    _, prefill, decode = started(text)
    assert (flags_of(decode)["model"], flags_of(decode)["served-model-name"]) == ("/data/r1", config.model.path)
    assert (prefill.node, decode.node) == ("2", "4")
