"""What to score each deployment on, after its sweep."""

from dataclasses import dataclass, field
from typing import Any

from engines.settings import setting


@dataclass
class Accuracy:
    tasks: list[str] = field(default_factory=list)
    """Of lm-evaluation-harness: names of tasks, groups or tags, or paths of task files."""
    limit: int | None = setting(None, at_least=1)
    """Items of each task. Default: all."""
    num_fewshot: int | None = setting(None, at_least=0)
    """Default: each task's own."""
    api: str = setting("completions", one_of=("completions", "chat"))
    concurrency: int = setting(32, at_least=1)
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    """Over each task's own, such as max_gen_toks."""
    max_len: int = setting(4096, at_least=1)
    """The context that the tasks need. It raises the default of model.max_len."""
    timeout_s: float = setting(7200.0, above=0)
    python: str | None = None
    """The interpreter that has the harness. Default: pdrun's own."""

    @property
    def context(self) -> int:
        return self.max_len if self.tasks else 0
