"""srt-slurm's recipes. Schema 1 has `resources` and `backend`; schema 2 has `engine` and `roles`."""

import math
import re
from typing import Any

from engines.problems import suggest
from engines.recipes.backends import BACKENDS
from engines.recipes.stated import FRONTENDS, Command, Deployment, Pool
from engines.topology import ROLES
from orchestrator.config.launcher import LauncherSettings
from orchestrator.recipes.document import Section
from orchestrator.recipes.recipe import Recipe
from orchestrator.recipes.shell import read_flags
from orchestrator.recipes.srt_benchmark import read_benchmark
from sweeps.datasets.text import shown

TOP_KEYS = ("base", "resources", "backend", "roles", "model")
DEFAULT_DYNAMO = "0.8.0"
_LONG_NAMES = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}
_OWN_FOLDER = re.compile(r"(?<![\w/.])/(configs|logs|model)(?![\w.-])")
_NAMED_DIRECTIVES = ("partition", "account", "qos", "constraint", "reservation", "mem")
_REASONS = {
    "setup_script": "pdrun runs nothing from a recipe, so the image must already hold what the script adds",
    "nats_max_payload_mb": "pdrun gives NATS the most that it takes, 64 MB",
    "services": "start any service but etcd and NATS yourself",
    "srun_options": "pdrun starts the job's steps itself",
    "profiling": "use profile.workers",
    "telemetry": "pdrun samples the workers and GPUs itself",
    "observability": "pdrun samples the workers and GPUs itself",
    "nginx": "the client spreads its users over the routers itself",
    "placement": "pdrun places its processes itself",
    "dedicated_node": "pdrun places its processes itself",
    "colocation": "pdrun packs the workers onto the fewest nodes",
    "spread_workers": "pdrun packs the workers onto the fewest nodes; launcher.nodes spreads them",
}


def read_recipe(name: str, file: Section) -> Recipe:
    if (schema := file.text("schema", "1")) not in ("1", "2"):
        raise file.bad("schema", f"{shown(schema)} is not a schema that pdrun knows.", "give a recipe of 1 or 2.")
    model, resources, identity = file.section("model"), file.section("resources"), file.section("identity")
    if not model.text("path"):
        raise model.missing("path", "the model's hub id, folder or alias")
    gpus_per_node = resources.count("gpus_per_node", 4, least=1, most=1024)
    deployment, nodes = _deployment(file, gpus_per_node)
    image, exact_image = model.text("container"), identity.section("container").text("image")
    recipe = Recipe(name, file.source, deployment, gpu=resources.text("gpu_type"))
    recipe.image = image if re.search("[/:]", image) else exact_image or image
    recipe.model, recipe.precision = model.text("path"), model.text("precision")
    recipe.model_repo = identity.section("model").text("repo")
    if recipe.model_repo:
        recipe.settings["model.revision"] = identity.section("model").text("revision") or None
    deployment.versions = identity.texts("frameworks")
    _read_frontend(file, recipe, nodes)
    _read_dynamo(file, recipe)
    _read_job(file, recipe, gpus_per_node)
    read_benchmark(file.section("benchmark"), recipe)
    _note_the_rest(file, recipe)
    return recipe


