"""Plans on imaginary nodes, and what an engine's real parser makes of their commands."""

import json
from dataclasses import replace

from engines.process import Front
from orchestrator.facts.parser import complaints
from orchestrator.job.placement import lay_out, place
from orchestrator.job.plan import make_plan, placeholder_bindings
from tests.rigs.planning import job_for

ROOMY = "hardware=h100 dry_run=true hardware.memory_gib=800 hardware.gpus_per_node=128"
# complaints() hands back only what the parser raised, so this raises what it returned.
_TELL = """
import json
read = parse
def parse(role, argv):
    def plain(value):
        return getattr(value, "__dict__", None) or str(value)
    raise Exception(json.dumps(vars(read(role, argv)), default=plain, skipkeys=True))
"""


def across_nodes(line, node_size=8):
    """The processes by name, and each node's address."""
    job = job_for(ROOMY, *line.split())
    topology = job.config.topology
    layout = lay_out(topology, node_size)
    devices = {f"n{index}": range(node_size) for index in range(layout.nodes)}
    bindings = {node: replace(b, scratch=f"/tmp/{node}") for node, b in placeholder_bindings(devices).items()}
    plan = make_plan(job.engine, place(topology, layout, devices), bindings, Front())
    return {process.name: process for process in plan.processes}, {node: b.host for node, b in bindings.items()}


def engine_commands(*lines):
    processes = (process for line in lines for process in across_nodes(line)[0].values())
    return [process for process in processes if not process.on_host and process.role != "service"]


def parsed(parser, python, processes):
    """For each process, its arguments as the parser read them, or the parser's complaint."""
    found = complaints(parser + _TELL, python, [(process.role, process.argv) for process in processes])
    return [json.loads(said) if said.startswith("{") else said for said in found]
