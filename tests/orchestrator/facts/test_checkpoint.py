"""What is made of a checkpoint's files."""

import csv
import json
import tarfile
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from engines.hardware import Hardware
from engines.hf_config import read_shape, read_storage
from engines.memory import memory_budget, with_engine_kv_dtype
from engines.model import Model
from engines.problems import BadInput
from engines.topology import Role, Topology
from orchestrator.facts import hub
from orchestrator.facts.checkpoint import resolve_model
from orchestrator.facts.presets import shipped_presets
from orchestrator.preflight.doubts import judge
from orchestrator.preflight.fit import fit_problems
from tests.rigs.checkpoints import HYBRID, PLAIN, checkpoint
from tests.rigs.command import ROOT

DATA = ROOT.parent / "shared/data"


def resolved(config, **files):
    return resolve_model(Model(path=checkpoint(config, **files)), 1000)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    if not (DATA / "model_configs.tsv").exists():
        pytest.skip("the published configs are in ../shared/data")
    folder = tmp_path_factory.mktemp("published")
    with tarfile.open(DATA / "model_configs.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    rows = csv.DictReader((DATA / "model_configs.tsv").read_text().splitlines(), delimiter="\t")
    return [(row, resolve_model(Model(path=str(folder / "model_configs" / row["folder"])), 1000)) for row in rows]


def test_published_configs_are_read_within_a_tenth_or_called_guesses(published):
    known = [(row, model) for row, model in published if model.known]
    assert len(known) >= 80
    for row, model in known:
        size = model.size()
        assert size["kv_bytes_per_token"] == pytest.approx(int(row["kv_bytes_per_token"]), rel=0.01), row["folder"]
        assert not row["params_b"] or size["params"] == pytest.approx(1e9 * float(row["params_b"]), rel=0.1), row
        assert row["weight_format"].split()[0] in model.quantization, row["folder"]
        assert (model.cache_dtype == "fp8") == bool(row["fp8_kv_declared_in"]), row["folder"]


def test_of_the_published_configs_only_those_too_large_for_eight_h200_are_refused(published):
    h200, topology = Hardware(memory_gib=139.8), Topology(agg=Role(workers=1, tp=8, gpu_memory_utilization=None))
    for row, model in published:
        refusals, _ = judge(fit_problems(model, h200, topology, None), force=False)
        assert bool(refusals) == (model.known and "rightly" in row["dry_run_at_660a841"]), row["folder"]


def test_a_preset_is_its_published_config(published):
    read = {row["folder"].replace("--", "/"): model for row, model in published}
    pairs = [(path, read[path]) for preset in shipped_presets() for path in preset.checkpoints.values() if path in read]
    assert len(pairs) > 35
    for path, model in pairs:
        preset = resolve_model(Model(path=path), 1000)
        assert preset.size() == pytest.approx(model.size(), rel=0.01), path
        assert (preset.cache_dtype, preset.fp8_block) == (model.cache_dtype, model.fp8_block), path


def test_a_hybrid_model_has_kv_and_experts_only_where_its_pattern_says():
    model = resolved(HYBRID, total_size=59_748_515_840)
    assert (model.shape.full_layers, model.shape.linear_layers, model.shape.moe_layers) == (6, 18, 24)
    assert model.size_correction == pytest.approx(1, abs=0.01)
    assert model.size() | {"params": 0} == {
        "params": 0,
        "weight_bytes": 59_748_515_840,
        "kv_bytes_per_token": 6 * 2 * 2 * 128 * 2,
        "known": True,
    }


@pytest.mark.parametrize(
    ("keys", "full", "moe"),
    [
        ({"attn_layer_period": 8, "attn_layer_offset": 4, "expert_layer_period": 2, "expert_layer_offset": 1}, 4, 16),
        ({"full_attention_interval": 4, "mlp_only_layers": [0, 1]}, 8, 30),
        ({"sliding_window": 512, "sliding_window_pattern": "LLLG", "moe_layer_freq": [0] * 3 + [1] * 29}, 8, 29),
        ({"attn_type_list": [0, 0, 0, 1] * 8, "moe_layers_enum": "4,5,6"}, 8, 3),
    ],
)
def test_layers_are_told_apart_under_any_publishers_names_and_nesting(keys, full, moe):
    shape = read_shape({"llm_config": PLAIN | keys | {"num_experts": 8}})
    assert (shape.full_layers, shape.moe_layers) == (full, moe)


@pytest.mark.parametrize(
    ("quantization", "main", "attention"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4", "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8", "int8"),
        ({"quant_method": "w4afp8"}, "int4", "int4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", "int4"),
        ({"quant_algo": "NVFP4", "ignore": ["*.self_attn*"]}, "nvfp4", "bf16"),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn*"]}, "nvfp4", "nvfp4"),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}},
            *["mxfp4"] * 2,
        ),
        ({"quant_method": "trellis"}, "unknown", "unknown"),
    ],
)
def test_each_part_has_its_own_format(quantization, main, attention):
    found, stored = read_storage({"text_config": PLAIN | {"quantization_config": quantization}})
    assert (found, stored.attention) == (main, attention)


