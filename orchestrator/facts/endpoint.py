"""What a server that already runs says that it serves."""

import asyncio
import json
import os
import re
import ssl
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from engines.adapter import SIMULATOR_OWNER
from engines.problems import BadInput, Problem
from engines.process import API_KEY_ENV
from orchestrator.config.checks import is_header_value
from orchestrator.masking import expanded
from sweeps.client.stream import error_text
from sweeps.client.target import CERTIFICATE_FIX, ROUTES, Target
from sweeps.settings import Workload

if TYPE_CHECKING:
    import httpx

LIMIT_S = 15
QUIET_S = 3
RETRY_S = 1
MAX_BYTES = 16 * 2**20
MAX_REDIRECTS = 5
_ROUTE = re.compile(r"(/chat/completions|/completions|/models)$")
_OTHER_ROUTE = re.compile(r"(/v1/(responses|messages|embeddings)|/generate)$")
_VERSION = re.compile(r"/v\d\w*(/|$)")


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    max_len: int | None = None
    simulated: bool = False
    root: str = "/v1"
    """What lies between the URL and OpenAI's routes."""

    def target(self, headers: dict[str, str], secrets: tuple[str, ...], extra_body: dict[str, Any]) -> Target:
        return Target(self.url, self.model, None, headers, secrets, extra_body, root=self.root)


def request_headers(workload: Workload, key_variable: str | None) -> tuple[dict[str, str], tuple[str, ...]]:
    """The headers of every request, and the secrets among their values. Only this process's memory holds those."""
    secret = {name.lower(): os.environ[variable].strip() for name, variable in workload.header_env.items()}
    key = os.environ.get(key_variable or "", "").strip()
    plain = {name.lower(): value for name, value in workload.headers.items()}
    secret |= {name: given.strip() for name, value in plain.items() if (given := expanded(value)) != value}
    sources = {key_variable or "": key} | {f"workload.headers.{name}": value for name, value in secret.items()}
    for source, value in sources.items():
        if value and not is_header_value(value):
            fix = "export it again, with no line break or accented letter."
            raise BadInput(Problem(source, "the key is not one line of ASCII.", fix))
    bearer = {"authorization": f"Bearer {key}"} if key else {}
    # A server may quote "Token abc" whole, or the part after the scheme.
    return plain | bearer | secret, tuple(
        filter(None, (key, *(value.split()[-1] for value in secret.values() if value)))
    )


def with_pasted_api(workload: Workload, url: str | None) -> Workload:
    """A URL that ends in a route asks for its API."""
    pasted = _ROUTE.search((url or "").rstrip("/"))
    return next((replace(workload, api=api) for api in ROUTES if pasted and pasted[0] == ROUTES[api]), workload)


def base_of(url: str) -> str:
    return _roots(url)[0].removesuffix("/v1")


def describe(url: str, wanted_model: str | None, workload: Workload) -> Endpoint:
    if other := _OTHER_ROUTE.search(url.rstrip("/")):
        cause = f"pdrun measures the completions and chat APIs, and not {other[0]}."
        raise _refusal(cause, f"give the base URL, {url[: other.start()]}.")
    headers, secrets = request_headers(workload, API_KEY_ENV)
    answer = asyncio.run(_Asker(headers, bool(secrets)).models(_roots(url)))
    root = answer.url.rstrip("/").removesuffix("/models")
    endpoint = Endpoint(root.removesuffix("/v1"), wanted_model or "", root="/v1" if root.endswith("/v1") else "")
    if not (cards := answer.cards):
        if wanted_model and answer.status not in (401, 403):  # some gateways list nothing
            return endpoint
        raise _no_models(answer, secrets)
    if (name := wanted_model or next(iter(cards))) not in cards:
        fix = f"choose from {', '.join(list(cards)[:20])}{', ...' * (len(cards) > 20)}."
        raise BadInput(Problem("model.path", f"{endpoint.url} does not serve {name}.", fix))
    max_len, simulated = cards[name].get("max_model_len"), cards[name].get("owned_by") == SIMULATOR_OWNER
    return replace(endpoint, model=name, max_len=max_len if isinstance(max_len, int) else None, simulated=simulated)


def _roots(url: str) -> list[str]:
    """Where OpenAI's routes may lie, the likeliest first. People paste a host, a base, or a whole route."""
    address = urlsplit(url)
    origin, path = f"{address.scheme}://{address.netloc}", address.path.rstrip("/")
    root, pasted_route = _ROUTE.subn("", path)
    if root.endswith("/v1") or pasted_route:
        return [origin + root]
    roots = [origin + root, f"{origin}{root}/v1"]
    return roots if _VERSION.search(root) else roots[::-1]


