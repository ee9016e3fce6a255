"""An engine whose workers are real MPI ranks. Rank 0 serves what every rank told it of itself."""

from engines.adapter import Engine, Needs
from engines.flags import gpu_env
from engines.process import base_url
from engines.proxy.launch import pinned_routes, proxy_process

PYTHON = "/usr/bin/python3"
NO_MPI = "needs Open MPI: apt-get install --no-install-recommends openmpi-bin libpmix-dev python3-mpi4py"
_CODE = """
import http.server, json, os, socket, sys, time
from mpi4py import MPI
own = dict(rank=MPI.COMM_WORLD.rank, node=socket.gethostname(), gpus=os.environ["CUDA_VISIBLE_DEVICES"])
ranks = MPI.COMM_WORLD.gather(own | dict(pid=os.getpid(), contained=os.path.isdir("/inside-the-image")))
while own["rank"]:
    time.sleep(60)
print("started", json.dumps(ranks), flush=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.send_header("content-length", 2)
        self.end_headers()
        self.wfile.write(b"{}")
    do_POST = do_GET
http.server.HTTPServer.server_bind = lambda self: self.socket.bind((sys.argv[1], int(sys.argv[2])))
http.server.HTTPServer(("", 0), Handler).serve_forever()
"""
OVERRIDES = ("engine=sim", f"engine._target_={__name__}.Ranks", "out=run")
# The rig's nodes share /dev/shm and have no fast network, so the ranks are kept to TCP.
ENV = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_pml": "ob1"}


class Ranks(Engine):
    @classmethod
    def needs(cls, settings):
        return Needs(simulated=True, model_files="none")

    def problems(self):
        yield from ()

    def processes(self, workers, network):
        shares = [share for worker in workers for share in self._shares(worker, network)]
        return [*shares, proxy_process([share for share in shares if share.url], network, self.serving.engine.routing)]

    def probe_routes(self, workers):
        return pinned_routes(workers)

    def _shares(self, worker, network):
        host, ports = network.http_host(worker.node), network.take(worker.node, 1)
        argv = (PYTHON, "-c", _CODE, host, str(ports[0]))
        for rank, share in enumerate(worker.shares):
            url = "" if rank else base_url(host, ports[0])
            yield worker.process(url, () if rank else ports, argv, gpu_env(share.gpus), rank, mpi=True)
