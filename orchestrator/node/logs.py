"""The lines of a log that say why its process failed."""

import contextlib
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from engines.adapter import Symptom
from orchestrator.masking import masked

TAIL_BYTES = 512 * 1024
MAX_LINES = 6
MAX_LINE_CHARS = 400
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ERROR = re.compile(r"\b(\w*(Error|Exception)|error|fatal|Fatal \w+ error): .*")
# A line that its own logger calls harmless, though it may quote an error: by its level, glog's letter, or its class.
_HARMLESS = re.compile(r"^.{0,80}?\b(WARN|WARNING|INFO|DEBUG)\b|^(\[rank\d+\]:)?\[?[IW]\d{3,4} |\wWarning: ")
_SERVED = re.compile(r'"POST \S+ HTTP/1.1" 200')
_AFTERMATH = re.compile(r"See root cause|See stack trace|EngineDeadError|^srun: error|^slurmstepd: error: \*\*\*")
RECENT_LINES = 100
PORT_TAKEN = Symptom(
    r"(?i)address already in use(?!\. Retrying)|EADDRINUSE", "another program keeps taking the port; see `ss -ltnp`."
)
# What the libraries under every engine say. An engine's own symptoms come first.
COMMON_SYMPTOMS = (
    Symptom(
        r"CUDA (error: )?out of memory|OutOfMemoryError",
        "lower the role's gpu_memory_utilization or max_num_batched_tokens, or raise its tp.",
    ),
    Symptom(r"oom[-_]kill|\bMemoryError\b|std::bad_alloc", "the host's memory ran out; on Slurm, raise launcher.mem."),
    PORT_TAKEN,
    Symptom(
        r"GatedRepoError|gated repo",
        "accept the model's licence on its hub page and export HF_TOKEN, or set model.dummy_weights=true.",
    ),
    Symptom(
        r"ibv_reg_mr\b.*(failed|Cannot allocate memory)|Failed to register memory",
        "RDMA cannot lock its buffers; have the locked-memory limit raised (ulimit -l).",
    ),
    Symptom(
        r"Watchdog caught collective operation timeout|DistStoreError|DistNetworkError|NCCL.*(time.?out|timed out)"
        r"|ncclSystemError|ncclRemoteError|connectFullMesh failed",
        "the ranks cannot reach each other; set launcher.interface, and NCCL_DEBUG=INFO in the role's env to see more.",
    ),
    Symptom(
        r"(?i)(KV|transfer|handshake|bootstrap).*(timed out|timeout (exceeded|after))",
        "the KV transfer timed out; set launcher.interface, or UCX_NET_DEVICES in the roles' env.",
    ),
    Symptom(
        r"Invalid MPI type|can not load PMIx", "set launcher.mpi to one that `srun --mpi=list` shows on the nodes."
    ),
    Symptom(r"unrecognized option .--container-", "this Slurm has no pyxis; set launcher.container_runtime=apptainer."),
    Symptom(r"No space left on device|Disk quota exceeded", "free some space, or point TMPDIR at a larger disk."),
    Symptom(r"^Error: could not start ", "install it on that node, or set engine.python or launcher.setup."),
)


def log_files(log: Path) -> list[Path]:
    """Some engines write their own files too, into the folder of the log's name. The log itself comes last."""
    own = sorted(log.with_suffix("").rglob("*")) if log.with_suffix("").is_dir() else []
    return [*(file for file in own if file.is_file() and not file.is_symlink()), log]


def tail(log: Path, size: int = TAIL_BYTES) -> list[str]:
    text = ""
    for path in log_files(log):
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            text += file.read().decode(errors="replace") + "\n"
    return [line.rstrip() for line in masked(_COLOUR.sub("", text)).splitlines() if line.strip()]


def count_in_log(log: Path, patterns: Mapping[str, str]) -> dict[str, float]:
    counts = dict.fromkeys(patterns, 0.0)
    for path in log_files(log):
        with contextlib.suppress(FileNotFoundError), path.open(errors="replace") as lines:
            for line, (name, pattern) in ((line, item) for line in lines for item in patterns.items()):
                if match := re.search(pattern, line):
                    groups = [float(group) for group in match.groups()] or [1]
                    counts[name] += groups[1] - groups[0] if len(groups) == 2 else groups[0]
    return counts


def find_symptom(lines: list[str], symptoms: Sequence[Symptom]) -> tuple[str, Symptom] | None:
    """The symptoms are in order of how much they tell."""
    found = ((line, symptom) for symptom in symptoms for line in reversed(lines) if re.search(symptom.pattern, line))
    return next(found, None)


def describe_exit(status: int, lines: Sequence[str] = ()) -> str:
    if status >= 0:
        return f"exited with status {status}"
    explained = bool(_errors(lines))  # SGLang kills itself after an error
    hint = ", as the kernel does when memory runs out" if -status == signal.SIGKILL and not explained else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def _serious(lines: Sequence[str]) -> list[str]:
    """What a process went on serving after did not kill it."""
    served = max((index for index, line in enumerate(lines) if _SERVED.search(line)), default=0)
    return [line for line in lines[max(0, min(served, len(lines) - RECENT_LINES)) :] if not _is_harmless(line)]


def _is_harmless(line: str) -> bool:
    level, error = _HARMLESS.search(line), re.search(r"\bERROR\b|\w*(Error|Exception): ", line)
    return bool(level and not (error and error.start() < level.end()))


def _errors(lines: Sequence[str]) -> list[str]:
    """The first is the cause. Those that only say that something else has failed go last."""
    found = {match[0]: bool(_AFTERMATH.search(line)) for line in _serious(lines) if (match := _ERROR.search(line))}
    return sorted(found, key=found.__getitem__)


def diagnose(headline: str, lines: list[str], log: Path, symptoms: Sequence[Symptom] = ()) -> str:
    """An engine's last line is often generic, with the cause far above it, so errors are looked for before the tail."""
    symptoms, errors, fix = (*symptoms, *COMMON_SYMPTOMS), _errors(lines), None
    # Some libraries give their reason as a warning, and then hang or raise something vague.
    known = find_symptom(_serious(lines), symptoms) or find_symptom(
        lines, [s for s in symptoms if s.hangs or not errors]
    )
    if known:
        telling, fix = [known[0]], known[1].fix
    elif errors:
        telling = errors if len(errors) <= MAX_LINES else [*errors[: MAX_LINES // 2], *errors[-MAX_LINES // 2 :]]
        telling += [line for line in _serious(lines[-1:]) if not _ERROR.search(line)]
    else:
        telling = lines[-MAX_LINES:]
    quoted = [f"  | {line[:MAX_LINE_CHARS]}" for line in telling]
    return "\n".join([headline, *quoted, *([f"  Fix: {fix}"] if fix else []), f"  Log: {log}"])
