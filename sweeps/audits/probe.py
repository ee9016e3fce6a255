"""A greedy request with a known answer. Corrupt KV gives garbage with status 200 and normal timings."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace

from engines.proxy.routing import PIN_HEADER
from sweeps.audits.evidence import FAILED, PASSED, UNKNOWN, Finding, Subject
from sweeps.audits.long_probe import LongProbe
from sweeps.client.stream import Reply
from sweeps.client.target import Dialect, Target

COUNTING = ", ".join(map(str, range(11, 27))) + ","
ANSWER = "27"
OUTPUT_TOKENS = 8
MAX_ROUTES = 16
_ONE_CHARACTER = re.compile(r"(\S)\1{5,}")


class Probe:
    def __init__(self, subject: Subject, dialect: Dialect, call: Callable[[Target, bytes], Reply]) -> None:
        self._subject, self._call = subject, call
        self._dialect = dialect if subject.real_model is None else replace(dialect, api="completions")
        self._long = LongProbe(subject, self._dialect, call)
        self._serial = itertools.count(1)
        self._routes, self._long_routes = itertools.cycle(subject.routes), itertools.cycle(subject.routes)
        self._must_know = bool(subject.real_model)

    def run(self) -> Finding:
        """The worst finding over the routes. A model that can count then gets the long probe, through one of them."""
        if setting := self._subject.forced_acceptance:
            return UNKNOWN, f"{setting} makes the workers accept drafted tokens unchecked, so their text means nothing."
        short = worst(*(self._ask(next(self._routes)) for _ in self._subject.routes[:MAX_ROUTES]))
        if short and short[0] == PASSED and (long := self._long.run(self._through(next(self._long_routes)))):
            return long[0], f"{long[1]} {short[1]}"
        return short

    def _through(self, route: dict[str, str]) -> Target:
        target = self._subject.target
        greedy = {"temperature": 0} if self._dialect.greedy else {}
        return replace(target, headers=target.headers | route, extra_body=target.extra_body | greedy)

    def _ask(self, route: dict[str, str]) -> tuple[str, str]:
        target, dialect = self._through(route), self._dialect
        # The number in front keeps it out of the prefix cache, so that its KV really is computed and moved.
        prompt = f"List {next(self._serial)}: {COUNTING}"
        if dialect.api == "chat":
            prompt = f"{prompt} Reply with the next number only."
        reply = self._call(target, dialect.request(target, prompt, OUTPUT_TOKENS))
        if reply.error:
            return UNKNOWN, f"The probe failed: {reply.error}"
        text, through = reply.text, f" through {route[PIN_HEADER]}" if PIN_HEADER in route else ""
        for secret in target.secrets:
            text = text.replace(secret, "***")
        seen = f"Asked to count on from 26{through}, it said {text[:80]!r}."
        if ANSWER in text:
            self._must_know = True
            return PASSED, seen
        if self._must_know or _ONE_CHARACTER.fullmatch(text.strip()):
            return (
                FAILED,
                f"{seen} Compare the roles' KV dtype and block size; if this model cannot count, set load.probe=false.",
            )
        return UNKNOWN, seen


def worst(*findings: Finding) -> Finding:
    return min(filter(None, findings), key=lambda finding: (FAILED, UNKNOWN, PASSED).index(finding[0]), default=None)
