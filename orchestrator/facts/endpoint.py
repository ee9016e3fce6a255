"""What a server that already runs says that it serves."""

import os
import re
import ssl
from dataclasses import dataclass

from engines.adapter import SIMULATOR_OWNER
from engines.problems import BadInput, Problem
from engines.process import API_KEY_ENV
from orchestrator.config.checks import is_header_value
from sweeps.settings import Workload


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    max_len: int | None = None
    simulated: bool = False


def request_headers(workload: Workload, key_variable: str | None) -> tuple[dict[str, str], tuple[str, ...]]:
    """The headers of every request, and the secrets among their values. Only this process's memory holds those."""
    secret = {name.lower(): os.environ[variable].strip() for name, variable in workload.header_env.items()}
    key = os.environ.get(key_variable or "", "").strip()
    if key and not is_header_value(key):
        raise BadInput(
            Problem(
                key_variable or "",
                "the key is not one line of ASCII.",
                "export it again, with no line break or accented letter.",
            )
        )
    plain = {name.lower(): value for name, value in workload.headers.items()}
    bearer = {"authorization": f"Bearer {key}"} if key else {}
    # A server may quote "Token abc" whole, or the part after the scheme.
    return plain | bearer | secret, tuple(filter(None, (key, *(value.split()[-1] for value in secret.values()))))


def base_of(url: str) -> str:
    """People paste it with /v1, or with a whole route."""
    return re.sub(r"(/v1(/models|/completions|/chat/completions)?)?/*$", "", url, count=1)


def describe(url: str, wanted_model: str | None, workload: Workload) -> Endpoint:
    import httpx

    base, (headers, _) = base_of(url), request_headers(workload, API_KEY_ENV)
    models_url = f"{base}/v1/models"
    try:
        response = httpx.get(
            models_url, headers=headers, trust_env=False, verify=ssl.create_default_context(), timeout=15
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadInput(
            Problem("endpoint", f"cannot reach {base}: {error}", "start the server, or correct the URL.")
        ) from None
    if response.status_code in (401, 403):
        raise BadInput(
            Problem("endpoint", f"{models_url} answered {response.status_code}.", f"export its key as {API_KEY_ENV}.")
        )
    try:
        cards = {str(card["id"]): card for card in response.json()["data"]}
        name = wanted_model or next(iter(cards))
    except (ValueError, KeyError, TypeError, StopIteration):
        if wanted_model:
            return Endpoint(base, wanted_model)
        cause = f"{models_url} answered {response.status_code} and listed no model."
        raise BadInput(Problem("endpoint", cause, "correct the URL, or give the served name as model.path.")) from None
    if name not in cards:
        raise BadInput(Problem("model.path", f"{base} does not serve {name}.", f"choose from {', '.join(cards)}."))
    max_len = cards[name].get("max_model_len")
    return Endpoint(
        base, name, max_len if isinstance(max_len, int) else None, cards[name].get("owned_by") == SIMULATOR_OWNER
    )
