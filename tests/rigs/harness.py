"""The real lm-evaluation-harness, and a small local task for it."""

import json
import shutil

from tests.conftest import require
from tests.rigs.command import ROOT

SECRET_WORDS = ("tiger", "river", "piano", "garden", "castle", "rabbit", "pencil", "doctor")


def secret_word_task(folder):
    """The overrides for a task whose answer lies in the second block of its prompt."""
    python = require(
        shutil.which(ROOT / ".venv-lm-eval/bin/python"), "needs the harness: run tests/rigs/install/lm-eval"
    )
    filler = "Nothing happened that day. " * 28
    items = (
        {"text": f"{filler}The secret word is {w}. Once more: The secret word is", "word": w} for w in SECRET_WORDS
    )
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    task = {
        "task": "secret_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "word",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 2},
        "filter_list": [{"name": "word", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    return f"accuracy.python={python}", f"accuracy.tasks=[{folder / 'task.yaml'}]"
