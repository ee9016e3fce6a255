"""Has SGLang 1.0 work out all its settings, as a worker does before it loads weights, for a GPU that is not there."""

import json

from orchestrator.facts.parser import complaints

# The role is a description of the GPU. parse raises what it found, which is all that complaints() hands back.
_RESOLVE = """
import json, os, sys, torch
from unittest import mock
import sglang.srt.arg_groups.memory_hook
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args

def parse(gpu, argv):
    capability, memory_gib, env = json.loads(gpu)
    parts, new = (int(capability), int(capability * 10) % 10), capability >= 10
    torch.cuda.get_device_capability = lambda *device: parts
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang") and "get_device_memory_capacity" in vars(module):
            module.get_device_memory_capacity = lambda *device: memory_gib * 1024
    blackwell = dict.fromkeys(("is_sm100", "is_sm100_or_sm110", "is_blackwell"), new)
    hopper = dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), not new)
    facts = {"is_cuda": True, "has_flashinfer": True, "device_sm": int(capability * 10), "device_capability": parts}
    with override_platform(**facts, **blackwell, **hopper), mock.patch.dict(os.environ, env):
        args = prepare_server_args([*argv[3:], "--device", "cuda", "--log-level", "error"])
        args.resolve_once()
        args.check_server_args()
        raise Exception(json.dumps(args.resolved_dict(), default=str))
"""


def resolved(release, workers):
    """For each pair of a Hardware and a Process, SGLang's settings, or its complaint."""
    commands = [(json.dumps([gpu.capability, gpu.memory_gib, process.env]), process.argv) for gpu, process in workers]
    found = complaints(_RESOLVE, ("env", "HF_HUB_OFFLINE=1", *release.python), commands)
    return [json.loads(said) if said.startswith("{") else said for said in found]
