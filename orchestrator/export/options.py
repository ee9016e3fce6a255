"""What an export needs to know of the cluster, which no run can tell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from engines.problems import Problem, suggest

TARGETS = ("dynamo", "llm-d")
LONGEST_NAME = 24
"""Both operators build pods' names of it, a role's and several suffixes."""
_OBJECT = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_LABEL = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_QUALIFIED = rf"({_OBJECT}/)?{_LABEL}"
_QUANTITY = r"\d{1,12}(\.\d{1,9})?([KMGTPE]i|[mkMGTPE])?"
_IMAGE = r"[A-Za-z0-9][\w.:/-]*(@sha256:[0-9a-f]{64})?"
_FORMS = {
    "image": (_IMAGE, "an image's name", "write it like REGISTRY/NAME:TAG, with no docker:// and no credentials."),
    "sidecar": (_IMAGE, "an image's name", "write it like REGISTRY/NAME:TAG, with no docker:// and no credentials."),
    "name": (
        rf"[a-z]([-a-z0-9]{{0,{LONGEST_NAME - 2}}}[a-z0-9])?",
        "a name for a deployment",
        f"use at most {LONGEST_NAME} lower-case letters, digits and hyphens, and begin with a letter.",
    ),
    "secret": (_OBJECT, "the name of a Secret", "give the Secret's name, and not what it holds."),
    "volume": (rf"{_OBJECT}(:/[^:]+)?", "a claim and its folder", "write it like CLAIM, or CLAIM:/models."),
    "version": (r"\d{1,4}\.\d{1,4}\.\d{1,4}", "a release of Dynamo", "write it like 1.6.0."),
    "shared_memory": (_QUANTITY, "a quantity", "write it like 16Gi."),
}


@dataclass(frozen=True)
class Options:
    to: str = ""
    image: str = ""
    name: str = ""
    topology: str = ""
    """Which of a plan's layouts. Default: its winner."""
    secret: str = "hf-token-secret"
    volume: str = ""
    weights: str = ""
    """What the pods load. Default: the run's model.path."""
    gpus_per_node: int | None = None
    shared_memory: str = "16Gi"
    version: str = ""
    sidecar: str = ""
    resources: dict[str, str] = field(default_factory=dict)
    selector: dict[str, str] = field(default_factory=dict)

    @property
    def mount(self) -> tuple[str, str]:
        """The claim, and where the pods have it."""
        claim, _, path = self.volume.partition(":")
        return claim, path or "/models"

    def problems(self) -> Iterator[Problem]:
        """None repeats a value, which may be a secret given by mistake."""
        if self.to not in TARGETS:
            yield Problem("to", "it must say which form to write.", suggest(self.to, TARGETS))
        if not self.image:
            yield Problem("image", "the pods need one.", "add image=IMAGE, which must hold the engine.")
        for key, (pattern, what, fix) in _FORMS.items():
            value = getattr(self, key)
            if value and ("://" in value or not re.fullmatch(pattern, value, re.ASCII)):
                yield Problem(key, f"this is not {what}.", fix)
        for key, target in (("version", "dynamo"), ("sidecar", "llm-d")):
            if getattr(self, key) and self.to in TARGETS and self.to != target:
                yield Problem(key, f"it is only for to={target}.", "remove it.")
        if self.gpus_per_node is not None and self.gpus_per_node < 1:
            yield Problem("gpus_per_node", f"{self.gpus_per_node} is out of range.", "give at least 1.")
        for name, amount in self.resources.items():
            key, extended = f"resources.{name}", re.fullmatch(rf"{_OBJECT}/{_LABEL}", name)
            if name == "nvidia.com/gpu":
                yield Problem(key, "the topology says how many GPUs a pod takes.", "remove it, or set gpus_per_node.")
            elif not (extended or re.fullmatch(r"cpu|memory|ephemeral-storage|hugepages-\d+[KMG]i", name)):
                yield Problem(key, "Kubernetes has no such resource.", "give cpu, memory, or one like rdma/ib.")
            elif not re.fullmatch(r"\d{1,9}" if extended else _QUANTITY, amount, re.ASCII):
                yield Problem(
                    key, "this is not an amount of it.", f"write it like {'1' if extended else '16 or 64Gi'}."
                )
        for label, value in self.selector.items():
            if not (re.fullmatch(_QUALIFIED, label) and re.fullmatch(_LABEL, value)):
                fix = "copy both from `kubectl get nodes --show-labels`."
                yield Problem(f"selector.{label}", "this is not a node's label and its value.", fix)
