"""Runs in the interpreter that has lm-evaluation-harness, so it imports nothing of pdrun's.

It reads one line of settings, which may hold a key, from its input, and ends when that closes. Without a server among
them it only loads the tasks, which fetches their data. It prints one JSON object; all else goes to standard error.
"""

# mypy: disable-error-code="import-not-found"

import json
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

LONGEST_CONTEXT = 2**24  # the server's own limit applies
MAX_REFUSAL_CHARS = 300
_REFUSAL = re.compile(r"(?:Response text|failed with error message): (.*?)(?:\. Retrying|$)", re.DOTALL)


class _Log:
    """Stands for standard error, where the harness writes a failed request's headers, and the server's reason."""

    def __init__(self, secrets: list[str]) -> None:
        self._stream, self._secrets, self.refusal = sys.stderr, secrets, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if found := _REFUSAL.search(text):
            self.refusal = f" The server said: {self.masked(found[1])[:MAX_REFUSAL_CHARS]}"
        return self._stream.write(self.masked(text))

    def masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_input, daemon=True).start()
    with os.fdopen(os.dup(1), "w") as result:
        os.dup2(2, 1)
        sys.stdout = sys.stderr = log = _Log((settings["server"] or {}).get("secrets", []))
        try:
            outcome = _outcome(settings)
        except Exception as error:
            traceback.print_exc()
            outcome = {"error": log.masked(f"{type(error).__name__}: {str(error).rstrip('.')}.{log.refusal}")}
        json.dump(outcome, result, default=str)
    os._exit(0)


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)


def _outcome(settings: dict[str, Any]) -> dict[str, Any]:
    try:
        import aiohttp  # noqa: F401
        import tenacity  # noqa: F401
        from lm_eval import simple_evaluate
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        return {"missing": str(error)}
    names = [name for name in settings["tasks"] if not Path(name).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # reading its thousands of task files takes long
    if unknown := [name for name in names if name not in manager.all_tasks]:
        return {"unknown": unknown, "known": manager.all_tasks}
    if not (server := settings.get("server")):
        tasks = manager.load(settings["tasks"])["tasks"]
        return {
            "not_generated": [name for name, task in tasks.items() if task.OUTPUT_TYPE != "generate_until"],
            "runs_code": [name for name, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)],
        }
    chat = settings["api"] == "chat"
    results = simple_evaluate(
        model=_model(chat, server, settings),
        tasks=settings["tasks"],
        task_manager=manager,
        apply_chat_template=chat,
        **{key: settings[key] for key in ("limit", "num_fewshot")},
        gen_kwargs=settings["gen_kwargs"] or None,
    )
    replies = [
        {"task": task, "item": item["doc_id"], "target": item["target"], "text": item["resps"][0][0]}
        for task, items in results["samples"].items()
        for item in {item["doc_id"]: item for item in items}.values()
    ]
    return {"harness": metadata.version("lm_eval"), "scores": list(_scores(results)), "replies": replies}


def _model(chat: bool, server: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Made here, since the harness logs the arguments of a model that it makes itself, headers included."""
    from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

    return (LocalChatCompletion if chat else LocalCompletionsAPI)(
        base_url=f"{server['url']}/{'chat/' if chat else ''}completions",
        model=server["model"],
        header=server["headers"] or {"accept": "application/json"},  # with none it would send OPENAI_API_KEY
        num_concurrent=settings["concurrency"],
        timeout=settings["timeout_s"],
        tokenizer_backend=None,
        max_length=LONGEST_CONTEXT,
    )


def _scores(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for task, figures in results["results"].items():
        for key, value in figures.items():
            metric, comma, chosen = key.partition(",")
            if not comma or metric.endswith("_stderr") or not _is_number(value):
                continue
            items = [item for item in results["samples"].get(task, ()) if item["filter"] == chosen]
            own = {f"{item['doc_id']}:{item['prompt_hash'][:8]}": item.get(metric) for item in items}
            is_mean = own and all(map(_is_number, own.values())) and math.isclose(sum(own.values()) / len(own), value)
            stderr = figures.get(f"{metric}_stderr,{chosen}")
            yield {
                "task": task,
                "metric": key.removesuffix(",none"),
                "value": float(value),
                "stderr": float(stderr) if _is_number(stderr) else None,
                "samples": len(items) or figures.get("sample_len", 0),
                "higher_is_better": results["higher_is_better"].get(task, {}).get(metric) is not False,
                "items": {item: float(score) for item, score in own.items()} if is_mean else {},
            }


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.isfinite(value)


if __name__ == "__main__":
    main()
