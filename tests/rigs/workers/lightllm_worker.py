"""A LightLLM worker with no model, for LightLLM's interpreter.

Its parser, start-up checks, HTTP server, metrics and link to the master are LightLLM's own. What stands in is the
manager behind them: it makes tokens up, and a POST from prefill to decode takes the place of the KV cache.
"""

import argparse
import asyncio
import collections
import pickle
from pathlib import Path

import httpx
import websockets
from hypercorn.asyncio import serve
from hypercorn.config import Config
from lightllm.server import api_http, api_start
from lightllm.server import pd_io_struct as wire
from lightllm.server.api_cli import add_cli_args
from lightllm.server.core.objs import FinishStatus, StartArgs
from lightllm.server.httpserver.pd_loop import pd_handle_loop
from lightllm.server.metrics.metrics import Monitor
from lightllm.server.tokenizer import get_tokenizer
from lightllm.utils import health_check
from lightllm.utils.envs_utils import get_unique_server_name
from lightllm.utils.statics_utils import MovingAverage
from prometheus_client import generate_latest

TOKEN_S = 0.01
arrivals = collections.defaultdict(asyncio.Event)


@api_http.app.post("/kv/{request_id}")
async def receive_kv(request_id: int):
    arrivals[request_id].set()


class Metrics(Monitor):
    async def generate_latest(self):
        return generate_latest(self.registry)


class Manager:
    shm_req_manager = status_link = None

    def __init__(self, args):
        self.args, self.pd_mode = args, wire.NodeRole(args.run_mode)
        self.tokenizer = get_tokenizer(args.model_dir, args.tokenizer_mode)
        self.first_time_costs, self.per_token_costs = MovingAverage(), MovingAverage()
        self.client = httpx.AsyncClient(trust_env=False)

    async def handle_loop(self):
        if self.pd_mode.is_P_or_D():
            await pd_handle_loop(self)

    async def abort(self, request_id):
        return True

    async def generate(
        self, prompt, sampling_params, multimodal_params, request, pd_upload_websocket=None, pd_event=None
    ):
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        request_id, count = max(0, sampling_params.group_request_id), sampling_params.max_new_tokens
        metrics = api_http.g_objs.metric_client
        metrics.counter_inc("lightllm_request_count")
        if self.args.run_mode == "prefill":
            await pd_upload_websocket.send(pickle.dumps((wire.ObjType.PD_UPLOAD_PREFILL_PROMPT_IDS, request_id, ids)))
            await asyncio.wait_for(pd_event.wait(), 180)  # only the timer keeps this task from being collected
            await self.client.post(f"{pd_event.decode_node_info.agent_name}/kv/{request_id}")
            print(f"sent to {pd_event.decode_node_info.agent_name}: {hash(tuple(ids))}")
        elif self.args.run_mode == "decode":
            await self._receive(request_id, len(ids))
        for number in range(1, count + 1):
            await asyncio.sleep(TOKEN_S)
            status = FinishStatus(FinishStatus.FINISHED_LENGTH if number == count else FinishStatus.NO_FINISH)
            facts = {"id": 1, "logprob": 0.0, "count_output_tokens": number, "prompt_tokens": len(ids)}
            yield request_id, " 27" if number == 1 else " and", facts, status
        metrics.histogram_observe("lightllm_cache_length", 0)

    async def _receive(self, request_id, tokens):
        args = self.args
        here = wire.PDDecodeNodeInfo(args.pd_node_id, 0, f"http://{args.host}:{args.port}", b"", 1, b"", request_id, 0)
        if not self.status_link:  # the first requests come one at a time
            self.status_link = await websockets.connect(
                f"ws://{args.pd_master_ip}:{args.pd_master_port}/kv_move_status"
            )
        await self.status_link.send(pickle.dumps(wire.PDUpKVStatus(request_id, 0, pickle.dumps(here))))
        await arrivals[request_id].wait()
        for start in range(0, tokens, args.pd_kv_page_size):
            page = wire.PDChunckedTransTaskRet(request_id, start, min(tokens, start + args.pd_kv_page_size), False)
            api_http.logger.info(f"trans task ret success:{page} cost time: 0.001 s read_page_gpu_time: 0.100 ms")


def main():
    args = StartArgs(**vars(add_cli_args(argparse.ArgumentParser()).parse_args()))
    api_start.process_manager.start_submodule_processes = lambda **_: None  # these would open the GPU
    api_start.auto_configure_allreduce_flags_from_args = lambda _: None
    get_unique_server_name.cache_clear()  # an import has asked for it too early
    api_start._launch_subprocesses(args)
    api_http.HttpServerManager, api_http.MetricClient = Manager, lambda _: Metrics(args)
    health_check.health_check = lambda _: True
    left = Path("/dev/shm", f"{get_unique_server_name()}_req_shm_total")  # as when a worker is killed
    left.touch()
    print(f"leaves {left}")
    config = Config()
    config.bind = [f"{args.host}:{args.port}"]
    asyncio.run(serve(api_http.app, config))


if __name__ == "__main__":
    main()
