"""The text of replies, in the run folder's replies/."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from sweeps.store.run_folder import RunFolder, replacing


def save_replies(folder: RunFolder, point: int, replies: Sequence[tuple[float, str]]) -> None:
    """start_s is that of the request's row in requests.parquet."""
    rows = ({"point": point, "start_s": start_s, "text": text} for start_s, text in sorted(replies))
    save_lines(folder, f"point-{point}", rows)


def save_lines(folder: RunFolder, name: str, rows: Iterable[dict[str, Any]]) -> None:
    (folder.path / "replies").mkdir(exist_ok=True)
    with replacing(folder.path / "replies" / f"{name}.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
