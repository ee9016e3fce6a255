"""A FastDeploy worker with no model, for FastDeploy's interpreter.

Its parser, configuration checks, registration, request schema, log files and metrics are FastDeploy's own. It
makes tokens up, sends a request id in place of the KV cache, and leaves behind what a real one does.
"""

import asyncio
import collections
import contextlib
import ctypes
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse
from fastdeploy.config import ModelConfig
from fastdeploy.engine.args_utils import EngineArgs
from fastdeploy.engine.register_manager import RegisterManager
from fastdeploy.entrypoints.openai.protocol import CompletionRequest
from fastdeploy.entrypoints.openai.utils import make_arg_parser
from fastdeploy.metrics.metrics import get_filtered_metrics, main_process_metrics
from fastdeploy.utils import FlexibleArgumentParser, llm_logger
from transformers import AutoTokenizer

TOKEN_S = 0.01
NATURAL_LENGTH = 3
"""Where it stops unless min_tokens holds it."""
ModelConfig.registry = SimpleNamespace(  # the real one imports every model, and the kernels with them
    get_supported_archs=list,
    is_text_generation_model=lambda *_: True,
    inspect_model_cls=lambda *_: (None, None),
    **dict.fromkeys(("is_pooling_model", "is_multimodal_model", "is_reasoning_model"), lambda *_: False),
)
args = make_arg_parser(FlexibleArgumentParser()).parse_args()
config = EngineArgs.from_cli_args(args).create_engine_config()
tokenizer = AutoTokenizer.from_pretrained(args.model)
arrivals = collections.defaultdict(asyncio.Event)


@contextlib.asynccontextmanager
async def lifespan(app):
    async def receive_kv(reader, writer):
        arrivals[(await reader.read()).decode()].set()
        writer.close()

    RegisterManager(config, None, lambda: False).start()
    async with await asyncio.start_server(receive_kv, args.host, config.cache_config.local_pd_comm_port):
        yield


app = FastAPI(lifespan=lifespan)
app.get("/health")(lambda: None)
app.get("/metrics")(lambda: Response(get_filtered_metrics()))
app.get("/config-info")(lambda: Response(json.dumps(config, default=lambda part: getattr(part, "__dict__", None))))


@app.post("/v1/completions")
async def complete(request: CompletionRequest):
    main_process_metrics.requests_number.inc()
    ids = tokenizer.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
    if args.splitwise_role == "prefill":
        peer = request.disaggregate_info
        _, writer = await asyncio.open_connection(peer["decode_ip"], peer["decode_connector_port"])
        writer.write(request.request_id.encode())
        writer.close()
        print(f"sent to {peer['decode_connector_port']} by {peer['transfer_protocol']}")
        return {}
    if args.splitwise_role == "decode":
        await arrivals[request.request_id].wait()
        llm_logger.info(f"D has successfully added prefilled request, {request.request_id}")
    count = min(request.max_tokens, max(request.min_tokens or 0, NATURAL_LENGTH))
    usage = {"prompt_tokens": len(ids), "completion_tokens": count}
    if not request.stream:
        return {"choices": [{"text": " 27", "finish_reason": "length"}], "usage": usage}
    return StreamingResponse(events(count, usage), media_type="text/event-stream")


async def events(count, usage):
    for number in range(1, count + 1):
        await asyncio.sleep(TOKEN_S)
        choice = {"text": " 27" if number == 1 else " and", "finish_reason": "length" if number == count else None}
        yield f"data: {json.dumps({'choices': [choice]})}\n\n"
    yield f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n"


def make_queue(folder, number):
    status = Path(folder).stat()
    key = (status.st_dev & 0xF) << 28 | (status.st_ino & 0xFF) << 20 | number & 0xFFFFF
    print(f"leaves queue {ctypes.CDLL(None).msgget(key, 0o1600)}")


def leave_things():
    port, tp = config.parallel_config.local_engine_worker_queue_port, args.tensor_parallel_size
    make_queue("/dev/shm", port)
    for rank, gpu in enumerate(config.local_device_ids):
        if args.splitwise_role == "prefill":
            make_queue("/opt", port << 4 + args.local_data_parallel_id * tp + rank)
        for name in (f"key_caches_0_rank{rank}.device{gpu}", f"worker_ready_signal.{port}"):
            Path("/dev/shm", name).touch()
            print(f"leaves /dev/shm/{name}")
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)


leave_things()
uvicorn.run(app, host=args.host, port=args.port, log_level="warning")
