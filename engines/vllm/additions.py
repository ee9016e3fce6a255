"""What pdrun adds to a vLLM worker, and why. The sources are vLLM's guides to NIXL and to expert parallelism."""

from engines.flags import TELEMETRY_OFF
from engines.flags.launch import NCCL_IN_A_RACK, Addition
from engines.vllm.limits import CHOOSES_FOR_BLACKWELL, GRAPH_FLAGS, added_all_to_all, token_limit, wider_graphs

CHECKED_SINCE = (0, 31)
"""The oldest release whose source these were compared with. Older ones get only what they need."""

WORKER = (
    Addition("No usage reports leave the machine.", env={"VLLM_NO_USAGE_STATS": "1", **TELEMETRY_OFF}, needed=True),
    Addition(
        "launcher.startup_timeout_s limits the start-up.", env={"VLLM_ENGINE_READY_TIMEOUT_S": 86400}, needed=True
    ),
    Addition(
        "NIXL moves the state of recurrent layers only in this layout.",
        env={"VLLM_SSM_CONV_STATE_LAYOUT": "DS"},
        when=lambda case: case.transfers_over("nixl") and case.serving.model.shape.linear_layers,
        needed=True,
    ),
    Addition(
        "vLLM's own token limit can be too low for max_num_seqs, or for prompts that are not chunked.",
        flags={"max-num-batched-tokens": token_limit},
        when=lambda case: not case.role.max_num_batched_tokens,
        needed=True,
    ),
    Addition(
        "On a CPU, NIXL pins each engine to the last core, where more threads only get in each other's way.",
        env={"OMP_NUM_THREADS": 1, "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
        when=lambda case: not case.on_gpus,
        needed=True,
    ),
    Addition(
        "A CPU worker starts sooner in one interpreter, and without compiling.",
        flags={"enforce-eager": lambda case: case.role.eager is None or None},
        env={"VLLM_ENABLE_V1_MULTIPROCESSING": lambda case: 0 if case.role.gpus_per_worker == 1 else None},
        when=lambda case: not case.on_gpus,
        needed=True,
    ),
    Addition(
        "KV crosses nodes over NVLink. Without this it takes RDMA or TCP.",
        flags={"enable-cumem-allocator": lambda case: case.release < CHOOSES_FOR_BLACKWELL or None},
        env={"UCX_CUDA_IPC_ENABLE_MNNVL": "y"},
        when=lambda case: case.transfers_in_a_rack and case.transfers_over("nixl"),
        since=CHECKED_SINCE,
    ),
    NCCL_IN_A_RACK,
    Addition(
        "Wide EP sends each token only to its experts, with kernels that suit the role. The default gathers them all.",
        flags={"all2all-backend": added_all_to_all},
        since=CHECKED_SINCE,
    ),
    Addition(
        "CUDA graphs cover a full decode batch. Larger steps than they cover run without one.",
        flags={"max-cudagraph-capture-size": wider_graphs},
        unless=GRAPH_FLAGS,
        since=CHECKED_SINCE,
    ),
)

SERVER = (
    Addition(
        "Logging each request takes time from the API server.", flags={"disable-uvicorn-access-log": True}, needed=True
    ),
    Addition(
        "Idle connections stay open longer than a router keeps them.",
        env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": 600},
        needed=True,
    ),
    Addition(
        "engine.flush_cache needs a route that only this opens.",
        env={"VLLM_SERVER_DEV_MODE": 1},
        when=lambda case: case.serving.engine.flush_cache,
        needed=True,
    ),
)
"""For vLLM's own API server, which Dynamo does not run."""
