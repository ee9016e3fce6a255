"""Reads the published recipes with none of the importer's code, and holds a plan against what they say."""

import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import yaml

# Addresses, ports, ranks, the role and where the weights lie.
_WIRING = """
model model-path host port http-port nccl-port dist-init-addr disaggregation-bootstrap-port disaggregation-mode nnodes
node-rank headless master-addr master-port data-parallel-rpc-port data-parallel-address data-parallel-size-local
data-parallel-start-rank extra-engine-args config http-host namespace request-plane event-plane discovery-backend
is-prefill-worker is-decode-worker connector VLLM_NIXL_SIDE_CHANNEL_PORT VLLM_NIXL_SIDE_CHANNEL_HOST DYN_STORE_KV
DYN_VLLM_KV_EVENT_PORT
"""
# What every worker is told, whether or not its recipe does, and what srt-slurm adds by itself.
_ALWAYS = """
served-model-name max-model-len context-length tensor-parallel-size revision trust-remote-code kv-transfer-config
disaggregation-transfer-backend kv-events-config data-parallel-hybrid-lb publish-events-and-metrics
"""
WIRING, ALWAYS = _WIRING.split(), _ALWAYS.split()
SGLANG_NAMES = {
    **dict.fromkeys(("tp", "tp-size"), "tensor-parallel-size"),
    **dict.fromkeys(("dp", "dp-size"), "data-parallel-size"),
    **dict.fromkeys(("ep", "ep-size"), "expert-parallel-size"),
    "pp-size": "pipeline-parallel-size",
}


@dataclass
class Wanted:
    workers: int
    gpus: int
    flags: dict
    env: dict
    settings: dict = field(default_factory=dict)


@dataclass
class Variant:
    source: str
    roles: dict
    router: Wanted
    benchmark: dict = field(default_factory=dict)

    @property
    def disaggregated(self):
        return "agg" not in self.roles


def variants(path):
    documents = [each for each in yaml.load_all(Path(path).read_text(), yaml.CSafeLoader) if each]
    if "kind" in documents[0]:
        return [_graph(str(path), documents)]
    (file,) = documents
    if "base" not in file:
        return [_srt(str(path), file)]
    found = []
    for key, change in file.items():
        if key.startswith("override_"):
            found.append(_srt(f"{path}, {key}", _over(file["base"], change)))
        for row in range(_rows(change) if key.startswith("zip_") else 0):
            found.append(_srt(f"{path}, {key}[{row}]", _over(file["base"], change, row)))
    return found or [_srt(f"{path}, base", file["base"])]


def _rows(value):
    if isinstance(value, dict):
        return max(map(_rows, value.values()), default=0)
    return len(value) if isinstance(value, list) else 0


def _over(base, change, row=None):
    result = dict(base)
    for key, value in change.items():
        if row is not None and isinstance(value, list):
            result = _over(result, {key: value[min(row, len(value) - 1)]})
        elif isinstance(value, dict):
            result[key] = _over(base.get(key) or {}, value, row)
        else:
            result[key] = value
            if value is None:
                del result[key]
    return result


def _srt(source, recipe):
    sizes, backend, frontend = recipe["resources"], recipe["backend"], recipe.get("frontend") or {}
    engine, everywhere, roles = backend.get("type", "sglang"), recipe.get("environment") or {}, {}
    for role, long in (("prefill", "prefill"), ("decode", "decode"), ("agg", "aggregated")):
        if workers := sizes.get(f"{role}_workers"):
            gpus = sizes.get(f"gpus_per_{role}") or sizes[f"{role}_nodes"] * sizes["gpus_per_node"] // workers
            given = backend.get(f"{engine}_config", {}).get(long) or {}
            env = (backend.get(f"{long}_environment") or {}) | everywhere
            env |= backend.get("mooncake_kv_store", {}).get("env", {})
            flags, settings = ({}, given) if engine == "trtllm" else (given, {})
            roles[role] = Wanted(workers, gpus or roles["prefill"].gpus, flags, env, settings)
    nodes = sum(sizes.get(f"{role}_nodes", 0) for role in roles)
    several = frontend.get("enable_multiple_frontends", True) and nodes > 1
    count = min(frontend.get("num_additional_frontends", 9) + 1, nodes - 1) if several else 1
    router = Wanted(count, 0, frontend.get("args") or {}, everywhere | (frontend.get("env") or {}))
    return Variant(source, roles, router, recipe.get("benchmark", {}))


