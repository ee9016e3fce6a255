"""pdrun import, on recipes of our own."""

import json
from pathlib import Path

import pytest
import yaml

from engines.problems import BadInput
from orchestrator.commands.import_recipes import import_recipes, read_experiments
from orchestrator.recipes.shell import find_command, read_flags
from tests.rigs.command import ROOT
from tests.rigs.planning import flag, job_for, refusal_for

RECIPES = ROOT / "tests/data/recipes"
TINY, WIDE, GRAPH = (RECIPES / f"{name}.yaml" for name in ("tiny-vllm", "wide-trtllm", "graph-sglang"))


def changed(recipe, old, new):
    text = recipe.read_text()
    assert old in text
    Path("recipe.yaml").write_text(text.replace(old, new))
    return Path("recipe.yaml")


def imported(recipe, name, *overrides):
    assert import_recipes([str(recipe)], None) == 0
    job = job_for(f"experiment={name} dry_run=true", *overrides)
    return job, {process.name: process for process in job.plan().processes}


def test_each_variant_is_a_file_that_takes_overrides(capsys):
    job, processes = imported(WIDE, "r1_wide_1", "topology.decode.max_num_seqs=8", "workload.isl=1000")
    assert sorted(path.stem for path in Path("conf/experiment").iterdir()) == ["r1_plain", "r1_wide_0", "r1_wide_1"]
    assert (job.config.topology.label, job.config.model.path) == ("2p-dp4-ep4_1d-dp32-ep32", "nvidia/DeepSeek-R1-NVFP4")
    decode = yaml.safe_load(processes["decode-0"].files["engine.yaml"])
    assert (decode["max_batch_size"], decode["cuda_graph_config"]) == (8, {"batch_sizes": [1, 2, 4]})
    assert (processes["prefill-1"].env["CUDA_VERSION"], len(job.plan().routers)) == ("12.10", 9)
    lengths = job.config.workload.input_length
    assert (lengths.low, lengths.high, job.config.launcher.time_min) == (800, 1000, 240)
    assert "speculative_config" not in Path("conf/experiment/r1_plain.yaml").read_text()
    assert "setup_script: pdrun runs nothing" in capsys.readouterr().out

    baseline = job_for("experiment=r1_plain dry_run=true topology=2agg-dp8-ep8")
    assert (baseline.config.topology.gpus, baseline.config.model.kv_dtype) == (16, "fp8")
    assert refusal_for("experiment=r1_plain").problems[0].key == "launcher.container"


def test_a_graph_is_read_with_its_script_its_variables_and_its_config_maps(capsys):
    job, processes = imported(GRAPH, "qwen-h200")
    prefill, decode = processes["prefill-2"], processes["decode-0"]
    assert (job.config.topology.label, job.config.hardware.name, job.config.engine.version) == (
        "3p_1d-tp2",
        "h200",
        "1.3.0",
    )
    assert (flag(decode, "--mem-fraction-static"), flag(decode, "--model-path")) == ("0.75", "Qwen/Qwen3-32B-FP8")
    assert (prefill.env["UCX_TLS"], "UCX_NET_DEVICES" in prefill.env) == ("rc,cuda_copy", False)
    assert int(json.loads(flag(prefill, "--kv-events-config"))["endpoint"].rpartition(":")[2]) in prefill.ports
    assert flag(processes["router-1"], "--router-mode") == "kv"
    said = capsys.readouterr().out
    assert all(name in said for name in ("UCX_NET_DEVICES", "HF_TOKEN", "ulimit", "port:"))


def test_a_model_alias_that_is_not_clear_plans_and_a_real_run_says_what_to_set():
    job, _ = imported(changed(WIDE, "path: dsr1", "path: our-model"), "r1_plain")
    assert job.config.topology.gpus == 16
    assert "model.path" in [
        problem.key for problem in refusal_for("experiment=r1_plain launcher.container=a/b").problems
    ]


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("path: dsr1-fp8, precision: fp4", ["/model: deepseek_r1"]),
        ("path: /lustre/models/GLM-5.1-FP8, precision: fp8", ["/model: glm51"]),
        ("path: kimik2.5-fp4", ["/model: kimi_k25", "quantization: nvfp4"]),
        ("path: nvidia/Qwen3.5-397B-A17B-NVFP4-V2", ["/model: qwen397b", "nvfp4: nvidia/Qwen3.5-397B-A17B-NVFP4-V2"]),
        ("path: 'hf:someone/New-Model'", ["path: someone/New-Model"]),
        ("path: qwen3.5-fp8", ["path: <qwen3.5-fp8>"]),
    ],
)
def test_a_name_maps_to_a_preset_only_where_that_is_clear(model, wanted):
    first, *_ = read_experiments([changed(WIDE, "path: dsr1, container: dynamo-trtllm, precision: fp4", model)])
    assert [text for text in wanted if text not in first.body] == []
    assert ("quantization" in first.body) == any("nvfp4" in text for text in wanted)


