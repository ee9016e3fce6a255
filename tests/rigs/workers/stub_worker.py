"""A stand-in for `vllm serve`, for the launcher's tests. It answers any request, and logs what it was started with.

A test's own code runs first, and sees `port`.
"""

import json

from tests.rigs.command import wait_until

_CODE = """
import http.server, json, os, resource, socket, sys, time
host, port = sys.argv[sys.argv.index("--host") + 1], int(sys.argv[sys.argv.index("--port") + 1])
{before}
facts = dict(argv=sys.argv, env=dict(os.environ), node=socket.gethostname())
facts["memlock"] = resource.getrlimit(resource.RLIMIT_MEMLOCK)
print("started", json.dumps(facts))
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.dumps(dict(kv_transfer_params=dict(a=1), choices=[], **globals().get("report", dict()))).encode()
        self.send_response(globals().get("status", lambda: 200)())
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)
    do_POST = do_GET
http.server.HTTPServer.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
http.server.HTTPServer.server_bind = lambda self: self.socket.bind((host, port))
http.server.HTTPServer((host, port), Handler).serve_forever()
"""


def worker_code(before=""):
    return _CODE.format(before=before)


def stub_overrides(machine, code, gpus=4):
    """They launch this code in place of vLLM, on GPUs that do not exist."""
    machine.set_gpus(gpus)
    engine = machine.engine(code, vllm="0.33.0", nixl="1.5")
    return (engine, "engine.check_arguments=false", "model=tiny", "model.dummy_weights=true", "out=run")


def started_with(run, name):
    def logged():
        lines = (run.folder / f"logs/{name}.log").read_text().splitlines()
        return [json.loads(line.removeprefix("started ")) for line in lines if line.startswith("started ")]

    return wait_until(logged)[0]
