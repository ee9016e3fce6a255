"""A stated deployment as the keys of pdrun's engine, topology and model.

Flags stay in a role's args as the recipe has them. Wiring is left to pdrun, and the sizes and limits that one
would sweep become keys, which spell the same flags again.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from engines.adapter import EngineSettings
from engines.dynamo import frontend
from engines.dynamo.adapter import Dynamo
from engines.dynamo.runtime import PLANES, WIRING_ENV
from engines.flags import Flags, passed_flags
from engines.flags.dialect import lookup
from engines.flags.read_back import read_back
from engines.model import Model
from engines.problems import BadInput, Problem
from engines.recipes.backends import BACKENDS
from engines.recipes.stated import FRONTENDS, Deployment, Pool
from engines.routers import LISTENING_FLAGS
from engines.topology import PARALLELISMS, Role, Topology

MOST_ROUTERS = 64
# What srt-slurm gives the master of a Mooncake store.
STORE_MASTER = {"eviction_high_watermark_ratio": 0.9, "default_kv_lease_ttl": 10000, "rpc_thread_num": 16}
_MODEL_FLAGS = ("model", "model-path")
_ROLE_FLAGS = ("disaggregation-mode", "is-prefill-worker", "is-decode-worker")
_VERSION = r"[01]\.\d+\.\d+[\w.+]*"


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key. A group's name alone chooses its preset."""
    model: str = ""
    served_name: str = ""
    """These two are as the workers' flags give them."""
    left_out: list[str] = field(default_factory=list)


def translate(deployment: Deployment) -> Translation:
    """Raises BadInput, under the recipe's own keys, for a flag whose value cannot be read."""
    translator = _Translator(deployment)
    translator.engine()
    translator.routers()
    translator.roles()
    if translator.wiring:
        translator.result.left_out.append(f"{', '.join(dict.fromkeys(translator.wiring))}: pdrun wires the processes.")
    return translator.result


