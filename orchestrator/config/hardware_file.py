"""The files that doctor and calibrate add to the user's hardware group."""

import re
from collections.abc import Iterator
from pathlib import Path

from engines.problems import BadInput, Problem
from orchestrator.config.compose import OUR_FOLDER
from sweeps.store.run_folder import replacing

FOLDER = Path("conf/hardware")
PLAIN_NAME = re.compile(r"(?!(true|false|null|inf|nan|yes|no|on|off|auto)$)[a-z][a-z0-9_-]{0,99}", re.I | re.A)
_GENERATED = re.compile("rates: measured|calibration:")  # in pdrun's checkout, these lie among the presets


def name_from(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))


def name_problems(key: str, name: str, suffix: str) -> Iterator[Problem]:
    """suffix is suggested for a name that one of pdrun's presets has."""
    if not PLAIN_NAME.fullmatch(name):
        yield Problem(key, f"'{name}' cannot follow hardware=.", "use a letter, then letters, digits, - or _.")
    elif (preset := OUR_FOLDER / "hardware" / f"{name}.yaml").is_file() and not _GENERATED.search(preset.read_text()):
        yield Problem(key, f"it would hide pdrun's own hardware={name}.", f"use {name}-{suffix}.")


def existing_file(name: str) -> Path | None:
    return next(FOLDER.glob(f"{name}.*"), None)


def write_hardware(name: str, text: str) -> Path:
    file = FOLDER / f"{name}.yaml"
    try:
        FOLDER.mkdir(parents=True, exist_ok=True)
        with replacing(file) as scratch:
            scratch.write_text(text, encoding="utf-8")
    except OSError as error:
        fix = "run the command in a folder that you can write to."
        raise BadInput(Problem(str(file), f"cannot be written: {error.strerror}.", fix)) from None
    return file
