"""Which names mean a secret, and keeping this environment's secrets out of what is shown or saved."""

import contextlib
import mmap
import os
import re
from pathlib import Path

SECRET_NAME = re.compile(r"(^|[_.-])(token|secret|password|passwd|credentials?|(api|access|secret)[_-]?key)$", re.I)
_NUMBER = re.compile(r"-?\d{1,12}(\.\d+)?(e[+-]?\d{1,3})?")  # a longer row of digits may be a key
SHORTEST = 6  # a switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=true, is no secret


def is_secret(name: str, value: object) -> bool:
    """Of a setting. A switch is none, and neither is a size such as kv-bytes-per-token=1000."""
    if str(value).lower() in ("0", "1", "true", "false"):
        return False
    is_size = name.lower().endswith("token") and _NUMBER.fullmatch(str(value))
    return bool(SECRET_NAME.search(name)) and not is_size


def _secrets() -> list[str]:
    values = (value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name))
    return sorted((value for value in values if len(value) >= SHORTEST), key=len, reverse=True)


def holds_secret(text: str) -> bool:
    """A path, as in GOOGLE_APPLICATION_CREDENTIALS, may be written down."""
    return any(secret in text for secret in _secrets() if not secret.startswith("/"))


def masked(text: str) -> str:
    for secret in _secrets():
        text = text.replace(secret, "***")
    return text


def mask_file(path: Path) -> None:
    """For the log of an engine that printed its environment. In place, so that it needs no free space."""
    if secrets := [os.fsencode(secret) for secret in _secrets()]:
        with contextlib.suppress(OSError, ValueError), path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for secret in secrets:
                start = 0
                while (start := text.find(secret, start)) >= 0:
                    text[start : start + len(secret)] = b"*" * len(secret)
                    start += len(secret)
