"""An engine's adapter and its plan on any nodes, without composing a config each time, for grids and property tests."""

import copy
import functools
from dataclasses import replace
from pkgutil import resolve_name

from omegaconf import OmegaConf

from engines.adapter import EngineSettings, Serving
from engines.flags.read_back import read_back
from engines.hardware import Hardware
from engines.model import Model, Speculative
from engines.problems import BadInput
from engines.process import Front
from engines.topology import Role, Topology, parse_name
from orchestrator.facts.checkpoint import resolve_model
from orchestrator.job.placement import lay_out, place
from orchestrator.job.plan import make_plan, placeholder_bindings
from orchestrator.preflight.doubts import Doubt
from orchestrator.preflight.fit import fit_problems
from tests.rigs.command import ROOT

LONGEST_REQUEST = 1000


@functools.cache
def preset(group, name):
    kind = {"engine": EngineSettings, "model": Model, "hardware": Hardware}[group]
    return OmegaConf.to_object(OmegaConf.merge(kind, OmegaConf.load(ROOT / "conf" / group / f"{name}.yaml")))


class Stack:
    """settings are by config key, in which `role` stands for each role that has workers."""

    def __init__(
        self, engine, topology="1p1d", settings=None, *, model="llama8b", hardware="b200", install=None, node_size=8
    ):
        self.topology = Topology(topology, **{name: Role(**sizes) for name, sizes in parse_name(topology).items()})
        self.engine, self.model, self.hardware = (
            copy.deepcopy(preset(*choice)) for choice in (("engine", engine), ("model", model), ("hardware", hardware))
        )
        for key, value in (settings or {}).items():
            group, _, name = key.removeprefix("topology.").partition(".")
            owners = self.topology.roles | {"engine": self.engine, "model": self.model, "hardware": self.hardware}
            for owner in self.topology.roles.values() if group == "role" else [owners[group]]:
                assert hasattr(owner, name), key
                setattr(owner, name, Speculative(**value) if name == "speculative" else value)
        node_size = node_size or self.hardware.node_size
        dialect = resolve_name(self.engine._target_).dialect(self.engine)
        self.engine, self.model, self.topology = read_back(dialect, self.engine, self.model, self.topology)
        self.hardware.gpus_per_node, self.model = node_size, resolve_model(self.model, LONGEST_REQUEST)
        serving = Serving(self.model, self.hardware, self.topology, self.engine, self.model.path, install)
        self.adapter = resolve_name(self.engine._target_)(serving)
        layout = lay_out(self.topology, node_size)
        self.nodes = [f"node{index}" for index in range(layout.nodes)]
        self.workers = place(self.topology, layout, dict.fromkeys(self.nodes, range(node_size)))

    def plan(self, front=None, **changes):
        """changes hold, by node, fields of its binding."""
        bindings = placeholder_bindings(self.nodes)
        bindings = {node: replace(binding, **changes.get(node, {})) for node, binding in bindings.items()}
        return make_plan(self.adapter, self.workers, bindings, front or Front())

    def processes(self, **changes):
        return {process.name: process for process in self.plan(**changes).processes}

    def problems(self, **changes):
        """Every reason why it would be refused."""
        found = [*fit_problems(self.model, self.hardware, self.topology, None), *self.adapter.problems()]
        found = [problem for problem in found if not isinstance(problem, Doubt)]
        found += self.adapter.role_problems() if self.topology.disaggregated else []
        if not found:
            try:
                self.plan(**changes)
            except BadInput as error:
                found += error.problems
        return found

    def refusal(self, **changes):
        return "\n".join(map(str, self.problems(**changes)))
