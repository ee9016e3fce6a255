"""Tells an endpoint that went away from one that was overloaded, and waits for it to come back."""

import time
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from sweeps.client.calls import TIMED_OUT, Caller, Waiter
from sweeps.client.connection import REFUSED
from sweeps.client.dialect import OUTPUT_TOKENS, Unusable, answered, short_prompt
from sweeps.client.target import Dialect, Target

LONE_REQUEST_S = 30
IN_A_ROW = 3
_TURNED_AWAY = r"HTTP (404|5\d\d)|could not send|connection lost|the connection closed"


class Outage(NamedTuple):
    seen: str
    sure: bool
    """If not, the load may have been the cause. Then another try will show the same."""


def wait_out(
    tables: list[pd.DataFrame], target: Target, dialect: Dialect, caller: Caller, waiter: Waiter
) -> Outage | None:
    """Looks at one try of a point. It returns only once the server takes requests."""
    if not any(table.error.notna().any() for table in tables):
        return None
    outages = [_wait_for(replace(target, url=url), dialect, caller, waiter) for url in target.urls]
    return max(filter(None, [*map(_seen_in, tables), *outages]), key=lambda outage: outage.sure, default=None)


def _seen_in(requests: pd.DataFrame) -> Outage | None:
    errors = requests.error.dropna().astype(str)
    if (errors == REFUSED).any():
        return Outage(REFUSED, sure=True)
    turned_away = errors[errors.str.match(_TURNED_AWAY) & (requests.chunks[errors.index] == 0)]
    rows = turned_away.index.to_numpy()
    in_a_row = (rows[IN_A_ROW - 1 :] - rows[: 1 - IN_A_ROW] == IN_A_ROW - 1).any()
    return Outage(turned_away.iloc[0], sure=False) if in_a_row else None


def _wait_for(target: Target, dialect: Dialect, caller: Caller, waiter: Waiter) -> Outage | None:
    """With no load on it, a server has no reason to fail a request like those that it answered at the start."""
    request = dialect.request(target, short_prompt(target, dialect), OUTPUT_TOKENS)
    errors, waited_s = [], 0.0
    while True:
        began = time.monotonic()
        if answered(reply := caller.call(target, request, LONE_REQUEST_S)):
            break
        if (waited_s := waited_s + time.monotonic() - began) >= caller.patience_s:
            cause = f"{target.url} stopped answering, and was not back within {caller.patience_s:g} s: {reply.error}"
            fix = "once it is back, `pdrun resume` this run's folder. load.outage_s sets how long a run waits."
            raise Unusable(cause, fix)
        if reply.status != 429:  # a rate limit is part of what is measured
            errors.append(reply.error or "")
        waited_s += caller.pause(target, reply, waited_s)
    waiter.waiting(None)
    # One failure may be chance, and a slow answer may be the point's own backlog.
    return Outage(errors[0], sure=len(errors) > 1 and not errors[0].startswith(TIMED_OUT)) if errors else None
