"""Wraps an engine's command in its container. The agent stays on the host, so an image needs no pdrun.

Variables go in by name, never by value, since some of them are secrets.
"""

import csv
import io
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engines.problems import Problem
from engines.process import NodeBinding, Process
from orchestrator.config.launcher import LauncherSettings

# Docker passes nothing in unasked. These are what pdrun's nodes add, and the usual secrets.
_DOCKER_INHERITS = ("HF_TOKEN", "no_proxy", "NO_PROXY", "PYTHONUNBUFFERED")


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount | None":
        if not (match := re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)):
            return None
        source = str(Path(match[1]).expanduser().absolute())
        return cls(source, match[2] or source, match[3] == "ro")

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' * self.read_only}"

    @property
    def as_csv(self) -> str:
        """The --mount of Docker and of Apptainer."""
        line = io.StringIO()
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}", *["readonly"] * self.read_only]
        csv.writer(line, lineterminator="").writerow(fields)
        return line.getvalue()


def runtime_of(launcher: LauncherSettings) -> str:
    image = launcher.container or ""
    if launcher.container_runtime != "auto":
        return launcher.container_runtime
    if image.endswith(".sif") or (image.startswith(("/", ".")) and not image.endswith(".sqsh")):
        return "apptainer"
    return "pyxis" if launcher.on_slurm else "docker"


def with_absolute_paths(launcher: LauncherSettings) -> LauncherSettings:
    """A set-up line may change the job's folder, and pyxis takes a bare file name for a registry's image."""
    image = launcher.container
    if image and _is_file(image):
        image = str(Path(image).absolute())
    mounts = [str(m) if (m := Mount.parse(text)) and ":" not in m.source else text for text in launcher.mounts]
    return replace(launcher, container=image, mounts=mounts)


def _is_file(image: str) -> bool:
    return "://" not in image and (image.startswith(("/", ".")) or image.endswith((".sif", ".sqsh")))


def container_problems(launcher: LauncherSettings, weights: str) -> Iterator[Problem]:
    image, runtime = launcher.container, runtime_of(launcher)
    if not image:
        return
    if launcher.on_slurm and runtime == "docker":
        cause = "Docker's containers would run outside Slurm's limits, and outlive the job."
        yield Problem("launcher.container_runtime", cause, "use pyxis or apptainer.")
    elif runtime == "pyxis" and not launcher.on_slurm:
        yield Problem("launcher.container_runtime", "pyxis is a part of Slurm.", "add launcher=slurm, or use docker.")
    if image.startswith("-"):
        yield Problem("launcher.container", f"'{image}' is not an image.", "give its name in a registry, or its file.")
    for text in launcher.mounts:
        if not (mount := Mount.parse(text)):
            yield Problem("launcher.mounts", f"'{text}' is not source[:target[:ro]].", "write it like /data:/data:ro.")
        elif runtime == "pyxis" and "," in str(mount):
            yield Problem("launcher.mounts", f"pyxis would split '{text}' at its comma.", "mount a link to it.")
    if runtime == "pyxis" and weights.startswith("/") and re.search("[,:]", weights):
        yield Problem("model.path", f"pyxis cannot mount {weights}, for its comma or colon.", "rename the folder.")
    for name in launcher.container_env:
        if not re.fullmatch(r"\w+", name):
            yield Problem(
                "launcher.container_env", "it takes names only.", "export the value, or put it in a role's env."
            )


def missing_for_container(launcher: LauncherSettings, here: bool) -> Iterator[Problem]:
    """here says that it runs on this machine. An image's file must be seen from here in any case."""
    image, runtime = launcher.container or "", runtime_of(launcher)
    if _is_file(image) and image.endswith((".sif", ".sqsh")) and not os.path.lexists(image):
        yield Problem("launcher.container", f"there is no image {image}.", "give the path of a .sif or .sqsh file.")
    if image and here and not shutil.which(runtime):
        fix = f"install {runtime}, or name another in launcher.container_runtime."
        yield Problem("launcher.container", f"{runtime} is not on PATH.", fix)
    for mount in filter(None, map(Mount.parse, launcher.mounts if here else ())):
        if not os.path.lexists(mount.source):
            yield Problem("launcher.mounts", f"{mount.source} does not exist.", "create it, or remove that mount.")


def needed_mounts(weights: str, written: Sequence[Path], binding: NodeBinding) -> list[Mount]:
    mounts = [Mount(str(path), str(path)) for path in (binding.scratch, *written)]
    if weights.startswith("/"):
        folder = Path(weights)
        folder = folder.parent.parent if folder.parent.name == "snapshots" else folder  # its files link to ../../blobs
        mounts.append(Mount(str(folder), str(folder), read_only=True))
    return mounts


def contained(
    process: Process, launcher: LauncherSettings, binding: NodeBinding, mounts: list[Mount], inherits: Sequence[str]
) -> Process:
    """inherits names variables of the environment that the engine reads."""
    image, runtime = launcher.container, runtime_of(launcher)
    if not image or process.on_host:
        return process
    mounts = list(
        {mount.target: mount for mount in [*mounts, *filter(None, map(Mount.parse, launcher.mounts))]}.values()
    )
    names = list(dict.fromkeys([*inherits, *launcher.container_env]))
    if runtime == "docker":
        name = f"{Path(binding.scratch).name}-{process.name}"
        wrapper = _docker(process, name, mounts, [*_DOCKER_INHERITS, *names])
        argv = (*wrapper, *launcher.container_args, f"--entrypoint={process.argv[0]}", image, *process.argv[1:])
        # The container is the daemon's child, and would outlive a client that is killed.
        return replace(process, argv=argv, cleanup=("docker", "rm", "--force", name))
    wrapper = _apptainer(process, mounts) if runtime == "apptainer" else _pyxis(process, image, mounts, names)
    # In both, the image's own variables would win over inherited ones, and srun sets CUDA_VISIBLE_DEVICES anew.
    assigned = ("env", *(f"{name}={value}" for name, value in process.env.items()))
    return replace(
        process,
        argv=(*wrapper, *launcher.container_args, *[image] * (runtime == "apptainer"), *assigned, *process.argv),
    )


def _docker(process: Process, name: str, mounts: list[Mount], inherits: list[str]) -> list[str]:
    # CUDA IPC between two workers needs each to see the other's GPUs and process.
    gpus = ["--gpus=all"] if process.gpus else []
    return [
        *("docker", "run", "--rm", f"--name={name}", "--network=host", "--ipc=host", "--pid=host", *gpus),
        *("--ulimit=memlock=-1", "--ulimit=nofile=1048576"),
        *(f"--mount={mount.as_csv}" for mount in mounts),
        *(f"--env={variable}" for variable in dict.fromkeys([*process.env, *inherits])),
    ]


def _apptainer(process: Process, mounts: list[Mount]) -> list[str]:
    gpus = ["--nv"] if process.gpus else []
    # Without --no-eval, $(...) in an argument would be run.
    return ["apptainer", "exec", "--no-eval", *gpus, *(f"--mount={mount.as_csv}" for mount in mounts)]


def _pyxis(process: Process, image: str, mounts: list[Mount], inherits: list[str]) -> list[str]:
    listed = ",".join(map(str, mounts))
    return [
        *("srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={process.node}", "--cpu-bind=none"),
        *("--export=ALL", "--unbuffered", f"--container-image={image}", f"--container-mounts={listed}"),
        *("--no-container-entrypoint", *([f"--container-env={','.join(inherits)}"] if inherits else [])),
    ]
