"""A run's or a multirun's folder, as its status moves on."""

from typing import Any

from engines.problems import BadInput
from sweeps.store.run_folder import RunFolder, damaged, file_name, reading
from sweeps.store.run_info import RESUMABLE, UNDER_WAY, Kind, Status, kind

ON_REQUEST = "It was stopped on request."


def member_name(index: int, varied: list[str]) -> str:
    return file_name("_".join([str(index), *(word.partition("=")[2] for word in varied)]))


def add_member(root: RunFolder, info: dict[str, Any]) -> RunFolder:
    names = root.info()["runs"]
    name = member_name(len(names), info["varied"])
    root.update(planned={known: {} for known in names} | {name: info})
    create_members(root)
    return RunFolder(root.path / name)


def create_members(root: RunFolder) -> None:
    """The multirun's run.json holds them all until each has its folder, so that a kill in between loses none."""
    info = root.info()
    if "planned" in info:
        planned = info.pop("planned")
        for name, member in planned.items():
            if not (folder := _member(root, name)).info_file.exists():
                with reading(root.info_file):
                    RunFolder.create(folder.path, name, member)
        root.replace(info | {"runs": list(planned)})


def members(root: RunFolder) -> list[RunFolder]:
    """A single run is its own only member."""
    info = root.info()
    if kind(info) == Kind.COMPARISON:  # it only points to its runs
        return [RunFolder(root.path / name) for name in info["runs"]]
    return [_member(root, name) for name in info["runs"]] if "runs" in info else [root]


def _member(root: RunFolder, name: str) -> RunFolder:
    if name != file_name(name) or not name.strip("."):
        raise damaged(root.info_file, f"not as pdrun wrote it: its run {name!r} is not a folder inside it")
    return RunFolder(root.path / name)


def info_if_readable(folder: RunFolder) -> dict[str, Any]:
    try:
        return folder.info()
    except BadInput as error:
        return {"status": Status.UNREADABLE, "error": error.problems[0].cause}


def close_multirun(root: RunFolder) -> None:
    """It is done once every run has had its turn, whether or not each went well."""
    statuses = {info_if_readable(member)["status"] for member in members(root)}
    ended = Status.INTERRUPTED if statuses.intersection(RESUMABLE) else Status.DONE
    root.update(status=Status.RUNNING if statuses.intersection(UNDER_WAY) else ended)


def has_report(folder: RunFolder) -> bool:
    return kind(folder.info()) != Kind.SERVER
