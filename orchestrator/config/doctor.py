"""The keys that only `pdrun doctor` reads."""

from dataclasses import dataclass


@dataclass
class Doctor:
    measure: bool = True
    """Time the hardware with torch, and write a profile of it."""
    name: str | None = None
    """Of the profile. Default: the device's, with -measured."""
    overwrite: bool = False
    """Replace a profile of that name."""
