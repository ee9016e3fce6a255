"""A DynamoGraphDeployment of v1alpha1 (`services`) or v1beta1 (`components`), with the ConfigMaps in its file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from engines.recipes.backends import BACKENDS, role_in
from engines.recipes.stated import Command, Deployment, Pool
from orchestrator.recipes.document import Section, load_documents
from orchestrator.recipes.recipe import Recipe
from orchestrator.recipes.shell import MAX_VALUE, Started, find_command, read_flags
from sweeps.datasets.text import shown

KIND = "DynamoGraphDeployment"
VERSIONS = ("nvidia.com/v1alpha1", "nvidia.com/v1beta1")
_GPU = re.compile(r"(?i)(?<![a-z0-9])(gb[23]00|b[23]00|gh200|h[12]00|h20|a100|l40s)(?![a-z0-9])")


@dataclass
class _Component:
    name: str
    spec: Section
    pod: Section
    container: Section

    @property
    def kind(self) -> str:
        return (self.spec.text("componentType") or self.spec.text("type")).lower()


def read_graphs(path: Path, documents: list[Section]) -> Iterator[Recipe]:
    maps = [document for document in documents if document.text("kind") == "ConfigMap"]
    files = {document.section("metadata").text("name"): document.texts("data") for document in maps}
    for graph in documents:
        if graph.text("kind") != KIND:
            continue
        if (version := graph.text("apiVersion")) not in VERSIONS:
            raise graph.bad("apiVersion", f"pdrun does not know {shown(version)}.", f"give {' or '.join(VERSIONS)}.")
        recipe = Recipe(graph.section("metadata").text("name") or path.stem, graph.source, Deployment("", {}))
        _Graph(path, graph.section("spec"), files, recipe).read()
        if others := {document.text("kind") for document in documents} - {KIND, "ConfigMap"}:
            recipe.left_out.append(f"{', '.join(sorted(others))}: these resources are Kubernetes's own.")
        yield recipe


@dataclass
class _Graph:
    path: Path
    spec: Section
    config_maps: dict[str, dict[str, str]]
    recipe: Recipe

    def read(self) -> None:
        recipe, deployment = self.recipe, self.recipe.deployment
        key = "services" if "services" in self.spec else "components"
        components = list(self._components(key))
        for component in components:
            self._read_component(component)
        if "prefill" in deployment.pools and "agg" in deployment.pools:  # before 1.0, decode was not told its role
            deployment.pools.setdefault("decode", deployment.pools.pop("agg"))
        if set(deployment.pools) not in ({"agg"}, {"prefill", "decode"}):
            cause = f"it has {' and '.join(deployment.pools) or 'no'} workers."
            raise self.spec.bad(key, cause, "give prefill and decode workers, or aggregated ones.")
        recipe.gpu = self._gpu(components)
        recipe.left_out.append("spec: volumes, probes, CPU and memory sizes and scheduling are Kubernetes's own.")
        recipe.left_out.append("A graph has no load: set workload and load, which until then are pdrun's defaults.")

    def _components(self, key: str) -> Iterator[_Component]:
        if key == "services":
            for name in (services := self.spec.section(key)).values:
                pod = services.section(name).section("extraPodSpec")
                yield _Component(name, services.section(name), pod, pod.section("mainContainer"))
            return
        for spec in self.spec.sections(key):
            pod = spec.section("podTemplate").section("spec")
            containers = sorted(pod.sections("containers"), key=lambda container: container.text("name") != "main")
            yield _Component(spec.text("name"), spec, pod, containers[0] if containers else pod.section("containers"))

    def _read_component(self, component: _Component) -> None:
        deployment, spec = self.recipe.deployment, component.spec
        env = self._env(component)
        words = (*component.container.items("command"), *component.container.items("args"))
        started = find_command([_with_references(str(word), env) for word in words], env)
        replicas = spec.count("replicas", 1, most=10_000)
        if component.kind == "frontend" or (started and started.module == "frontend"):
            deployment.router = self._command(component, started or Started("frontend", []), env)
            deployment.routers = max(1, replicas)
        elif started and started.module in BACKENDS and replicas:
            self._add_workers(component, started.module, self._command(component, started, env), replicas)
        elif component.kind in ("worker", "prefill", "decode") and replicas:
            fix = f"start it with python3 -m dynamo.NAME, where NAME is one of {', '.join(BACKENDS)}."
            raise component.container.bad("args", "pdrun finds no worker's command in it.", fix)
        else:
            self.recipe.left_out.append(f"{spec.key}: pdrun starts Dynamo's frontend and workers, and nothing else.")

    def _add_workers(self, component: _Component, backend: str, command: Command, replicas: int) -> None:
        recipe, spec, deployment = self.recipe, component.spec, self.recipe.deployment
        command = BACKENDS[backend].with_files(command, lambda name: self._mounted(component, name))
        declared = spec.text("subComponentType") or component.kind
        role = role_in(command.flags) or (declared if declared in ("prefill", "decode") else "agg")
        if role not in ("prefill", "decode", "agg"):
            raise spec.bad("", f"its role is {shown(role)}, which pdrun cannot run.", "remove this component.")
        nodes = spec.section("multinode").count("nodeCount", 1, least=1)
        pool = Pool(spec.key, command, replicas, nodes * _gpus(component))
        if earlier := deployment.pools.get(role):
            if replace(earlier, key=pool.key, workers=replicas) != pool:
                cause = f"it is a second kind of {role} worker, and pdrun gives a role's workers the same settings."
                raise spec.bad("", cause, f"keep this component or {earlier.key}.")
            pool.workers += earlier.workers
        if deployment.backend not in ("", backend):
            raise spec.bad("", f"it runs {backend} beside {deployment.backend}.", "use one engine in all the roles.")
        deployment.backend, deployment.pools[role] = backend, pool
        if nodes > 1 and pool.gpus:
            deployment.gpus_per_node = max(deployment.gpus_per_node or 0, pool.gpus // nodes)
        image = component.container.text("image")
        if recipe.image not in ("", image):
            recipe.left_out.append(f"{component.container.path('image')}: all the processes run in one image.")
        recipe.image = recipe.image or image

    def _env(self, component: _Component) -> dict[str, str]:
        env: dict[str, str] = {}
        container, unknown = component.container, []
        for source in container.sections("envFrom"):
            name = source.section("configMapRef").text("name")
            env |= self.config_maps.get(name, {})
            unknown += [] if name in self.config_maps else [name or source.section("secretRef").text("name")]
        unknown += filter(None, [component.spec.text("envFromSecret")])
        lists = ((self.spec, "envs"), (self.spec, "env"), (component.spec, "envs"), (container, "env"))
        for entry in (entry for section, key in lists for entry in section.sections(key)):
            if not (name := entry.text("name")):
                raise entry.missing("name", "the variable's name")
            reference = entry.section("valueFrom").section("configMapKeyRef")
            value = self.config_maps.get(reference.text("name"), {}).get(reference.text("key"))
            if "valueFrom" in entry and value is None:
                unknown.append(name)
            else:
                env[name] = value or _with_references(str(entry.get("value") or ""), env)
        if unknown:
            self.recipe.left_out.append(f"{', '.join(unknown)}: the cluster holds these; export what the run needs.")
        return env

    def _command(self, component: _Component, started: Started, env: dict[str, str]) -> Command:
        notes, flags = self.recipe.left_out, read_flags(started.words)
        if started.skipped:
            notes.append(f"{component.name}: the rest of its script is not run ({', '.join(started.skipped)}).")
        if started.unknown:
            names = ", ".join(dict.fromkeys(started.unknown))
            notes.append(f"{component.name}: only its script could tell {names}; a flag that uses one keeps the text.")
        if flags.pop("", None):
            notes.append(f"{component.name}: the words before its first flag are left out.")
        return Command(flags, env | started.env)

    def _mounted(self, component: _Component, name: str) -> dict[str, Any]:
        """The settings in the ConfigMap that is mounted at this path."""
        path = PurePosixPath(component.container.text("workingDir"), name)
        volumes = {volume.text("name"): volume.section("configMap") for volume in component.pod.sections("volumes")}
        for mount in component.container.sections("volumeMounts"):
            if not (volume := volumes.get(mount.text("name"))):
                continue
            data = self.config_maps.get(volume.text("name"), {})
            renamed = {item.text("path"): data.get(item.text("key")) for item in volume.sections("items")}
            for file, text in (renamed or data).items():
                if text and path == PurePosixPath(
                    mount.text("mountPath"), "" if mount.text("subPath") == file else file
                ):
                    documents = load_documents(Path(f"{self.path}: {volume.text('name')}/{file}"), text)
                    return Section(next(iter(documents), None), self.spec.source, file).values
        cause = f"its settings are in {shown(name)}, which no ConfigMap in this file provides."
        raise component.container.bad("args", cause, "add the ConfigMap to the file, after a line of ---.")

    def _gpu(self, components: list[_Component]) -> str:
        """As the pods' scheduling names it, or else the graph's name or its file's."""
        selectors = [component.pod.values.get(key) for component in components for key in ("nodeSelector", "affinity")]
        found = _GPU.search(f"{selectors} {self.recipe.name} {' '.join(self.path.parts[:-4:-1])}")
        return found[1] if found else ""


def _gpus(component: _Component) -> int:
    """Of one pod; 0 where the graph does not say."""
    owners = (component.spec.section("resources"), component.container.section("resources"))
    sizes = [owner.section(kind) for owner in owners for kind in ("limits", "requests")]
    return max(size.count(name, most=1024) for size in sizes for name in ("gpu", "nvidia.com/gpu"))


def _with_references(text: str, env: dict[str, str]) -> str:
    """Kubernetes puts in each $(NAME) that it knows, and reads $$ as $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)[:MAX_VALUE]
