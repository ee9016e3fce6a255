"""Wraps an engine's command in its container. The agent stays on the host, so an image needs no pdrun.

Variables go in by name, never by value, since some of them are secrets.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engines.problems import Problem
from engines.process import Process
from orchestrator.config.launcher import LauncherSettings
from orchestrator.job.mounts import Mount, in_order
from orchestrator.masking import REFERENCE
from orchestrator.node.environment import CACHES

# Docker passes nothing in unasked. These are what pdrun's nodes add, and the usual secrets.
_DOCKER_INHERITS = ("HF_TOKEN", "no_proxy", "NO_PROXY", "PYTHONUNBUFFERED", *CACHES)
_ONE_TASK = ("srun", "--overlap", "--mpi=none", "--cpu-bind=none", "--export=ALL", "--unbuffered")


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


@dataclass(frozen=True)
class Container:
    launcher: LauncherSettings
    mounts: Sequence[Mount] = ()
    """Beside the user's own."""
    inherits: Sequence[str] = ()
    """Variables of the environment that the engine reads."""
    owner: str = "JOB"
    """The job, for whose deployments pyxis keeps the image unpacked."""

    @property
    def image_id(self) -> str:
        return hashlib.sha256(os.fsencode(self.launcher.container or "")).hexdigest()[:8]

    @property
    def name(self) -> str:
        return f"pdrun-{self.owner}-{self.image_id}"

    def unpacking(self, node: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """The commands that unpack the image on a node and that remove it there; None if the runtime needs neither."""
        if not self.launcher.container or runtime_of(self.launcher) != "pyxis":
            return None
        unpack = replace(self, mounts=()).around(Process("unpack", "service", node, ("true",), "", ())).argv
        # pyxis removes a named container itself only where the site sets container_scope=job, under another name.
        return unpack, ("enroot", "remove", "--force", f"pyxis_{self.name}")

    def around(
        self, process: Process, srun: Sequence[str] = (), label: str = "pdrun", reads_input: bool = False
    ) -> Process:
        """srun is the step that starts its tasks, if it has one. label tells it from those of other deployments."""
        launcher, image = self.launcher, self.launcher.container
        runtime = runtime_of(launcher) if image else None
        if process.on_host or not (image or srun):
            return process
        mounts = in_order([*self.mounts, *filter(None, map(Mount.parse, launcher.mounts))])
        binds = [f"--mount={mount.as_csv}" for mount in mounts]
        secret = [name for name, value in process.env.items() if REFERENCE.search(value)]
        names = list(dict.fromkeys([*self.inherits, *launcher.container_env, *secret]))
        if image and runtime == "docker":
            name = f"{label}-{process.name}"
            options = [*binds, *["--interactive"] * reads_input, *launcher.container_args]
            argv = (*_docker(process, name, names), *options, f"--entrypoint={process.argv[0]}", image)
            # The container is the daemon's child, and would outlive a client that is killed.
            return replace(process, argv=(*argv, *process.argv[1:]), cleanup=("docker", "rm", "--force", name))
        wrapper = list(srun)
        if image and runtime == "apptainer":  # without --no-eval, $(...) in an argument would be run
            gpus = ["--nv"] if process.gpus else []
            wrapper += ["apptainer", "exec", "--no-eval", *gpus, *binds, *launcher.container_args, image]
        elif image:
            wrapper = wrapper or [*_ONE_TASK, "--nodes=1", "--ntasks=1", f"--nodelist={process.node}"]
            wrapper += [*self._pyxis(mounts, names), *launcher.container_args]
        # The image's own variables would win over inherited ones, and srun sets CUDA_VISIBLE_DEVICES anew.
        assigned = ("env", *(f"{name}={value}" for name, value in process.env.items() if name not in secret))
        return replace(process, argv=(*wrapper, *assigned, *process.argv))

    def _pyxis(self, mounts: list[Mount], inherits: list[str]) -> list[str]:
        # Without no_exec, a step would join a running worker's namespaces, and get its mounts.
        options = {
            "image": self.launcher.container,
            "name": f"{self.name}:no_exec",
            "mounts": ",".join(map(str, mounts)),
            "env": ",".join(inherits),
        }
        return [
            *(f"--container-{name}={value}" for name, value in options.items() if value),
            "--no-container-entrypoint",
        ]


def _docker(process: Process, name: str, inherits: list[str]) -> list[str]:
    # CUDA IPC between two workers needs each to see the other's GPUs and process.
    gpus = ["--gpus=all"] if process.gpus else []
    return [
        *("docker", "run", "--rm", f"--name={name}", "--network=host", "--ipc=host", "--pid=host", *gpus),
        *("--ulimit=memlock=-1", "--ulimit=nofile=1048576"),
        *(f"--env={variable}" for variable in dict.fromkeys([*process.env, *_DOCKER_INHERITS, *inherits])),
    ]
