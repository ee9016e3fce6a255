"""What a node adds to the environment that its processes inherit. The user's own settings win."""

import contextlib
import os
import resource
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from engines.process import API_KEY_ENV, NodeBinding

LOCAL_DISK = Path("/tmp")
MAX_TMPDIR_CHARS = 40  # a Unix socket's path ends at 107, and engines add a UUID or two
MAX_OPEN_FILES = 2**20
# Several nodes that compile into one NFS folder crash with stale file handles.
CACHES = (
    *("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"),
    *("FLASHINFER_WORKSPACE_BASE", "DG_JIT_CACHE_DIR", "SGLANG_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "TVM_FFI_CACHE_DIR"),
)
INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
NO_PROXY = ("no_proxy", "NO_PROXY")


def inherited(
    own: Mapping[str, str], binding: NodeBinding, peers: Sequence[NodeBinding], api_key_env: str | None
) -> dict[str, str]:
    """peers holds every node of the deployment."""
    defaults = {name: str(Path(binding.caches[0], name.lower())) for name in CACHES if binding.caches}
    if defaults:  # it would follow XDG_CACHE_HOME, away from the user's token and downloads
        defaults["HF_HOME"] = str(Path(own.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
    if len(peers) > 1:  # Gloo would otherwise go by the host's name
        defaults |= dict.fromkeys(INTERFACES, binding.interface)
    env = defaults | dict(own)
    exempt = [entry for name in NO_PROXY for entry in own.get(name, "").split(",") if entry]
    if "*" not in exempt:
        exempt += ["localhost", "127.0.0.1", "127.0.0.2", "0.0.0.0", "::1"]
        exempt += [address for peer in peers for address in (peer.host, peer.named_address) if address]
    env |= dict.fromkeys(NO_PROXY, "*" if "*" in exempt else ",".join(dict.fromkeys(exempt)))
    if len(env.get("TMPDIR", "")) > MAX_TMPDIR_CHARS:
        env["TMPDIR"] = binding.scratch
    if api_key_env and own.get(API_KEY_ENV):
        env[api_key_env] = own[API_KEY_ENV].strip()
    return env


def cache_folders(name: str, scratch: str) -> tuple[str, ...]:
    """Ours, which is kept between runs so that a node compiles once; then those that the user's variables name."""
    folder = LOCAL_DISK / f"pdrun-cache-{os.getuid()}"
    ours = folder / name if make_private(folder) else Path(scratch, "cache")
    ours.mkdir(exist_ok=True)
    theirs = (os.environ.get(variable, "") for variable in CACHES)
    return (str(ours), *(path for path in theirs if path.startswith("/") and os.access(path, os.W_OK)))


def make_private(folder: Path) -> bool:
    """False if another user got there first. It will hold code."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return False


def raise_limits() -> None:
    """Open files for many streams, and locked memory for RDMA. Children inherit them."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard, 10240):  # macOS refuses more
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def locked_memory_limit() -> int | None:
    """In bytes; None if there is none."""
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if soft == resource.RLIM_INFINITY else soft
