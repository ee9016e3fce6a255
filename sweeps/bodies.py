"""A workload as request bodies in a server's dialect."""

import orjson

from engines.problems import BadInput, Problem
from sweeps.prompts import Prompts, as_text, plain_token_ids
from sweeps.settings import Workload
from sweeps.target import Dialect, Target


class Bodies:
    """One for a whole sweep, so that no prompt repeats across warm-ups and points."""

    def __init__(self, workload: Workload, target: Target, dialect: Dialect, count: int) -> None:
        self._workload, self._target, self._dialect = workload, target, dialect
        self._ids = plain_token_ids(target.vocab)
        shared = max(0, workload.isl_cached - dialect.overhead)  # a chat template is shared anyway
        fixed = dialect.overhead + shared
        unique = workload.isl - fixed
        alphabet = len(self._ids if dialect.token_ids else dialect.words)
        self._prompts = Prompts(alphabet, shared, max(0, unique), workload.seed or 0)
        if unique < 1 or self._prompts.capacity < count:
            cause = f"{workload.isl} tokens, {fixed} of them fixed, cannot make {count:,} different prompts."
            raise BadInput(Problem("workload.isl", cause, f"use at least {fixed + 4}."))

    def draw(self) -> bytes:
        indices, words = self._prompts.draw(), self._dialect.words
        prompt = indices + self._ids.start if self._dialect.token_ids else as_text([words[i] for i in indices.tolist()])
        body = self._dialect.body(self._target.model, prompt, self._workload.osl)
        return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
