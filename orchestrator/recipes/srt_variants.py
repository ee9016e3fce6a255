"""The variants of an srt-slurm file: `base` under each `override_*`, and under each row of each `zip_override_*`."""

from collections.abc import Iterator
from typing import Any

from orchestrator.recipes.document import Section

MAX_ROWS = 1000


def variants(file: Section, default_name: str) -> Iterator[tuple[str, Section]]:
    """With the name of each. As in srt-slurm, a base that has overrides is no variant itself."""
    if "base" not in file:
        yield file.text("name") or default_name, file
        return
    base = file.whole("base")
    if "schema" in file:
        base["schema"] = file.get("schema")
    base_name = Section(base, file.source, "base").text("name") or default_name
    changes = list(_changes(file))
    for label, suffix, change in changes or [("base", "", {})]:
        variant = Section(_merged(base, change), f"{file.source}, {label}")
        own_name = variant.text("name")
        yield own_name if "name" in change and own_name else f"{base_name}_{suffix}".rstrip("_"), variant


def _changes(file: Section) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for key in file.values:
        kind, _, suffix = key.lower().partition("override_")
        if key.lower() in ("base", "schema") or key.lower().startswith(("x-", "_", ".")):  # the last hold anchors
            continue
        if kind not in ("", "zip_") or not suffix:
            fix = "put it under base, or name it override_NAME or zip_override_NAME."
            raise file.bad(key, "beside base there can only be overrides.", fix)
        change = file.whole(key)
        if not kind:
            yield key, suffix, change
            continue
        lengths = dict(_list_lengths(change, key))
        rows = max(lengths.values(), default=0)
        if not 0 < rows <= MAX_ROWS:
            raise file.bad(key, f"it has {rows:,} rows.", f"give its values as lists of 1 to {MAX_ROWS:,} items.")
        for name, length in lengths.items():
            if length not in (1, rows):
                raise file.bad(name, f"it has {length} items, and another list has {rows}.", f"give it 1 or {rows}.")
        yield from ((f"{key}[{row}]", f"{suffix}_{row}", _row(change, row)) for row in range(rows))


def _list_lengths(change: dict[str, Any], key: str) -> Iterator[tuple[str, int]]:
    for name, value in change.items():
        if isinstance(value, dict):
            yield from _list_lengths(value, f"{key}.{name}")
        elif isinstance(value, list):
            yield f"{key}.{name}", len(value)


def _row(value: Any, row: int) -> Any:
    if isinstance(value, dict):
        return {name: _row(each, row) for name, each in value.items()}
    return value[row % len(value)] if isinstance(value, list) else value


def _merged(base: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """A null takes the base's value away."""
    merged = dict(base)
    for name, value in change.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(base.get(name), dict):
            merged[name] = _merged(base[name], value)
        else:
            merged[name] = value
    return merged
