"""The readers of input files, with a workload's keys as keywords."""

import json
from pathlib import Path

from sweeps.settings import Workload
from sweeps.traffic.material import load_material


def material_of(**keys):
    return load_material(Workload(**{"isl": 1, "osl": 128} | keys))


def read_trace(path, **keys):
    return material_of(trace=str(path), **keys).trace


def read_conversations(path, **keys):
    return material_of(prompts=str(path), **keys).conversations


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name
