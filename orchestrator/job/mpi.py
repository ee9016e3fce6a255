"""Starts a worker as one MPI task per GPU: under mpirun on one machine, and on Slurm as one step over its nodes."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from engines.process import Process

STRAGGLER_S = 5
# The agent's step has one task with all of the node's CPUs, which a step of several tasks must not inherit.
_AGENTS_OWN = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_NODE", "SRUN_CPUS_PER_TASK")
# In a shell that is a task of Slurm's, every rank would take itself for that task.
_SHELLS_OWN = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOBID")
_IN_CONTAINER = {"PMIX_MCA_gds": "hash", "PMIX_MCA_psec": "^munge"}
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def with_path(process: Process, folder: Path) -> Process:
    """The ranks' launch script calls the Python that is first on PATH."""
    activate = ("sh", "-c", f'PATH={shlex.quote(str(folder))}:"$PATH" exec "$@"', process.role)
    return replace(process, argv=(*activate, *process.argv))


def under_mpirun(process: Process, ranks: int, program: str | None) -> Process:
    """In a container this is the image's own mpirun, so the host needs no MPI."""
    unset = ("env", *(f"-u{name}" for name in _SHELLS_OWN))
    mpirun = (
        program or "mpirun",
        "-n",
        str(ranks),
        "--host",
        f"localhost:{ranks}",
        "--oversubscribe",
        "--bind-to",
        "none",
    )
    process = _with_defaults(process, _AS_ROOT, "Open MPI refuses root, which is the user in most images")
    return replace(process, argv=(*unset, *mpirun, *process.argv))


def srun_step(nodes: Sequence[str], ranks_per_node: int, plugin: str) -> tuple[str, ...]:
    """Slurm orders a step's nodes as it likes unless each task's is named, and rank 0 must be on the first."""
    tasks = [node for node in nodes for _ in range(ranks_per_node)]
    return (
        *("env", *(f"--unset={name}" for name in _AGENTS_OWN)),
        *("srun", "--overlap", f"--mpi={plugin}", f"--nodes={len(nodes)}", f"--ntasks={len(tasks)}"),
        *(f"--nodelist={','.join(tasks)}", "--distribution=arbitrary", "--overcommit", "--cpu-bind=none"),
        # A rank that ends, even with 0, takes the others with it.
        *("--kill-on-bad-exit=1", f"--wait={STRAGGLER_S}", "--export=ALL", "--unbuffered"),
    )


def as_one_step(shares: Sequence[Process], contained: bool) -> list[Process]:
    """The first share becomes what every task runs. The others keep their nodes' ports, files and clean-up."""
    first, *others = shares
    arms = [f"{shlex.quote(share.node)}) {arm};;" for share in others if (arm := _differences(first, share))]
    chooser = ("sh", "-c", f'case "$SLURMD_NODENAME" in {" ".join(arms)} esac; exec "$@"', first.name) if arms else ()
    if contained:
        first = _with_defaults(first, _IN_CONTAINER, "the ranks cannot see Slurm's own files or munge from a container")
    return [
        replace(first, argv=(*chooser, *first.argv), waits_for=(*first.waits_for, *(share.name for share in others))),
        *(replace(share, argv=("sleep", "infinity"), url="", waits_for=(), on_host=True) for share in others),
    ]


def _differences(first: Process, share: Process) -> str:
    """As shell commands."""
    commands = [["unset", name] for name in first.env if name not in share.env]
    commands += [["export", f"{name}={value}"] for name, value in share.env.items() if first.env.get(name) != value]
    commands += [["set", "--", *share.argv]] if share.argv != first.argv else []
    return "; ".join(map(shlex.join, commands))


def _with_defaults(process: Process, env: dict[str, str], why: str) -> Process:
    added = dict.fromkeys((name for name in env if name not in process.env), why)
    return replace(process, env=env | process.env, added=process.added | added)
