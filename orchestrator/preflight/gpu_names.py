"""Which hardware preset a GPU's name means, as nvidia-smi or a cluster's GRES spells it."""

import re

from omegaconf import DictConfig, OmegaConf

from engines.hardware import is_named
from orchestrator.config.compose import Composer

USABLE_SHARE = 0.97
"""Of the memory that a GPU is sold with."""
SIZE_TOLERANCE = 0.12
_SIZE = re.compile(r"(?<![a-z0-9])([1-9][0-9]{1,2})(?:gi?b?)?(?![a-z0-9])")
_SLICE = re.compile(r"\bmig\b|\b[1-7]g ?[0-9]+g")
_VARIANTS = {"pcie", "nvl"}
_ONLY_ON_PCIE = ("a10", "a10g", "l4", "l40", "l40s", "rtx")
_WORD = re.compile(r"(sxm[2-6]?(?![0-9]g)|sxm|pcie|nvl(?:72|36)?|hbm[0-9]e?|rtx|nvidia|tesla)")


def preset_for(composer: Composer, gpu: str, measured: bool = True) -> str | None:
    """The closest match, and a measured one before a data sheet's."""
    ranks = {
        name: (len(str(preset.matches)), preset.get("rates") == "measured")
        for name, preset in (_uncalibrated(composer) if gpu else {}).items()
        if is_named(gpu, str(preset.get("matches") or "")) and (measured or preset.get("rates") != "measured")
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def preset_for_gres(composer: Composer, kind: str) -> str | None:
    """Clusters write h100, H100_80GB or nvidia_h100_80gb_hbm3. A size, a variant or a slice must be the preset's."""
    spaced, size = _spaced(kind), memory_in_name(kind)
    if not kind or _SLICE.search(spaced):
        return None
    words, matching = set(spaced.split()), []
    for name, preset in _uncalibrated(composer).items():
        own = set(_SIZE.sub("", _spaced(name)).split())
        implied = {"pcie"} if own.intersection(_ONLY_ON_PCIE) else set()
        memory_gib = preset.get("memory_gib") or size or 1
        as_large = abs(size / memory_gib - 1) < SIZE_TOLERANCE if size else not memory_in_name(name)
        if own and own <= words and words & _VARIANTS <= own | implied and as_large:
            matching.append(name)
    return max(matching, key=len, default=None)


def memory_in_name(kind: str) -> float | None:
    """In GiB, from a name such as a100_40gb or 3g.40gb. The last size is that of a slice."""
    sizes = re.findall(r"\b[1-7]g ?([0-9]+)g", _spaced(kind)) or _SIZE.findall(_spaced(kind))
    return round(USABLE_SHARE * int(sizes[-1]), 1) if sizes else None


def _spaced(name: str) -> str:
    name = re.sub(r"(?<=gh200).?(120|240|480)gb?", "", name.lower())  # that is its CPU's memory
    return " ".join(re.findall(r"[a-z0-9]+", _WORD.sub(r" \1 ", name)))


def _uncalibrated(composer: Composer) -> dict[str, DictConfig]:
    """A calibrated preset holds for one engine."""
    presets = {name: composer.preset("hardware", name) for name in composer.options("hardware")}
    return {name: preset for name, preset in presets.items() if not OmegaConf.select(preset, "calibration.constants")}
