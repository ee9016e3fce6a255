"""What pdrun adds to an SGLang worker, and why. The sources are its guide to disaggregation and published recipes."""

from engines.flags import TELEMETRY_OFF
from engines.flags.launch import NCCL_IN_A_RACK, Addition, Case
from engines.memory import memory_fraction
from engines.sglang import limits
from engines.sglang.dialect import OLDEST
from engines.sglang.limits import ranks

OWN_DISPATCH_TOKENS = 128


def _running_requests(case: Case) -> int | None:
    return (each := limits.added_running_limit(case)) and each * ranks(case)


def _chunk(case: Case) -> int | None:
    return (each := limits.added_chunk(case)) and each * ranks(case)


def _outgrows_deepep(case: Case) -> bool:
    return (
        limits.uses_deepep(case) and OWN_DISPATCH_TOKENS < limits.dispatch_tokens(case) <= limits.MOST_DISPATCH_TOKENS
    )


def _leaves_no_room(case: Case) -> bool:
    if not case.on_gpus or case.role.gpu_memory_utilization or case.role.static_memory_fraction:
        return False
    ours = limits.fraction_within(case, memory_fraction(case.role))
    return limits.holds_a_request(case, ours) and not limits.holds_a_request(case, limits.own_fraction(case))


WORKER = (
    Addition("No usage reports leave the machine.", env=TELEMETRY_OFF, needed=True),
    Addition("The audits read these.", flags={"enable-metrics": True, "enable-cache-report": True}, needed=True),
    Addition("Runs that are compared draw the same random numbers.", flags={"random-seed": 0}, needed=True),
    Addition(
        "A health check would take a second, and run a token in the middle of the measurement.",
        env={"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": 0},
        needed=True,
    ),
    Addition(
        "Idle connections stay open longer than a router keeps them.",
        env={"SGLANG_TIMEOUT_KEEP_ALIVE": 600},
        needed=True,
    ),
    Addition(
        "Decode sends prefill's token at once, as before 1.0. Otherwise a decode step moves from TPOT into TTFT.",
        flags={"disaggregation-decode-first-token-stream": "admission"},
        when=lambda case: case.name == "decode",
        since=(1, 0),
        needed=True,
    ),
    Addition(
        "On a CPU, SGLang runs in plain torch on one thread, and keeps its gauges fresh.",
        flags={
            "attention-backend": "torch_native",  # the default needs Intel AMX
            "grammar-backend": "none",
            "disable-overlap-schedule": True,
            "sleep-on-idle": True,
            "decode-log-interval": 1,
            # The default pins memory through CUDA.
            "disaggregation-decode-retraction-backup": lambda case: "cpu_tensor" if case.name == "decode" else None,
        },
        env={"OMP_NUM_THREADS": 1, "TORCHDYNAMO_DISABLE": 1},
        when=lambda case: not case.on_gpus,
        needed=True,
    ),
    Addition(
        "With unequal tp, KV is gathered and sent whole, and not in a piece for each token and head. "
        "Decode takes 4 GiB of each GPU for it.",
        env={limits.STAGING: 1},
        when=limits.stages,
        needed=True,  # stages() heeds engine.tuning, except that a role follows the other's own choice
    ),
    Addition(
        "KV crosses nodes over NVLink. Without this it takes RDMA or TCP.",
        env={"SGLANG_MOONCAKE_CUSTOM_MEM_POOL": "NVLINK", "MC_FORCE_MNNVL": 1},
        when=lambda case: case.transfers_in_a_rack and case.transfers_over("mooncake"),
        since=OLDEST,
    ),
    Addition(
        "UCX may use NVLink between nodes.",
        env={"UCX_CUDA_IPC_ENABLE_MNNVL": "y"},
        when=lambda case: case.transfers_in_a_rack and case.transfers_over("nixl"),
        since=OLDEST,
    ),
    NCCL_IN_A_RACK,
    Addition(
        "Wide EP sends each token only to its experts, with kernels that suit the role. The default gathers them all.",
        flags={
            "moe-a2a-backend": "deepep",
            "deepep-mode": lambda case: {"prefill": "normal", "decode": "low_latency"}.get(case.name),
            "moe-dense-tp-size": 1,
            "enable-dp-lm-head": True,
        },
        when=limits.takes_deepep,
    ),
    Addition(
        "NVFP4 experts take DeepEP's batches through these kernels, which must be told the format.",
        flags={"moe-runner-backend": "flashinfer_cutedsl", "quantization": "modelopt_fp4"},
        env={"SGLANG_MOE_NVFP4_DISPATCH": 1},
        when=lambda case: limits.takes_deepep(case) and case.serving.model.quantization == "nvfp4",
    ),
    Addition(
        "DeepEP's buffers hold a full decode batch.",
        env={"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": lambda case: -(-limits.dispatch_tokens(case) // 8) * 8},
        when=_outgrows_deepep,
        since=OLDEST,
    ),
    Addition(
        "Under attention DP, CUDA graphs take memory for the batches of all ranks, so these are bounded. "
        "max_num_seqs sets the bound of one rank.",
        flags={"max-running-requests": _running_requests},
        when=limits.is_bounded_by_graphs,
    ),
    Addition(
        "When it speculates, SGLang would run at most 48 requests on a whole worker.",
        flags={"max-running-requests": _running_requests},
        when=lambda case: not limits.is_bounded_by_graphs(case),
    ),
    Addition(
        "CUDA graphs cover a full decode batch. Larger steps than they cover run without one.",
        flags={"cuda-graph-max-bs-decode": limits.added_graph_batch},
    ),
    Addition(
        "SGLang divides its own chunk among the DP ranks. This one is as large as their memory allows.",
        flags={"chunked-prefill-size": _chunk},
    ),
    Addition(
        "Prefill's DP ranks take prompts in turn. They would go by a number that this router draws at random.",
        flags={"load-balance-method": "round_robin"},
        when=lambda case: case.name == "prefill" and case.role.dp > 1 and case.serving.engine.router == "native",
        since=OLDEST,
    ),
    Addition(
        "For batches of this size, SGLang's own formula would leave no room for the weights and a request's KV.",
        flags={"mem-fraction-static": lambda case: limits.fraction_within(case, memory_fraction(case.role))},
        when=_leaves_no_room,
        since=OLDEST,
    ),
)

SERVER = (
    Addition("Logging each request takes time from the server.", flags={"log-level-http": "warning"}, needed=True),
    Addition(
        "Otherwise each event of /generate repeats all the output before it.",
        flags={"incremental-streaming-output": True},
        needed=True,
    ),
)
"""For SGLang's own HTTP server, which Dynamo does not run."""