@dataclass(frozen=True)
class _Answer:
    url: str
    status: int
    body: bytes

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        try:
            listed = json.loads(self.body)
            return {str(card["id"]): card for card in (listed if isinstance(listed, list) else listed["data"])}
        except (ValueError, KeyError, TypeError, RecursionError):
            return {}


class _Asker:
    def __init__(self, headers: dict[str, str], has_secrets: bool) -> None:
        self._headers, self._has_secrets = headers | {"accept-encoding": "identity"}, has_secrets
        self._busy: _Answer | None = None

    async def models(self, roots: list[str]) -> _Answer:
        """The first list that one of them gives; else the most telling answer. All within one limit."""
        import httpx

        waiting = f"Waiting for {roots[0]} to list its models (up to {LIMIT_S} s)."
        asyncio.get_running_loop().call_later(QUIET_S, lambda: print(waiting, file=sys.stderr))
        try:
            async with httpx.AsyncClient(trust_env=False, verify=ssl.create_default_context(), timeout=None) as client:
                return await asyncio.wait_for(self._first_list(client, roots), LIMIT_S)
        except asyncio.TimeoutError:
            if self._busy:
                return self._busy
            cause = f"{roots[0]}/models gave no whole answer within {LIMIT_S} s."
            raise _refusal(cause, "see the server's log, or correct the URL.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _refusal(f"cannot reach {base_of(roots[0])}: {_root_cause(error)}", _reach_fix(str(error))) from None

    async def _first_list(self, client: "httpx.AsyncClient", roots: list[str]) -> _Answer:
        answers = []
        for root in roots:
            while (answer := await self._get(client, f"{root}/models")).status in (429, 503):
                self._busy = answer
                await asyncio.sleep(RETRY_S)
            if answer.cards:
                return answer
            answers.append(answer)
        return next((answer for answer in answers if answer.status in (401, 403)), answers[0])

    async def _get(self, client: "httpx.AsyncClient", url: str) -> _Answer:
        for _ in range(MAX_REDIRECTS):
            async with client.stream("GET", url, headers=self._headers) as response:
                if response.next_request:
                    url = self._follow(response.url, response.next_request.url)
                    continue
                body = bytearray()
                async for piece in response.aiter_raw():
                    body += piece
                    if len(body) > MAX_BYTES:
                        raise _refusal(
                            f"{url} sent over {MAX_BYTES >> 20} MiB, and no list is that long.", "correct the URL."
                        )
                return _Answer(url, response.status_code, bytes(body))
        raise _refusal(f"{url} redirects over and over.", "correct the URL, or the gateway's rules.")

    def _follow(self, old: "httpx.URL", new: "httpx.URL") -> str:
        """A key goes only to the server that the user named, and prompts only to that host."""
        place = str(new.copy_with(query=None, fragment=None, userinfo=b""))
        if not new.path.rstrip("/").endswith("/models") or new.query:
            fix = f"give the API's own URL. If that is a page to log in at, export a key as {API_KEY_ENV}."
            raise _refusal(f"{old} redirects to {place}.", fix)
        same_server = (new.scheme, new.port) in ((old.scheme, old.port), ("https", old.port))
        downgraded = (old.scheme, new.scheme) == ("https", "http")
        if new.host != old.host or downgraded or (self._has_secrets and not same_server):
            raise _refusal(f"{old} redirects to another server, {place}.", f"if you trust it, give endpoint={place}")
        return place


def _no_models(answer: _Answer, secrets: tuple[str, ...]) -> BadInput:
    said = error_text(answer.body, secrets) if answer.status != 200 else ""
    cause = f"{answer.url} answered {answer.status}" + (f": {said}" if said else " and listed no model.")
    if answer.status in (401, 403):
        return _refusal(cause, f"export its key as {API_KEY_ENV}.")
    if answer.status == 429:
        return _refusal(cause, "wait until its rate limit has room.")
    if answer.status >= 500:
        return _refusal(cause, "wait until the server is ready, or see its log.")
    return _refusal(cause, "correct the URL, or give the served name as model.path.")


def _root_cause(error: BaseException) -> str:
    """httpx's own words are "All connection attempts failed"."""
    while (cause := error.__cause__ or error.__context__) and not isinstance(error, ssl.SSLError):
        error = getattr(cause, "exceptions", [cause])[0]
    return os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)


def _reach_fix(error: str) -> str:
    if "mismatch" in error:
        return "use the host name that its certificate was made for."
    if "CERTIFICATE" in error:
        return "renew its certificate." if "expired" in error else CERTIFICATE_FIX
    return "if it does not speak TLS, use http://." if "SSL" in error else "start the server, or correct the URL."


def _refusal(cause: str, fix: str) -> BadInput:
    return BadInput(Problem("endpoint", cause, fix))
