"""What a `pdrun serve` folder says of its deployment, for sweeps that attach to it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engines.problems import BadInput, Problem
from orchestrator.agent.relay import relayed_view
from orchestrator.agent.view import View
from sweeps.client.target import Target
from sweeps.store.run_folder import RunFolder, read_json, reading, write_json
from sweeps.store.run_info import UNDER_WAY, Status

_SAME_AS_SERVED = ("source", "gpus", "hardware", "first_token_from", "model_size")


@dataclass(frozen=True)
class Served:
    folder: RunFolder
    info: dict[str, Any]
    url: str
    model: str
    relay: str
    more_urls: list[str] = field(default_factory=list)
    min_tokens: bool = False

    @classmethod
    def read(cls, path: str) -> "Served":
        folder = RunFolder(Path(path).resolve())
        if not os.path.isfile(folder.info_file):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            cause = f"'{path}' is not an http or https URL, nor the folder of a `pdrun serve`."
            raise BadInput(Problem("endpoint", cause, "write it like http://127.0.0.1:8000, or give that folder."))
        info = folder.info()
        if not info.get("serve"):
            cause = f"{path} is not the folder of a `pdrun serve`, so it has no deployment that stays up."
            raise BadInput(Problem("endpoint", cause, "start one with `pdrun serve ... out=DIR`, and give that DIR."))
        if (status := info.get("status")) != Status.RUNNING:
            cause = f"the deployment of {path} is not serving: its status is {status}."
            fix = f"{'wait for it, or ' * (status in UNDER_WAY)}serve it again; see `pdrun status {path}`."
            raise BadInput(Problem("endpoint", cause, fix))
        if "serving" not in info:
            cause = f"{path} is served by an older pdrun, which does not share its workers' metrics."
            raise BadInput(Problem("endpoint", cause, "serve it again, or give its URL and telemetry.urls."))
        with reading(folder.info_file):
            own = info["serving"]
            urls = [str(url) for url in own["more_urls"]]
            return cls(folder, info, str(info["url"]), str(own["model"]), str(own["relay"]), urls, own["min_tokens"])

    @staticmethod
    def announce(folder: RunFolder, target: Target, relay: str) -> None:
        own = {"model": target.model, "relay": relay, "more_urls": target.more_urls, "min_tokens": target.min_tokens}
        folder.update(status=Status.RUNNING, url=target.url, serving=own)

    def view(self, headers: dict[str, str]) -> View:
        try:
            return relayed_view(self.relay, self.url, headers)
        except (OSError, ValueError) as error:
            cause = f"the deployment of {self.folder.path} does not answer at {self.relay}: {error}."
            fix = f"see `pdrun status {self.folder.path}`; a local one can be reached only from its own machine."
            if "401" in str(error).split():
                fix = "export the key that it was started with as PDRUN_API_KEY."
            raise BadInput(Problem("endpoint", cause, fix)) from None

    def addressed(self, target: Target) -> Target:
        more_urls = tuple(self.more_urls) if target.url == self.url else ()
        return replace(target, more_urls=more_urls, min_tokens=bool(self.min_tokens))

    def describe_in(self, folder: RunFolder) -> None:
        """Without pids: the processes are not that run's."""
        with reading(self.folder.plan_file):
            processes = [process | {"pid": None} for process in read_json(self.folder.plan_file)["processes"]]
        write_json(folder.plan_file, {"processes": processes})
        with reading(self.folder.info_file):
            versions = self.info["versions"] | folder.info()["versions"]
        folder.update(**{key: self.info[key] for key in _SAME_AS_SERVED if key in self.info}, versions=versions)
