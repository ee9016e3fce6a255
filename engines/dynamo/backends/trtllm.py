"""TensorRT-LLM under Dynamo: each rank is an MPI task, and the first runs Dynamo's worker."""

from collections.abc import Iterator
from dataclasses import replace

import yaml

from engines.adapter import EngineSettings, Needs, Serving
from engines.dynamo import releases
from engines.dynamo.backends.base import WHY_EVENTS, Backend
from engines.dynamo.frontend import routes_by_events
from engines.flags.dialect import lookup
from engines.flags.launch import Addition, Launch
from engines.problems import Problem
from engines.process import Network, Process, Worker, file_path
from engines.stack import STACKS, Timing
from engines.topology import Role
from engines.trtllm import metrics, rules
from engines.trtllm.dialect import NUMACTL, TRTLLM
from engines.trtllm.worker import BALANCE, BALANCING, LAUNCHER, case_of, graph_batch, launches

PACKAGE = "tensorrt_llm"
SETTINGS_FILE = "engine.yaml"
PUBLISH_BOTH = "publish-events-and-metrics"
PUBLISH_FLAGS = (PUBLISH_BOTH, "publish-metrics", "publish-kv-events")
WHY_METRICS = "Decode's count of transfers is the proof that KV was moved."


class TrtllmBackend(Backend):
    dialect = TRTLLM
    gauges, kv_usage = metrics.GAUGES, metrics.KV_USAGE
    stack = STACKS["trtllm"]
    symptoms = rules.SYMPTOMS
    # The parser wants only four defaults of the engine, whose import would need CUDA and would start MPI.
    # Before 1.0 its module also imports classes from all over the engine, and never uses them.
    parser = """
import collections, importlib.util, sys, types
defaults = collections.defaultdict(lambda: types.SimpleNamespace(default=None))

class StandIn:
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.startswith("tensorrt_llm") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.BuildConfig = types.SimpleNamespace(model_fields=defaults)
        module.__getattr__ = lambda name: getattr(module.__spec__, name) if name.startswith("_") else type(name, (), {})

sys.meta_path.insert(0, StandIn())
try:
    from dynamo.trtllm.args import parse_args
except ModuleNotFoundError:
    from dynamo.trtllm.utils.trtllm_utils import cmd_line_args as parse_args

def parse_worker(argv):
    return parse_args()
"""

    def __init__(self, serving: Serving) -> None:
        super().__init__(serving)
        self.counters = metrics.REQUESTS if self._why_unproven() else metrics.COUNTERS

    @classmethod
    def needs(cls, settings: EngineSettings) -> Needs:
        return Needs((PACKAGE, "torch"), programs=(LAUNCHER, NUMACTL))

    def shares(self, program: tuple[str, ...], worker: Worker, network: Network) -> Iterator[Process]:
        role, install = worker.settings, self.serving.install
        launcher = install.programs.get(LAUNCHER, LAUNCHER) if install else LAUNCHER
        for launch in launches(self.serving, worker, network):
            launch.flags = {
                "model-path": self.serving.weights,
                "served-model-name": TRTLLM.served_name(self.serving.model, self.serving.topology),
                "disaggregation-mode": None if worker.role == "agg" else worker.role,
                "extra-engine-args": file_path(SETTINGS_FILE),
                **launch.flags,
            }
            self._publish(launch)
            binding = TRTLLM.given(role.args).get(NUMACTL) or launch.flags.get(NUMACTL)
            prefix = (NUMACTL, *str(binding).split()) if binding else ()
            yield launch.process(
                (*prefix, launcher, *program),
                "",
                health_path="/health" * launch.serves,
                files={SETTINGS_FILE: yaml.safe_dump(TRTLLM.settings(launch.flags, role.args), sort_keys=False)},
                shm_patterns=(f"{launch.env['TRTLLM_EPLB_SHM_NAME']}*",),
                mpi=True,
            )

    def _publish(self, launch: Launch) -> None:
        """Before 1.6 one flag turns on both the metrics and the KV events."""
        worker, apart = launch.worker, self.release.has(releases.TRTLLM_METRICS_ALONE)
        events = self._should_publish(worker)
        counts = apart or (worker.role == "decode" and self.release.has(releases.TRTLLM_COUNTS_TRANSFERS))
        additions = (
            Addition(
                WHY_METRICS,
                {"publish-metrics" if apart else PUBLISH_BOTH: True},
                when=lambda case: counts,
                unless=PUBLISH_FLAGS[: 2 if apart else 3],
                needed=True,
            ),
            Addition(
                "Publishing metrics would turn on statistics of every step, which slow it.",
                {"enable_iter_perf_stats": False},
                when=lambda case: apart and not routes_by_events(self.serving),
                unless=PUBLISH_FLAGS,
                needed=True,
            ),
            Addition(
                WHY_EVENTS,
                {"publish-kv-events" if apart else PUBLISH_BOTH: True, "kv-block-size": worker.settings.block_size},
                when=lambda case: events,
                unless=(PUBLISH_BOTH, "publish-kv-events"),
            ),
        )
        launch.add(additions, case_of(self.serving, worker.role))

    def _why_unproven(self) -> str | None:
        """Why decode will not count its transfers, if so."""
        args = self.serving.topology.decode.args
        given, apart = TRTLLM.given(args), self.release.has(releases.TRTLLM_METRICS_ALONE)
        said = [name for name in map(TRTLLM.name, args) if name in PUBLISH_FLAGS[: 2 if apart else 3]]
        if not self.release.has(releases.TRTLLM_COUNTS_TRANSFERS):
            return f"{self.release} does not count TensorRT-LLM's transfers"
        if said and not any(map(given.get, said)):
            return f"decode's args turn {said[0]} off"
        if not apart and str(lookup(given, "cache_transceiver_config.transceiver_runtime")).upper() == "PYTHON":
            return f"the Python transceiver of the TensorRT-LLM under {self.release} may not time its transfers"
        return None

    def timing(self, role: Role) -> Timing:
        balanced = role.dp > 1 and not self.serving.topology.disaggregated
        timing = TRTLLM.timing(role)
        added = balanced and BALANCING.applies(case_of(self.serving, "agg"))
        return replace(timing, balance_steps=BALANCE["timeout_iters"]) if added else timing

    def graph_batch(self, role: str) -> int | None:
        return graph_batch(self.serving, role)

    def problems(self) -> Iterator[Problem]:
        install = self.serving.install
        if install and (PACKAGE not in install.versions or LAUNCHER not in install.programs):
            fix = "set launcher.container to Dynamo's tensorrtllm-runtime image, or engine.python to one that has it."
            yield Problem("engine.python", f"TensorRT-LLM is not installed for {install.python}.", fix)
        if "rc" in (self.serving.engine.version or ""):
            cause = f"{self.serving.engine.version} looks like TensorRT-LLM's version, and this key is for Dynamo's."
            yield Problem("engine.version", cause, "give it as engine.backend_version.", forceable=True)
        yield from rules.worker_problems(self.serving)

    def role_problems(self) -> Iterator[Problem]:
        return rules.transfer_problems(self.serving)

    def warnings(self) -> Iterator[str]:
        yield from self._unpinned(PACKAGE if self.serving.install else "trtllm", rules.NAME)
        if self.serving.topology.disaggregated and (why := self._why_unproven()):
            yield f"The KV transfer cannot be proven: {why}."