def _graph(source, documents):
    (spec,) = (each["spec"] for each in documents if each["kind"] == "DynamoGraphDeployment")
    maps = {each["metadata"]["name"]: each["data"] for each in documents if each["kind"] == "ConfigMap"}
    variant = Variant(source, {}, Wanted(1, 0, {}, {}))
    for part in spec.get("components") or spec["services"].values():
        pod = part.get("extraPodSpec") or part["podTemplate"]["spec"]
        container = pod.get("mainContainer") or pod["containers"][0]
        entries = [*spec.get("envs", []), *spec.get("env", []), *part.get("envs", []), *container.get("env", [])]
        env = {entry["name"]: entry["value"] for entry in entries if "value" in entry}
        words = [*container.get("command", []), *container.get("args", [])]
        if "-m" not in words and words:
            script = words[-1].replace("\\\n", " ")
            array = re.search(r"\w+=\(([^)]*)\)", script)
            script = re.sub(r'"\$\{\w+\[@\]\}"', array[1] if array else "", script)
            words = [Template(word).safe_substitute(env) for word in shlex.split(script.rpartition(" -m ")[2])]
        flags = flags_of(words)
        files = {
            name: text
            for volume in pod.get("volumes", [])
            for name, text in maps.get(volume.get("configMap", {}).get("name"), {}).items()
        }
        read = {
            key: yaml.safe_load(files[Path(flags[key]).name]) for key in ("config", "extra-engine-args") if key in flags
        }
        limits = (part.get("resources") or container.get("resources") or {}).get("limits", {})
        gpus = int(limits.get("gpu") or limits.get("nvidia.com/gpu") or 0) * part.get("multinode", {}).get(
            "nodeCount", 1
        )
        flags = read.get("config", {}) | flags
        wanted = Wanted(part["replicas"], gpus, flags, env, read.get("extra-engine-args", {}))
        kind = part.get("subComponentType") or part.get("componentType") or part["type"]
        if kind == "frontend":
            variant.router = wanted
        elif kind != "epp":
            variant.roles[flags.get("disaggregation-mode", kind)] = wanted
    return variant


def flags_of(argv):
    flags, values = {}, []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = flags[name] = [value] * bool(equals)
        else:
            values.append(word)
    return {name: values[0] if len(values) == 1 else values or True for name, values in flags.items()}


def differences(variant, job):
    processes = job.plan().processes
    for role, wanted in variant.roles.items():
        own = [process for process in processes if process.role == role]
        sizes = {}
        for process in own:
            sizes.setdefault(process.name.partition(".")[0], []).extend(process.gpus)
        if list(map(len, sizes.values())) != [wanted.gpus] * wanted.workers:
            yield f"{role} has {list(map(len, sizes.values()))} GPUs, not {wanted.workers} x {wanted.gpus}"
        for process in own:
            yield from (f"{role}: {text}" for text in _process_differences(wanted, process, strict=True))
    routers = [process for process in processes if process.role == "router"]
    if len(routers) != variant.router.workers:
        yield f"{len(routers)} routers, not {variant.router.workers}"
    for router in routers:
        yield from (f"router: {text}" for text in _process_differences(variant.router, router, strict=False))
    if variant.benchmark.get("type") == "sa-bench":
        yield from _load_differences(variant.benchmark, job.config)


def _process_differences(wanted, process, strict):
    def named(flags):
        names = SGLANG_NAMES if "sglang" in " ".join(process.argv[:3]) else {}
        return {names.get(name := typed.replace("_", "-"), name): value for typed, value in flags.items()}

    planned, flags = named(flags_of(process.argv)), named(wanted.flags)
    settings = yaml.safe_load(process.files.get("engine.yaml", "{}"))
    for name, value in flags.items():
        found = planned.get(name, settings.get(name.replace("-", "_")))
        if name not in WIRING and not _same(name, value, found):
            yield f"--{name} is {found}, not {value}"
    reasons = {name.lstrip("-") for name in named(process.added)}
    if strict and "dynamo.mocker" not in process.argv:
        yield from (f"--{name} is added" for name in planned.keys() - {*flags, *WIRING, *ALWAYS} - reasons)
    yield from _setting_differences(wanted.settings, settings)
    for name, value in wanted.env.items():
        if name not in WIRING and process.env.get(name, "").lower() != str(value).lower():
            yield f"{name} is {process.env.get(name)}, not {value}"


def _setting_differences(wanted, planned):
    for name, value in wanted.items():
        if isinstance(value, dict) and isinstance(planned.get(name), dict):
            yield from _setting_differences(value, planned[name])
        elif planned.get(name, "missing") != value:
            yield f"{name} is {planned.get(name, 'missing')}, not {value}"


def _same(name, wanted, found):
    if wanted is None or wanted is False:
        return found is None
    if isinstance(wanted, list):
        return list(map(str, wanted)) == (found if isinstance(found, list) else [found])
    wanted, found = _value(wanted), _value(found)
    if name == "kv-events-config" and found:
        return wanted | {"endpoint": ""} == found | {"endpoint": ""}
    return wanted == found


def _value(text):
    try:
        return json.loads(text)
    except (TypeError, ValueError):
        return text


def _load_differences(benchmark, config):
    users, load, workload = benchmark["concurrencies"], config.load, config.workload
    users = list(map(int, users if isinstance(users, list) else str(users).split("x")))
    if set(users) != {level.concurrency for level in load.levels}:
        yield f"the load is {load.levels}, not {users}"
    ratio = benchmark.get("random_range_ratio", 0.8)
    for name, length in (("isl", workload.input_length), ("osl", workload.output_length)):
        if (length.low, length.high) != (int(benchmark[name] * ratio), benchmark[name]):
            yield f"{name} is {length}"
