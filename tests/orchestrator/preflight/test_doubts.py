"""Only what is certain to fail is refused."""

from pathlib import Path

from orchestrator.preflight.doubts import FORCE_HINT
from tests.orchestrator.preflight.test_prediction import predicted
from tests.rigs.checkpoints import PLAIN, checkpoint
from tests.rigs.planning import VLLM_DRY_RUN, job_for, refusal_for


def test_force_turns_an_estimates_refusal_into_a_warning_but_not_a_certainty():
    line = f"{VLLM_DRY_RUN} topology=agg model=llama70b"
    assert FORCE_HINT in str(refusal_for(line))
    assert (
        "force=true overrode a refusal. topology.agg: llama70b does not fit" in job_for(line, "force=true").warnings[0]
    )
    assert "needs 9 GPUs" in str(refusal_for(line, "force=true", "topology.agg.workers=9"))


def test_a_forced_prediction_has_room_for_its_requests():
    job = predicted("topology=agg model=llama70b force=true")
    assert job.engine.serving.topology.agg.kv_tokens > job.config.model.max_len


def test_an_estimate_too_close_to_call_only_warns():
    job = job_for(f"{VLLM_DRY_RUN} topology=agg model=llama70b_fp8 topology.agg.gpu_memory_utilization=0.9")
    assert "by pdrun's estimate" in job.warnings[0]
    assert not job_for(f"{VLLM_DRY_RUN} topology=agg model=llama70b_fp8").warnings


def test_a_made_up_architecture_plans_with_a_warning_unless_its_files_are_too_large():
    config = PLAIN | {"model_type": "made_up", "num_hidden_layers": 900}
    job = job_for(VLLM_DRY_RUN, "topology=agg-tp3", f"model.path={checkpoint(config)}")
    assert any("is a guess" in warning for warning in job.warnings)
    assert "does not fit" in str(refusal_for(VLLM_DRY_RUN, f"model.path={checkpoint(config, total_size=4 * 10**11)}"))


def test_typed_sizes_win_over_the_config_even_where_they_equal_the_default_presets():
    path = checkpoint(PLAIN | {"num_hidden_layers": 8, "tie_word_embeddings": True, "hidden_size": 1024})
    typed = "model.shape.layers=32 model.shape.context=65536 model.shape.tied_embeddings=false"
    shape = job_for(typed, f"model.path={path}").config.model.shape
    assert (shape.layers, shape.context, shape.tied_embeddings, shape.hidden) == (32, 65536, False, 1024)


def test_a_preset_stands_in_for_a_folder_of_another_machine_only_in_a_dry_run():
    line = "hardware=h200 model=qwen32b model.path=/elsewhere/qwen"
    job = job_for(line, "engine=vllm", "dry_run=true")
    assert (job.config.model.shape.layers, job.config.model.known) == (64, False)
    assert "cannot read" in str(refusal_for(line))


def test_a_recipes_placeholders_plan_and_do_not_run():
    line = "engine=vllm hardware=h100 topology=agg-dp8-ep8 model.path=<dsr1> launcher.container=<image>"
    assert sum("recipe's alias" in warning for warning in job_for(line, "dry_run=true").warnings) == 2
    assert [problem.key for problem in refusal_for(line).problems] == ["model.path", "launcher.container"]


def test_remote_code_is_asked_for_before_the_download_and_never_turned_on(machine):
    machine.set_gpus(8, "NVIDIA H200", 143771)
    line = "model=kimi_k25 topology=agg-tp8"
    assert refusal_for(line, machine.engine(vllm="0.33.0")).problems[0].key == "model.trust_remote_code"
    job = job_for(line, "dry_run=true")
    assert "model.trust_remote_code=true" in job.warnings[0]
    assert "--trust-remote-code" not in job.plan().workers[0].argv


def test_a_checkpoints_own_kv_type_is_announced():
    job = job_for("hardware=b200 topology=agg-tp2 model=qwen397b model.quantization=nvfp4")
    assert job.config.model.kv_bytes_per_token(1) == 30720 / 2
    assert "taken for fp8" in job.warnings[0]


def test_requests_beyond_the_context_are_counted():
    rows = [f"2024-01-01 00:00:0{second},{tokens},9" for second, tokens in enumerate([9, 9000, 9, 9500])]
    Path("t.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    said = str(refusal_for("model=tiny workload.trace=t.csv"))
    assert "2 of 4 requests (50.0%)" in said and "rope scaling" in said


def test_a_path_that_exists_only_through_a_mount_is_read_behind_it_and_passed_as_written():
    mount = f"launcher.mounts=[{Path(checkpoint(PLAIN)).parent}:/models]"
    job = job_for(VLLM_DRY_RUN, "launcher.container=image", mount, "model.path=/models/model")
    assert job.config.model.known and "/models/model" in job.plan().workers[0].argv


def test_an_engines_rule_does_not_refuse_a_format_that_pdrun_only_guessed():
    path = checkpoint(PLAIN | {"quantization_config": {"quant_method": "trellis"}})
    job = job_for("engine=lightllm hardware=h100 dry_run=true", f"model.path={path}")
    assert any(warning.startswith("model.quantization") for warning in job.warnings)


def test_sglangs_prefill_needs_room_for_a_prompt_and_not_for_its_reply():
    line = "engine=sglang hardware=h100 dry_run=true workload.isl=1024 workload.osl=8192"
    assert job_for(line, "topology.prefill.kv_tokens=2048").config.topology.prefill.kv_tokens == 2048
    assert "cannot hold one request of 1,025" in str(refusal_for(line, "topology.prefill.kv_tokens=1000"))
    assert "cannot hold one request of 9,216" in str(refusal_for(line, "topology.decode.kv_tokens=2048"))


def test_tensorrt_llm_lowers_a_context_that_is_too_long_but_cannot_serve_such_a_request():
    line = "engine=trtllm hardware=h100 dry_run=true model.max_len=140000"
    assert any("The engine lowers it" in warning for warning in job_for(line).warnings)
    assert "more than the context of llama8b" in str(refusal_for(line, "workload.isl=135000"))
