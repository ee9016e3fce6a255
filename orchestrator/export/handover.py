"""From a resolved config to its manifests, with what the platform's owner must be told."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from engines.adapter import Serving
from engines.export.dynamo import for_dynamo, version_in
from engines.export.llm_d import for_llm_d
from engines.export.pods import Export, Group
from engines.problems import BadInput, Problem
from engines.process import Share, Worker
from engines.topology import Role
from orchestrator.config.schema import Config
from orchestrator.export import dynamo, llm_d
from orchestrator.export.options import LONGEST_NAME, Options
from orchestrator.export.pods import HUB_TOKEN, Manifest, secret_keys
from orchestrator.facts.checkpoint import is_placeholder
from orchestrator.job.placement import share_size
from orchestrator.masking import holds_secret

_OF_ONE_CLUSTER = re.compile(r"_(IFNAME|NET_DEVICES|IB_HCA|HCA_LIST|GID_INDEX)$")


@dataclass(frozen=True)
class Source:
    """The deployment that is exported."""

    config: Config
    basis: str
    """What is known of its speed, as the end of a sentence."""
    versions: dict[str, str] = field(default_factory=dict)
    sweep: tuple[str, ...] = ()
    """The arguments that send its requests again."""


@dataclass(frozen=True)
class Handover:
    manifests: list[Manifest]
    notes: list[str]
    find_pods: str
    check: str


def hand_over(source: Source, options: Options) -> Handover:
    config = source.config
    options = replace(options, name=options.name or _name(config))
    hardware = replace(config.hardware, gpus_per_node=options.gpus_per_node or config.hardware.node_size)
    serving = Serving(config.model, hardware, config.topology, config.engine, _weights(config, options))
    workers = [_worker(name, role, serving) for name, role in config.topology.roles.items()]
    if options.to == "dynamo":
        export = for_dynamo(serving, source.versions, workers, options.version or version_in(options.image))
    else:
        export = for_llm_d(serving, source.versions, workers)
    for group in export.groups:
        if any(map(holds_secret, (*group.pod.args, *group.pod.files.values()))):
            cause = f"a flag of the {group.role} holds what looks like a secret, and a manifest is no place for one."
            raise BadInput(Problem("export", cause, "export a dry run that gives it as a variable."))
    form = dynamo if options.to == "dynamo" else llm_d
    notes = [*export.notes, *_cluster_notes(config, serving, export, options)]
    if options.to == "llm-d":
        notes.append(f"Have llm-d's router select the pods with the label {form.pod_label(options)}.")
    check = ["pdrun", f"endpoint={form.router_url(options)}", *source.sweep, *_attach_words(config, export)]
    find_pods = f"kubectl get pods -o wide -l {form.pod_label(options)}"
    return Handover(form.manifests(export, options), notes, find_pods, shlex.join(check))


def _name(config: Config) -> str:
    """It ends with the GPU, which `pdrun import` reads back."""
    model, gpu = (
        re.sub("[^a-z0-9]+", "-", (text or "").rstrip("/").rpartition("/")[2].lower()).strip("-")
        for text in (config.model.name or config.model.path, config.hardware.name)
    )
    gpu = gpu[: LONGEST_NAME // 2]
    model = re.sub("^[^a-z]+", "", model)[: LONGEST_NAME - len(gpu) - 1].strip("-")
    return f"{model or 'model'}-{gpu}".strip("-")


def _weights(config: Config, options: Options) -> str:
    weights = options.weights or config.model.path or ""
    if is_placeholder(weights):
        raise BadInput(Problem("weights", f"{weights} stands for a recipe's alias.", "add weights=HUB_ID_OR_FOLDER."))
    return weights


def _worker(name: str, role: Role, serving: Serving) -> Worker:
    """One stands for all of its role."""
    hardware = serving.hardware
    size = role.gpus_per_worker if hardware.is_cpu else share_size(role, hardware.node_size)
    gpus = () if hardware.is_cpu else tuple(range(size))
    shares = (Share(f"{name}-{rank}.invalid", gpus) for rank in range(role.gpus_per_worker // size))
    return Worker(name, name, role, tuple(shares))


def _cluster_notes(config: Config, serving: Serving, export: Export, options: Options) -> Iterator[str]:
    groups, hardware, launcher = export.groups, serving.hardware, config.launcher
    on_gpus, spans = any(group.gpus for group in groups), any(group.nodes > 1 for group in groups)
    if (context := config.model.context_len) < config.model.shape.context:
        yield (
            f"Requests of over {context:,} tokens are refused, as in the run; the model takes "
            f"{config.model.shape.context:,}. For more, export a dry run with model.max_len=N."
        )
    if hardware.node_size != config.hardware.node_size:
        yield f"The run's nodes have {config.hardware.node_size} GPUs, and these have {hardware.node_size}."
    if on_gpus and not options.selector:
        yield f"Nothing keeps the pods to {hardware.name} GPUs. On a mixed cluster, add selector.LABEL=VALUE."
    if on_gpus and (spans or config.topology.disaggregated):
        if hardware.multi_node_nvlink:
            yield "NVLink joins pods only within a ComputeDomain. Add your cluster's claim to them."
        if not any("/" in name for name in options.resources):
            yield "The pods ask for no RDMA device, so they may fall back to TCP. Add one, like resources.rdma/ib=1."
    drafts = (config.model.speculative.draft or "",)
    for folder in (path for path in (serving.weights, *drafts) if path.startswith(("/", ".", "~"))):
        if not (options.volume and f"{folder}/".startswith(f"{options.mount[1].rstrip('/')}/")):
            yield f"No volume holds {folder}. Add volume=CLAIM:/FOLDER, and weights= if the model lies elsewhere there."
    if not options.volume and not serving.weights.startswith(("/", ".", "~")):
        yield f"Each pod downloads {serving.weights}. With volume=CLAIM they share one copy."
    names = dict.fromkeys(name for group in groups for name in group.pod.env)
    if own := [name for name in names if _OF_ONE_CLUSTER.search(name)]:
        yield f"Check {', '.join(own)}: the values name the devices of the run's cluster."
    if unused := [key for key in ("setup", "mounts", "container_env", "container_args") if getattr(launcher, key)]:
        yield f"These are left out: {', '.join(f'launcher.{key}' for key in unused)}."
    keys = dict.fromkeys(key for group in groups for key in secret_keys(group.pod))
    needed = f"must hold {', '.join(keys)}" if keys else f"may hold {HUB_TOKEN}, for a gated model"
    yield f"The Secret {options.secret} {needed}."


def _attach_words(config: Config, export: Export) -> Iterator[str]:
    if any(group.gpus for group in export.groups):
        yield f"gpus={config.topology.gpus}"
    if export.backend != "mocker":
        yield f"topology={config.topology.label}"
        for group in export.groups:
            if group.role != "router":
                yield f"telemetry.urls.{group.role}=[{','.join(_metrics_urls(group))}]"


def _metrics_urls(group: Group) -> Iterator[str]:
    for replica in range(group.replicas):
        worker = f"http://{group.role.upper()}_{replica}"
        if group.nodes > 1 and group.metrics_on_each_node:
            yield '"' + " ".join(f"{worker}_NODE_{node}:{group.metrics_port}" for node in range(group.nodes)) + '"'
        else:
            yield f"{worker}:{group.metrics_port}"