def test_shell_text_stays_text_and_secrets_stay_out(tmp_path, capsys):
    texts = [
        "$(touch run) `touch run`; ${HOME}",
        "${oc.env:HOME} \\${x} \\\\${y",
        "a\n# @package b\n'\"",
        "1e3",
        "null",
    ]
    env = "".join(f"\n    V{index}: {json.dumps(text)}" for index, text in enumerate(texts))
    recipe = changed(TINY, "&env", f"&env{env}\n    HF_TOKEN: hf_abcdefgh")
    text = (
        recipe.read_text().replace("tiny-1p1d", '"../$(touch run)"').replace("max-num-seqs: 4", "chat-template: ${a}")
    )
    recipe.write_text(text + '"new\\nkey: \\e[2J": 1\n')
    _, processes = imported(recipe, "touch-run")
    assert [processes["prefill-0"].env[f"V{index}"] for index in range(len(texts))] == texts
    assert flag(processes["prefill-0"], "--chat-template") == "${a}"
    said = capsys.readouterr().out + Path("conf/experiment/touch-run.yaml").read_text()
    assert ("HF_TOKEN" in said, "hf_abcdefgh" in said, "\x1b" in said, Path("run").exists()) == (
        True,
        False,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (
            'a=(--x 1\n --y "two words")\necho python3 -m dynamo.vllm\npython3 -m dynamo.vllm "${a[@]}"',
            {"x": 1, "y": "two words"},
        ),
        ("python -m dynamo.vllm --x ${N:-4} --y $MORE --z '$MORE' # --no", {"x": 4, "y": [1, 2], "z": "$MORE"}),
        ('ulimit -l 1 && exec python3 -m dynamo.vllm --x "$(id -u)" --y=-1 & wait', {"x": "$(id -u)", "y": -1}),
        (
            "if true; then\n  N=1\nfi\npython3 -m dynamo.vllm --x $N -tp 0.90 --on",
            {"x": "$N", "tp": "0.90", "on": True},
        ),
    ],
)
def test_a_script_is_read_as_a_shell_would_split_it(script, flags):
    assert read_flags(find_command(["sh", "-c", script], {"MORE": "1 2"}).words) == flags


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 8}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("recipe", "old", "new", "key"),
    [
        (TINY, "decode_workers: 1", "decode_workers: many", "resources.decode_workers"),
        (TINY, "  decode_workers: 1\n", "", "resources.decode_workers"),
        (TINY, "type: vllm", "type: tgi", "backend.type"),
        (TINY, "max-num-seqs: 8", "max-num-seqs: [8]", "backend.vllm_config.decode"),
        (TINY, 'concurrencies: "2"', "concurrencies: 2xx", "benchmark.concurrencies"),
        (TINY, "decode_environment: *env", "decode_environment: [A=1]", "backend.decode_environment"),
        (TINY, "  isl: 160", "\tisl: 160", "line 45"),
        (TINY, "name: tiny-1p1d", "name: !!python/object/apply:os.system [touch run]", "line 2"),
        (TINY, "name: tiny-1p1d", BOMB, "line 2"),
        (TINY, "name: tiny-1p1d", "a: &a [*a]", "line 2"),
        (TINY, "name: tiny-1p1d", "kind: Deployment", "kind"),
        (WIDE, "schema: 2", "schema: 3", "schema"),
        (WIDE, "nodes: [4, 8]", "nodes: [4, 8, 9]", "zip_override_wide.roles.decode.args.tensor_parallel_size"),
        (WIDE, "override_plain", "overide_plain", "overide_plain"),
        (GRAPH, "v1beta1", "v9", "apiVersion"),
        (GRAPH, "{name: flags}}]", "{name: other}}]", "spec.components[2].podTemplate.spec.containers[0].args"),
    ],
)
def test_a_damaged_recipe_is_refused_with_its_file_and_key(recipe, old, new, key):
    with pytest.raises(BadInput) as refusal:
        import_recipes([str(TINY), str(changed(recipe, old, new))], None)
    (problem,) = refusal.value.problems
    assert (problem.key.startswith("recipe.yaml"), problem.key.endswith(key), Path("conf").exists()) == (
        True,
        True,
        False,
    ), problem


def test_an_edited_file_is_never_replaced():
    file = Path("conf/experiment/tiny-1p1d.yaml")
    for users in ("2", "7"):
        import_recipes([str(changed(TINY, 'concurrencies: "2"', f"concurrencies: {users}"))], None)
    assert (list(file.parent.iterdir()), "[7]" in file.read_text()) == ([file], True)
    file.write_text(edited := file.read_text().replace("[7]", "[9]"))
    import_recipes(["recipe.yaml"], None)
    assert (file.read_text(), file.with_stem("tiny-1p1d-2").exists()) == (edited, True)
