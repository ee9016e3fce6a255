"""Which names mean a secret, and keeping this environment's secrets out of what is shown or saved."""

import contextlib
import mmap
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

SECRET_NAME = re.compile(
    r"(^|[_.-])(token|secret|password|passwd|credentials?|auth|authorization|(api|access|secret)[_-]?key)$", re.I
)
REFERENCE = re.compile(r"(?<!\\)\$\{oc\.env: *(\w+) *(?:,[^{}]*)?\}")
"""How a config names a secret without holding it."""
_SECRET_SHAPE = re.compile(
    r"://[^/\s]*:[^/\s$][^/\s]*@"  # a URL with a password
    r"|\b(hf_|gh[pousr]_|github_pat_)[A-Za-z0-9_]{30,}|\b(sk|nvapi|glpat)-(?=[\w-]*[A-Z])[\w-]{20,}|\bAKIA[A-Z0-9]{16}\b"
    r"|\bBearer (?!\$)\S{16,}|BEGIN [A-Z ]*PRIVATE KEY"
)
_NUMBER = re.compile(r"-?\d{1,12}(\.\d+)?(e[+-]?\d{1,3})?")  # a longer row of digits may be a key
SHORTEST = 6  # a switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=true, is no secret


def is_secret(name: str, value: object) -> bool:
    """Of a setting. A switch is none, and neither is a size such as kv-bytes-per-token=1000."""
    if str(value).lower() in ("0", "1", "true", "false"):
        return False
    is_size = name.lower().endswith("token") and _NUMBER.fullmatch(str(value))
    return bool(SECRET_NAME.search(name)) and not is_size


@lru_cache(maxsize=1)
def _secret_names(names: tuple[str, ...]) -> list[str]:
    return list(filter(SECRET_NAME.search, names))


def _secrets() -> list[str]:
    values = (os.environ.get(name, "").strip() for name in _secret_names(tuple(os.environ)))
    return sorted((value for value in values if len(value) >= SHORTEST), key=len, reverse=True)


def holds_secret(text: str) -> bool:
    """One of this environment's, or one by its looks. A path, as in GOOGLE_APPLICATION_CREDENTIALS, is none."""
    return bool(_SECRET_SHAPE.search(text)) or any(secret in text for secret in _secrets() if secret[0] != "/")


def remember_secret(variable: str) -> None:
    """Under a name that says what it is, so that every process that inherits it masks it."""
    if not SECRET_NAME.search(variable):
        os.environ[f"PDRUN_{variable}_SECRET"] = os.environ[variable]


def expanded(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """With the values that its references stand for. Never for a file or a command line."""
    return REFERENCE.sub(lambda match: environment.get(match[1], ""), text)


def masked(text: str) -> str:
    for secret in _secrets():
        text = text.replace(secret, "***")
    return _SECRET_SHAPE.sub("***", text)


def mask_file(path: Path) -> None:
    """For the log of an engine that printed its environment. In place, so that it needs no free space."""
    if secrets := [os.fsencode(secret) for secret in _secrets()]:
        with contextlib.suppress(OSError, ValueError), path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for secret in secrets:
                start = 0
                while (start := text.find(secret, start)) >= 0:
                    text[start : start + len(secret)] = b"*" * len(secret)
                    start += len(secret)