def _deployment(file: Section, gpus_per_node: int) -> tuple[Deployment, int]:
    """With the number of its nodes."""
    if "roles" in file and "backend" in file:
        raise file.bad("backend", "it is of schema 1, and roles is of schema 2.", "keep one of the two.")
    key = "engine" if "engine" in file or "roles" in file else "backend"
    as_word = isinstance(file.get(key), str)
    engine = Section({"type": file.get(key)}, file.source, key) if as_word else file.section(key)
    backend = engine.text("type", "sglang").lower()
    if backend not in BACKENDS:
        raise engine.bad("type", f"pdrun cannot run {shown(backend)}.", suggest(backend, BACKENDS))
    pools: dict[str, Pool] = {}
    all_nodes = 0
    for role in ROLES:
        read = _role_of_schema_2 if "roles" in file else _role_of_schema_1
        sizes, keys, pool = read(file, engine, backend, role)
        nodes = 0 if sizes.text(keys["nodes"]) == "colocate" else sizes.count(keys["nodes"])
        pool.workers = sizes.count(keys["workers"], int(key == "engine" and bool(sizes.values)), most=10_000)
        if not pool.workers:
            if nodes:
                raise sizes.missing(keys["workers"], "the number of the role's workers")
            continue
        beside_prefill = keys["nodes"] in sizes and "prefill" in pools
        share = pools["prefill"].gpus if beside_prefill and not nodes else nodes * gpus_per_node // pool.workers
        pool.gpus = sizes.count(keys["gpus"], share if nodes or beside_prefill else gpus_per_node, least=1)
        if not pool.gpus:
            raise sizes.bad(keys["workers"], f"{nodes} nodes have no GPU for each of them.", "give more nodes.")
        pool.command.env |= file.texts("environment")
        pools[role], all_nodes = pool, all_nodes + nodes
    if set(pools) not in ({"agg"}, {"prefill", "decode"}):
        cause = f"it has {' and '.join(pools) or 'no'} workers."
        raise file.bad("roles" if key == "engine" else "resources", cause, "give prefill and decode workers, or agg.")
    options = {name: engine.get(name) for name in BACKENDS[backend].srt_options if name in engine}
    options["gpu_type"] = file.section("resources").text("gpu_type").lower()
    deployment = Deployment(backend, pools, srt_options=options, gpus_per_node=gpus_per_node)
    if "mooncake_kv_store" in engine and backend in ("vllm", "sglang"):
        _read_store(engine.section("mooncake_kv_store"), deployment)
    return deployment, all_nodes


def _read_store(store: Section, deployment: Deployment) -> None:
    deployment.store = store.whole("store_config")
    deployment.store_master = read_flags(map(str, store.items("master_extra_args")))
    for pool in deployment.pools.values():
        pool.command.env |= store.texts("env")


def _role_of_schema_1(file: Section, engine: Section, backend: str, role: str) -> tuple[Section, dict[str, str], Pool]:
    """The section that has its sizes, their keys there, and its command."""
    long, configs = _LONG_NAMES[role], engine.section(f"{backend}_config")
    events = engine.get("kv_events_config")
    events = events.get(long) if isinstance(events, dict) else events and role != "agg"
    flags = configs.whole(long) | read_flags(map(str, engine.items(f"{long}_extra_args")))
    pool = Pool(configs.path(long), Command(flags, engine.texts(f"{long}_environment")), kv_events=events)
    keys = {"nodes": f"{role}_nodes", "workers": f"{role}_workers", "gpus": f"gpus_per_{role}"}
    file.section("resources").get(keys["gpus"])
    return file.section("resources"), keys, pool


def _role_of_schema_2(file: Section, engine: Section, backend: str, role: str) -> tuple[Section, dict[str, str], Pool]:
    own = file.section("roles").section(role)
    if "engine" in own:
        raise own.bad("engine", "pdrun runs one engine in all the roles.", "name it once, as the top-level engine.")
    flags = own.whole("args") | read_flags(map(str, own.items("extra_args")))
    pool = Pool(own.path("args"), Command(flags, own.texts("env")), kv_events=own.get("kv_events"))
    return own, {name: name for name in ("nodes", "workers", "gpus")}, pool


def _read_frontend(file: Section, recipe: Recipe, nodes: int) -> None:
    frontend, deployment = file.section("frontend"), recipe.deployment
    kind = frontend.text("type", "dynamo").lower().replace("_", "-")
    if kind not in FRONTENDS:
        raise frontend.bad("type", f"pdrun has no router like {shown(kind)}.", suggest(kind, FRONTENDS))
    deployment.frontend = kind
    deployment.router = Command(frontend.whole("args"), file.texts("environment") | frontend.texts("env"))
    most = frontend.count("num_additional_frontends", 9) + 1
    if frontend.switch("enable_multiple_frontends", True):  # one on each node but the first, which has nginx
        deployment.routers = max(1, min(most, nodes - 1))