@pytest.mark.parametrize(
    ("keys", "files", "words"),
    [
        ({"model_type": "made_up"}, {}, "architecture 'made_up'"),
        ({"layer_types": ["psychic"] * 32}, {}, "unknown kind"),
        ({"quantization_config": {"quant_method": "trellis"}}, {}, "its quantization"),
        ({"num_experts": 64}, {}, "model.shape.experts_per_token=8"),
        ({"num_hidden_layers": "many"}, {}, "model.shape.layers=32"),
        ({}, {"total_size": 4 * 2**30}, "its weights are 4.0 GiB"),
    ],
)
def test_what_is_not_understood_is_a_guess_that_says_why(keys, files, words):
    model = resolved(PLAIN | keys, **files)
    assert not model.size()["known"]
    assert words in " ".join(model.stored.guesses)


def test_the_files_tell_the_size_before_the_index_does_and_a_copy_counts_once():
    shards = {"model-1.safetensors": 8 * 10**9, "model-2.safetensors": 8 * 10**9, "consolidated.safetensors": 10**10}
    assert resolved(PLAIN, total_size=10**12, files=shards).stored.bytes == 16 * 10**9


def test_the_index_of_a_16_bit_original_and_float32_files_do_not_double_the_size():
    assert resolved(PLAIN | {"quantization_config": {"quant_method": "fp8"}}, total_size=16 * 10**9).known
    assert resolved(PLAIN | {"torch_dtype": "float32"}, total_size=32 * 10**9).stored.bytes == 16 * 10**9


def test_a_saved_model_resolves_to_itself_until_its_path_changes():
    model = resolved(HYBRID, total_size=10**10)
    assert asdict(resolve_model(model, 1000)) == asdict(model)
    other = resolve_model(replace(model, path=checkpoint(PLAIN, name="other")), 1000)
    assert (other.name, other.shape.experts, other.known, other.stored.bytes) == ("other", 0, True, None)


def test_sparse_attention_keeps_fp8_kv_on_blackwell():
    glm = resolve_model(Model(path="zai-org/GLM-5-FP8"), 1000)
    sizes = [with_engine_kv_dtype(glm, Hardware(capability=c)).kv_bytes_per_token(1) for c in (9.0, 10.3)]
    assert sizes == [89856, 89856 / 2]


@pytest.mark.parametrize("text", ["{}", "[1]", "{", json.dumps(PLAIN | {"num_attention_heads": 10**9})])
def test_a_config_that_describes_no_model_is_refused(text):
    Path("config.json").write_text(text)
    with pytest.raises(BadInput):
        resolve_model(Model(path="."), 1000, "dry run")


def test_an_unreachable_hub_stops_a_run_but_not_a_dry_run(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert "stand-in" in resolve_model(Model(path="a/b"), 1000, "dry run").stored.guesses[0]
    with pytest.raises(hub.Unreachable):
        resolve_model(Model(path="a/b"), 1000)


def test_each_engines_memory_share_gives_the_pool_that_it_means():
    model, gpu = resolved(PLAIN), Hardware(memory_gib=80)
    unset, static, free = (
        memory_budget(model, gpu, Role(**{"gpu_memory_utilization": None} | share))
        for share in ({}, {"static_memory_fraction": 0.5}, {"free_memory_fraction": 0.5})
    )
    total, taken = 80 * 2**30, unset.weights + unset.activations
    pools = [0.92 * total - taken, 0.5 * total - unset.weights, 0.5 * (total - taken)]
    assert [each.kv_tokens for each in (unset, static, free)] == pytest.approx([pool / 131072 for pool in pools], abs=1)
