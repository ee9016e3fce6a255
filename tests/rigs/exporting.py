"""Exports in the test's own process, read back as the kubelet and the operators would read them."""

import itertools
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import yaml

from engines.flags import json_map
from engines.process import Process
from engines.trtllm.dialect import TRTLLM
from orchestrator.commands.import_recipes import read_experiments, write_experiments
from orchestrator.export.handover import Source, hand_over
from orchestrator.export.options import Options
from orchestrator.export.text import as_yaml
from orchestrator.recipes.shell import read_flags
from tests.rigs.engines.grids import ROOMY
from tests.rigs.planning import job_for

POD_IP, LEADER = "192.0.2.7", "leader.invalid"


def config_for(line, node_size=8):
    config = job_for(ROOMY, *line.split()).config
    return replace(config, hardware=replace(config.hardware, gpus_per_node=node_size))


def exported(config, to, **options):
    """The manifests' text, and the notes."""
    handover = hand_over(Source(config, "from a test"), Options(to, **{"image": "runtime:latest"} | options))
    return as_yaml(handover.manifests), "\n".join(handover.notes)


def documents(text):
    return list(yaml.load_all(text, yaml.CSafeLoader))


def imported(*texts):
    """The config that `pdrun import` makes of each."""
    files = [Path(f"graph-{number}.yaml") for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    paths = write_experiments(read_experiments(files), Path("imported"))
    return [config_for(f"--config-dir=imported experiment={path.stem}") for path in paths]


def templates(text):
    """The role, the number of nodes, the rank and the template of every pod of one worker of each role."""
    resource = documents(text)[-1]
    for part in resource["spec"].get("components", ()):
        role = {"frontend": "router", "worker": "agg"}.get(part["type"], part["type"])
        yield role, part.get("multinode", {}).get("nodeCount", 1), 0, part["podTemplate"]
    alone = [{"name": "agg", "spec": resource["spec"]}] if resource["kind"] == "LeaderWorkerSet" else ()
    for role in resource["spec"].get("roles", alone):
        group = role["spec"]["leaderWorkerTemplate"]
        for rank in range(group["size"]):
            template = group["workerTemplate"] if rank else group.get("leaderTemplate", group["workerTemplate"])
            yield role["name"], group["size"], rank, template


def started(text, secrets=None):
    """The process that each of those pods starts. Its node is the number of nodes of its worker."""
    for role, nodes, rank, template in templates(text):
        [container] = template["spec"]["containers"]
        injected, env = {"LWS_LEADER_ADDRESS": LEADER, "LWS_WORKER_INDEX": str(rank)}, {}
        for entry in container["env"]:
            if "value" in entry:
                env[entry["name"]] = _expanded(entry["value"], injected | env)
            elif "fieldRef" in entry["valueFrom"]:
                env[entry["name"]] = POD_IP
            elif not (secret := entry["valueFrom"]["secretKeyRef"]).get("optional"):
                env[entry["name"]] = secrets[secret["key"]]
        argv = [_expanded(word, injected | env) for word in (*container["command"], *container["args"])]
        if argv[0] == "sh":  # the real shell, with printf in the engine's place
            words = subprocess.check_output([*argv[:4], "/usr/bin/printf", r"%s\0", *argv[4:]], env=injected, text=True)
            argv = words.split("\0")[:-1]
        gpus = int(container.get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0))
        yield Process(f"{role}.{rank}", role, str(nodes), tuple(argv), "", (), tuple(range(gpus)), env, rank)


def _expanded(text, env):
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]), text)


def workers(text):
    """What a graph's pods run, whatever the order of their flags, variables and settings."""
    replicas = [part["replicas"] for part in documents(text)[-1]["spec"]["components"]]
    files = [yaml.safe_load(file) for each in documents(text)[:-1] for file in each["data"].values()]
    pods = list(started(text))
    flags = list(map(flags_of, pods))
    for place, settings in enumerate(files, 1):  # TensorRT-LLM takes some settings as flags too
        flags[place] = TRTLLM.given({f"--{name}": value for name, value in flags[place].items()} | settings)
    return replicas, flags, [(each.role, each.node, each.gpus, each.env, each.argv[:3]) for each in pods]


def flags_of(process):
    flags = itertools.dropwhile(lambda word: not word.startswith("--"), process.argv)
    return {name: json_map(value) or value for name, value in read_flags(list(flags)).items()}