def _read_dynamo(file: Section, recipe: Recipe) -> None:
    dynamo, deployment = file.section("dynamo"), recipe.deployment
    source = dynamo.section("source")
    deployment.planes = {plane: dynamo.text(f"{plane}_plane") for plane in ("request", "event")}
    wheels = [dynamo.text("wheel"), source.text("wheel"), source.text("pypi")]
    commits = [dynamo.text("hash"), source.text("rev"), source.text("git")]
    commits += ["its newest commit" * section.switch("top_of_tree") for section in (dynamo, source)]
    version, commit = dynamo.text("version", DEFAULT_DYNAMO), next(filter(None, commits), "")
    version = "" if commit else next(filter(None, wheels), version)
    if dynamo.switch("install", True) and FRONTENDS[deployment.frontend] == "dynamo":
        deployment.versions |= {"dynamo": version} if version else {}
        wanted = f"ai-dynamo=={version}" if version else f"Dynamo, built from {commit},"
        recipe.left_out.append(f"dynamo.install: pdrun installs nothing, so the image must hold {wanted} already.")


def _read_job(file: Section, recipe: Recipe, gpus_per_node: int) -> None:
    slurm, health, directives = file.section("slurm"), file.section("health_check"), file.texts("sbatch_directives")
    launcher: dict[str, Any] = {name: directives.pop(name, None) for name in _NAMED_DIRECTIVES}
    launcher |= {name: slurm.text(name) for name in ("partition", "account") if name in slurm}
    launcher["time_min"] = _minutes(slurm) if "time_limit" in slurm else None
    if health.values:
        launcher["startup_timeout_s"] = health.count("max_attempts", 180, 1) * health.count("interval_seconds", 10, 1)
    for name, gpus in (("cpus-per-task", gpus_per_node), ("cpus-per-gpu", 1)):
        if directives.get(name, "").isdecimal():
            launcher["cpus_per_gpu"] = max(1, int(directives.pop(name)) // gpus)
    launcher["exclusive"] = directives.pop("exclusive", None) is not None or None
    for name, value in directives.items():
        if problem := next(LauncherSettings("slurm", sbatch={name: value}).problems(), None):
            recipe.left_out.append(f"sbatch_directives.{name}: {problem.cause[:-1]}; {problem.fix}")
        else:
            launcher.setdefault("sbatch", {})[name] = value or True
    mounts = [*map(str, file.items("extra_mount")), *map(":".join, file.texts("container_mounts").items())]
    launcher["mounts"] = mounts or None
    recipe.settings |= {f"launcher.{name}": value for name, value in launcher.items()}


def _minutes(slurm: Section) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    text = slurm.text("time_limit")
    if not re.fullmatch(r"([0-9]{1,4}-)?[0-9]{1,6}(:[0-9]{1,2}){0,2}", text):
        raise slurm.bad("time_limit", f"{shown(text)} is not a time.", "write it like 04:00:00.")
    days, _, clock = text.rpartition("-")
    parts = list(map(int, clock.split(":")))
    seconds = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return max(1, int(days or 0) * 1440 + math.ceil(sum(map(int.__mul__, parts, seconds)) / 60))


def _note_the_rest(file: Section, recipe: Recipe) -> None:
    by_reason: dict[str, list[str]] = {}
    for key in file.unread():
        reason = next((reason for word, reason in _REASONS.items() if word in key), "pdrun has no such setting")
        by_reason.setdefault(reason, []).append(key)
    recipe.left_out += (f"{', '.join(keys)}: {reason}." for reason, keys in by_reason.items())
    commands = [pool.command for pool in recipe.deployment.pools.values()]
    values = {name: str(value) for command in commands for name, value in (command.flags | command.env).items()}
    for name, value in values.items():
        if (folder := _OWN_FOLDER.search(value)) and not name.startswith("model"):
            fix = f"give one with launcher.mounts=FOLDER:{folder[0]}"
            recipe.left_out.append(f"{name}: it is kept, but names srt-slurm's own {folder[0]} folder; {fix}.")
        if re.search(r"\{node(_id)?\}", value):
            recipe.left_out.append(f"{name}: it is kept as text, where srt-slurm would put in each node's name.")
