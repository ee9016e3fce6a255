"""A measurement as a file of the hardware group."""

import json
import time
from typing import Any

from orchestrator.commands.doctor.findings import NOTE, OK, Finding
from orchestrator.commands.doctor.measurement import Measurement, rounded
from orchestrator.config.compose import Composer
from orchestrator.config.doctor import Doctor
from orchestrator.config.hardware_file import name_from, write_hardware
from orchestrator.preflight.gpu_names import preset_for

SHARE_OF_PEAK = 0.85
"""What a large copy reaches of a link's data sheet."""
ASSUMED_NETWORK_GB_S = 12.5  # 100 Gb/s

Entry = tuple[Any, str]
"""A value, and a remark on where it came from."""


def save_profile(measurement: Measurement, settings: Doctor, composer: Composer) -> Finding:
    sheet = preset_for(composer, measurement.name or "", measured=False)
    preset = dict(composer.preset("hardware", sheet)) if sheet else {}
    name = settings.name or f"{preset.get('name') or name_from(measurement.name or 'cpu')}-measured"
    if not settings.overwrite and name in composer.options("hardware"):
        fix = "replace it with doctor.overwrite=true, or give these figures another doctor.name."
        return Finding(NOTE, f"hardware={name} exists already, and was kept as it is.", fix)
    entries = {"name": (name, ""), **(_gpu(measurement, preset) if measurement.name else _cpu(measurement))}
    lines = [
        f"# Measured by pdrun doctor on {time.strftime('%Y-%m-%d')}: {measurement.subject}, torch {measurement.torch}."
    ]
    lines += [f"{key}: {_spelled(key, value)}{note and f'  # {note}'}" for key, (value, note) in entries.items()]
    file = write_hardware(name, "\n".join(lines) + "\n")
    also = ", and so does hardware=auto on this GPU" if measurement.name else ""
    return Finding(OK, f"Wrote {file}. From this folder, hardware={name} uses it{also}.")


def _cpu(measurement: Measurement) -> dict[str, Entry]:
    rates = measurement.rates
    return {
        "kind": ("cpu", ""),
        "rates": ("measured", ""),
        "bf16_tflops": (rates["matmul_tflops"], f"in {measurement.dtype}, which a CPU serves in"),
        "memory_gb_s": (rates["memory_gb_s"], ""),
        "link_gb_s": (rates["copy_gb_s"], "a copy in memory"),
        "network_gb_s": (min(rates["copy_gb_s"], ASSUMED_NETWORK_GB_S), "not measured: set it to your network's"),
    }


def _gpu(measurement: Measurement, preset: dict[Any, Any]) -> dict[str, Entry]:
    rates, sheet = measurement.rates, f"not measured: the data sheet of {preset.get('name')}"
    part = f"not measured: {SHARE_OF_PEAK:.0%} of the data sheet of {preset.get('name')}"
    entries: dict[str, Entry] = {
        "matches": (measurement.name, ""),
        "memory_gib": (int(10 * (measurement.memory_gib or 0)) / 10, ""),
        "rates": ("measured", ""),
        "bf16_tflops": (rates["matmul_tflops"], "" if measurement.dtype == "bfloat16" else f"in {measurement.dtype}"),
    }
    entries |= {key: (preset[key], "") for key in ("capability", "multi_node_nvlink") if key in preset}
    for key in ("fp8_tflops", "fp4_tflops"):
        if key in rates:
            entries[key] = (rates[key], "")
        elif preset.get(key) and preset.get("bf16_tflops"):
            entries[key] = (preset[key] * rates["matmul_tflops"] / preset["bf16_tflops"], f"{sheet}, scaled as bf16")
    entries["memory_gb_s"] = (rates["memory_gb_s"], "")
    if "peer_copy_gb_s" in rates:
        entries["link_gb_s"] = (rates["peer_copy_gb_s"], "")
    elif preset.get("link_gb_s"):
        entries["link_gb_s"] = (SHARE_OF_PEAK * preset["link_gb_s"], part)
    elif "host_copy_gb_s" in rates:
        entries["link_gb_s"] = (rates["host_copy_gb_s"], "not measured: the rate to the host stands in")
    assumed = (ASSUMED_NETWORK_GB_S, "not measured: set it to your network's")
    return entries | {"network_gb_s": (preset["network_gb_s"], sheet) if preset.get("network_gb_s") else assumed}


def _spelled(key: str, value: Any) -> str:
    return (
        json.dumps(value) if isinstance(value, str | bool) else f"{value if key == 'memory_gib' else rounded(value):g}"
    )
