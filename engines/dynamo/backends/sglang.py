"""SGLang under Dynamo."""

from collections.abc import Iterator
from dataclasses import replace

from engines.adapter import EngineSettings, Needs, Serving
from engines.dynamo import releases
from engines.dynamo.backends.base import EVENTS, Wrapper
from engines.problems import Problem
from engines.process import Network, Process, Worker
from engines.sglang import rules
from engines.sglang.adapter import Sglang
from engines.sglang.dialect import SGLANG
from engines.sglang.worker import SHM_PATTERNS, launches


class SglangBackend(Wrapper):
    wraps = Sglang
    dialect = replace(SGLANG, completed=(*SGLANG.completed, EVENTS))
    # Dynamo's own parse_args would download the model. These are its parsers, in its order.
    parser = """
import argparse
from dynamo.sglang import args as theirs
own, engine = argparse.ArgumentParser(), argparse.ArgumentParser()
theirs.ServerArgs.add_cli_args(engine)
for options in getattr(theirs, "DYNAMO_ARGS", {}).values():  # before 1.0
    own.add_argument(*options["flags"], **({"action": options["action"]} if "action" in options else {}))
for group in ("DynamoRuntimeArgGroup", "DynamoSGLangArgGroup"):
    if hasattr(theirs, group):
        getattr(theirs, group)().add_arguments(own)
getattr(theirs, "add_sglang_cli_compat", id)(engine)

def parse_worker(argv):
    rest = own.parse_known_args(argv)[1]
    return engine.parse_args(getattr(theirs, "parse_worker_router_config", lambda rest: (None, rest))(rest)[1])
"""

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.profile_paths = self._profile_paths()
        self.flush_path = "/engine/flush_cache" if self.release.has(releases.SGLANG_ROUTES) else None

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs(("sglang", *rules.PACKAGES), watched_env=rules.WATCHED_ENV)

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        for launch in launches(self.serving, worker, network):
            launch.dialect = self.dialect
            launch.flags["engine-route"] = "flush_cache:tm" if self.serving.engine.flush_cache else None
            if (events := self._own_events(launch)) is not None:  # each DP rank adds its number in the whole worker
                launch.flags[EVENTS] = events | {"endpoint": f"tcp://*:{launch.take(network, worker.settings.dp)}"}
            # The other nodes take no requests, but each has the metrics of its own ranks.
            health = "/health" if launch.serves else "/metrics" * self.release.has(releases.ROLE_FLAG)
            yield launch.process(program, "", health_path=health, shm_patterns=SHM_PATTERNS)

    def problems(self) -> Iterator[Problem]:
        return rules.worker_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        yield from self._unpinned("sglang", "SGLang")
        yield from rules.worker_warnings(self.serving)
