"""How far a prediction may be from a measurement: the validation's errors, widened where the model extrapolates."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engines.hardware import Hardware
from engines.model import Model
from engines.sim.cost_constants import fitted
from engines.topology import Topology

COVERAGE = 0.8
LEAST_CALIBRATED = 0.1
"""A fit to a few points misses them by less than it will miss the next."""

# What each step away from the measurements adds, as the logarithm of a factor. These are judgements, not fits.
UNMEASURED = 0.3
PER_DOUBLING = 0.1
UNCALIBRATED_CPU = 1.2

LOADS = {"isl": "the prompts' length is", "osl": "the outputs' length is", "concurrency": "the requests in flight are"}


@dataclass(frozen=True)
class Band:
    """About four in five measurements lie between x / (1 + share) and x * (1 + share), for a prediction x."""

    ttft: float
    tpot: float
    reasons: tuple[str, ...] = ()
    """Why it was widened."""
    throughput: float = 0.0
    ttft_below: float | None = None
    """The share for TTFT's lower end, where that is nearer."""


def reasons_of(bands: Iterable[Band]) -> list[str]:
    """Each once."""
    return list(dict.fromkeys(reason for band in bands for reason in band.reasons))


def layouts(topology: Topology) -> list[str]:
    """The kinds of worker, whatever their number."""
    return [
        name + "".join(f"-{key}{size}" for key in ("tp", "pp", "dp", "ep") if (size := getattr(role, key)) > 1)
        for name, role in topology.roles.items()
    ]


def error_band(
    model: Model, hardware: Hardware, topology: Topology, engine: str, isl: float, osl: float, concurrency: float
) -> Band:
    """engine is the one that runs the steps; concurrency is the mean number of requests in flight."""
    calibration, validation = hardware.calibration, fitted()["validation"]
    load = {"isl": isl, "osl": osl, "concurrency": concurrency}
    if calibration.holds_for(engine) and calibration.ttft_error is not None and calibration.tpot_error is not None:
        shares = [max(LEAST_CALIBRATED, error) for error in (calibration.ttft_error, calibration.tpot_error)]
        shares += reversed(shares.copy())  # throughput follows TPOT, and TTFT's two ends are alike
        ranges = {name: getattr(calibration, name) for name in load}
        steps = [*_beyond_calibration(model, hardware, topology), *_beyond(load, ranges, "calibrated")]
    else:
        shares = _validated(model, topology, engine)
        load["concurrency"] /= max(role.workers for role in topology.roles.values())
        steps = [*_beyond_validation(model, hardware, topology, engine), *_beyond(load, validation["ranges"], "fitted")]
    ttft, tpot, throughput, below = (
        math.expm1(math.hypot(math.log1p(share), *(size for size, _ in steps))) for share in shares
    )
    return Band(ttft, tpot, tuple(reason for _, reason in steps), throughput, below)


def _validated(model: Model, topology: Topology, engine: str) -> list[float]:
    """A family with no run whose flags are described gets at least the band of the runs that were only sampled."""
    validation = fitted()["validation"]
    kinds = ["disaggregated" if topology.disaggregated else "aggregated"]
    if model.shape.family not in validation["described_families"]:
        kinds.append("sampled")
    bands = [by_engine.get(engine, by_engine["any"]) for by_engine in map(validation["bands"].get, kinds)]
    metrics = ("ttft", "tpot", "throughput", "ttft_below")
    return [max(band.get(metric, band["tpot"]) for band in bands) for metric in metrics]


def _beyond_validation(
    model: Model, hardware: Hardware, topology: Topology, engine: str
) -> Iterator[tuple[float, str]]:
    validation, roles = fitted()["validation"], topology.roles.values()
    if hardware.calibration.constants and not hardware.calibration.holds_for(engine):
        yield 0, f"the calibration of {hardware.name} is for {hardware.calibration.engine}, and was not used"
    if hardware.is_cpu:
        yield UNCALIBRATED_CPU, "this CPU has not been calibrated"
        return
    if hardware.name.partition("-")[0] not in validation["hardware"]:  # a profile is named h100-something
        yield UNMEASURED, f"no serving run on {hardware.name} was in the fit"
    if engine not in fitted()["constants"]:
        yield UNMEASURED, f"no run of {engine} was in the fit"
    if model.shape.family not in validation["families"]:
        yield UNMEASURED / 2, f"no model of the {model.shape.family or model.name} family was in the fit"
    if any(role.pp > 1 for role in roles):
        yield UNMEASURED, "no run with pipeline parallelism was in the fit"
    if any(role.eager for role in roles):
        yield UNMEASURED, "no run without CUDA graphs was in the fit"
    if not model.known:
        yield UNMEASURED, f"the shape of {model.name} is a guess"
    speculative = model.speculative
    if speculative.method not in (None, "mtp") and speculative.accept_length is None:
        yield UNMEASURED, f"no run with {speculative.method} speculation was in the fit"


def _beyond_calibration(model: Model, hardware: Hardware, topology: Topology) -> Iterator[tuple[float, str]]:
    if model.name not in hardware.calibration.models:
        yield UNMEASURED, f"{model.name} was not among the calibrated models"
    if new := [layout for layout in layouts(topology) if layout not in hardware.calibration.layouts]:
        yield UNMEASURED / 2, f"no {' or '.join(new)} worker was calibrated"


def _beyond(load: dict[str, float], ranges: dict[str, list[float]], known: str) -> Iterator[tuple[float, str]]:
    for name, value in load.items():
        if ranges[name] and value > 0:
            low, high = min(ranges[name]), max(ranges[name])
            if (doublings := max(math.log2(low / value), math.log2(value / high))) > 0.25:
                side = "above" if value > high else "below"
                yield PER_DOUBLING * doublings, f"{LOADS[name]} {side} the {known} {low:,.0f} to {high:,.0f}"
