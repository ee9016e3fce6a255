"""The cost model's step times, beside those of randomly weighted layers of the same shape in torch.

Usage: python benchmarks/step_times.py [--python TORCH_PYTHON] [overrides, such as hardware=cpu model=tiny]

The default is llama8b on the GPU that is found. The layers have no rotary embedding and no paged cache.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from tables import row, table

from engines.problems import BadInput
from engines.sim.cost.pricing import cost_model
from engines.sim.cost_constants import constants_for
from orchestrator.config.compose import Composer
from orchestrator.facts.gpus import detect_gpus
from orchestrator.preflight.auto import resolve_auto
from orchestrator.preflight.checks import preflight

# Each is (sequences, tokens already in the KV of each, new tokens of each).
GPU_STEPS = [
    *((1, 0, tokens) for tokens in (512, 2048, 8192)),
    *((batch, cached, 1) for batch, cached in ((1, 1024), (16, 1024), (128, 1024), (16, 8192))),
]
CPU_STEPS = [(1, 0, 32), (1, 0, 128), (1, 128, 1), (4, 128, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has torch")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    try:
        composer = Composer(["topology=agg", "engine=vllm", "dry_run=true", *options.overrides])
        _, [(overrides, composed)] = composer.jobs()
        config = preflight(resolve_auto(composer, overrides, composed, detect_gpus()).config, [], False, []).config
    except BadInput as error:
        sys.exit(f"Error: {error}")
    model, hardware = config.model, config.hardware
    if model.shape.experts or model.quantization != "bf16" or config.topology.gpus > 1:
        sys.exit("The layers are dense, unquantised and on one device.")
    steps = CPU_STEPS if hardware.is_cpu else GPU_STEPS
    request = json.dumps({"shape": asdict(model.shape), "on_gpu": not hardware.is_cpu, "steps": steps})
    argv = [options.python, str(Path(__file__).with_name("layers.py"))]
    result = subprocess.run(argv, input=request, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.returncode)
    timed = json.loads(result.stdout)
    cost = cost_model(constants_for(hardware, "vllm"), model, hardware, config.topology.agg, 1, False)

    title = f"{model.name} on {timed['device']}, predicted for hardware={hardware.name}"
    table(title, "step", "torch, ms", "predicted, ms", "predicted over torch")
    for (batch, cached, new), seconds in zip(steps, timed["seconds"], strict=True):
        predicted = cost.step_s([(cached, new)] * batch)
        name = f"decode of {batch} after {cached:,} tokens" if cached else f"prefill of {new:,} tokens"
        row(name, f"{seconds * 1000:.1f}", f"{predicted * 1000:.1f}", f"{predicted / seconds:.2f}")


if __name__ == "__main__":
    main()