class _Translator:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.result = deployment, Translation()
        self.settings, self.notes = self.result.settings, self.result.left_out
        self.backend, self.name = BACKENDS[deployment.backend], FRONTENDS[deployment.frontend]
        self.dialect = Dynamo.dialect(EngineSettings(backend=deployment.backend))
        self.wiring: list[str] = []

    def engine(self) -> None:
        deployment, settings, backend = self.deployment, self.settings, self.deployment.backend
        if self.name not in ("dynamo", backend):
            cause = f"{deployment.frontend} cannot stand before workers of {backend}."
            raise BadInput(Problem("frontend.type", cause, "use dynamo, or the engine's own router."))
        dynamo, own = _versions(deployment)
        settings["engine"] = "trtllm" if backend == "trtllm" else self.name
        if self.name == "dynamo":
            settings["engine.backend"] = None if backend == "trtllm" else backend
            settings |= {"engine.version": dynamo, "engine.backend_version": own}
        else:
            settings |= {"engine.version": own, "engine.router": None if deployment.frontend == "vllm" else "native"}
        settings["engine.tuning"] = False
        if deployment.frontend == "trtllm-serve":
            self.notes.append("frontend.type: Dynamo's frontend and workers take the place of trtllm-serve.")
        if deployment.store_master is not None and self.name == "dynamo":
            settings["engine.mooncake_store"] = deployment.store
            settings["engine.mooncake_master_args"] = STORE_MASTER | passed_flags(deployment.store_master, "_")
        elif deployment.store_master is not None:
            self.notes.append("mooncake_kv_store: pdrun starts a store only under Dynamo.")

    def routers(self) -> None:
        deployment, settings = self.deployment, self.settings
        flags = {name: value for name, value in passed_flags(deployment.router.flags).items() if value is not False}
        env = self._env(deployment.router.env, WIRING_ENV)
        if self.name == "dynamo":
            self._planes(flags, env)
            mode = flags.pop("router-mode", None) or env.get("DYN_ROUTER_MODE", "round-robin")
            routing = next((name for name, own in frontend.ROUTER_MODES.items() if own == mode), None)
            settings["engine.routing"] = None if routing == "round_robin" else routing
            flags |= {} if routing else {"router-mode": mode}
        elif deployment.frontend != "vllm":
            settings["engine.routing"] = "kv_aware"  # the default of both engines' routers
        wiring = frontend.WIRING if self.name == "dynamo" else LISTENING_FLAGS
        self.wiring += (name for name in flags if name in wiring)
        settings["engine.routers"] = min(deployment.routers, MOST_ROUTERS) if deployment.routers > 1 else None
        settings["engine.router_args"] = {name: value for name, value in flags.items() if name not in wiring}
        settings["engine.router_env"] = env

    def _planes(self, flags: Flags, env: dict[str, str]) -> None:
        """A process's own variable would win over the recipe's key, and pdrun gives it to all of them."""
        commands = [pool.command for pool in self.deployment.pools.values()]
        for plane, variable in zip(("request", "event"), PLANES, strict=True):
            typed = [passed_flags(own).get(f"{plane}-plane") for own in (flags, *(each.flags for each in commands))]
            chosen = next(filter(None, typed), self.deployment.planes.get(plane))
            if plane == "request" and chosen == "nats":
                self.settings["engine.nats"] = True
            elif chosen and chosen != "tcp":
                env.setdefault(variable, str(chosen))

    def roles(self) -> None:
        roles = {name: self._role(name, pool) for name, pool in self.deployment.pools.items()}
        if "agg" not in roles:
            self.settings["engine.transfer"] = self.backend.transfer
        for flag, key, values in self.backend.model_keys:
            typed = [lookup(role.args, flag) for role in roles.values()]
            if typed[0] in values and typed[0] == typed[-1]:
                self.settings[key] = typed[0]
                for role in roles.values():
                    role.args = _without(role.args, flag)
            elif any(typed):
                self.settings.pop(key, None)
        self.settings["topology"] = Topology(None, **roles).label
        for name, role in roles.items():
            given = {key: value for key, value in vars(role).items() if value != getattr(Role(), key)}
            for key in sorted(given.keys() - {"workers", *PARALLELISMS}, key=lambda key: (key in ("args", "env"), key)):
                self.settings[f"topology.{name}.{key}"] = given[key]

    def _role(self, name: str, pool: Pool) -> Role:
        args = self._args(name, pool)
        read = self._read(name, pool, args)
        role = Role(pool.workers, env=self._env(pool.command.env, ("CUDA_VISIBLE_DEVICES", *self.dialect.wiring_env)))
        keys = dict(self.backend.keys(read))
        for typed in list(args):
            if key := keys.get(self.dialect.name(typed)):
                setattr(role, key, getattr(read, key))
                del args[typed]
        role.args, role.dp = args, read.dp if "tp" in keys.values() else role.dp
        if pool.gpus not in (0, read.gpus_per_worker) and self.deployment.backend != "mocker":
            sizes = f"{pool.gpus} GPUs, and its flags use {read.gpus_per_worker}"
            self.notes.append(f"{pool.key}: the recipe gives each {name} worker {sizes}, which is what it gets.")
        return role

    def _args(self, name: str, pool: Pool) -> Flags:
        args = {}
        for typed, value in self.backend.args(name, pool, self.deployment, self.notes).items():
            known = self.dialect.name(typed)
            if known == self.dialect.name_flag:
                self.result.served_name = str(value[0] if isinstance(value, list) and value else value)
            if known in _MODEL_FLAGS:
                self.result.model = str(value)
            elif known not in self.dialect.wiring:
                args[typed] = value
            elif known not in _ROLE_FLAGS:
                self.wiring.append(typed)
        return args

    def _read(self, name: str, pool: Pool, args: Flags) -> Role:
        """The role with the keys that its flags mean."""
        try:
            alone = Topology(None, **{name: Role(pool.workers, args=args)})
            return read_back(self.dialect, EngineSettings(), Model(), alone)[2].roles[name]
        except BadInput as error:
            raise BadInput(*(Problem(pool.key, each.cause, each.fix) for each in error.problems)) from None

    def _env(self, env: dict[str, str], wiring: tuple[str, ...]) -> dict[str, str]:
        self.wiring += (name for name in env if name in wiring)
        return {name: value for name, value in env.items() if name not in wiring}


def _without(args: Flags, path: str) -> Flags:
    first, dot, rest = path.partition(".")
    kept = args | {first: _without(args[first], rest) if dot else {}}
    return {name: value for name, value in kept.items() if name != first or value}


def _versions(deployment: Deployment) -> tuple[str | None, str | None]:
    """Dynamo's and the engine's: as the recipe states them, or else as its image's tag does."""
    stated = {name: version for name, version in deployment.versions.items() if re.fullmatch(_VERSION, version)}
    image = deployment.image.rpartition("/")[2].partition("@")[0]
    tag = re.search(r"(?:^|[:-])v?([01]\.\d+\.\d+(?:rc\d+)?)(.*)", image)
    tagged = tag and tag[1] + (".dev" if "dev" in tag[2] else "")
    of_dynamo = "ai-dynamo" in deployment.image or "-runtime:" in image
    own = stated.get("tensorrt_llm" if deployment.backend == "trtllm" else deployment.backend)
    return stated.get("dynamo", tagged if of_dynamo else None), own or (None if of_dynamo else tagged)
