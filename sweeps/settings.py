"""What to send, how hard, and what counts as fast enough."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from engines.problems import Problem, suggest
from engines.settings import UNSET, setting

MAX_TOKENS = 20_000_000
MAX_USERS = 60_000
MAX_REQUESTS = 100_000_000
MAX_SECONDS = 10**7
MAX_SESSION_REQUESTS = 10_000
MAX_POINTS = 2000
BYTES_PER_TOKEN = 4  # of text that no tokenizer has counted
CLIP_STDEVS = 4
SEARCH_USERS = 4096
SEARCH_REACH = 256
SEARCH_REQUESTS, MOST_LENGTHENING = 1000, 4
TRACE_MEANINGS = ("time", "input", "output", "hash_ids", "session", "agent", "delay", "duration", "cached")
_OWN_FIELDS = ("prompt", "messages", "max_tokens", "max_completion_tokens", "stream", "n")

Figures = dict[str, Any]
"""A point's, by the names of summary.csv's columns."""


@dataclass(frozen=True)
class Length:
    """A distribution of token counts, with explicit bounds."""

    mean: int
    stdev: float
    low: int
    high: int


@dataclass
class Workload:
    isl: int = setting(UNSET, at_least=1, at_most=MAX_TOKENS)
    """All prompt tokens, a chat template's included. The mean, if lengths vary."""
    isl_stdev: float = setting(0.0, at_least=0, at_most=MAX_TOKENS)
    isl_min: int | None = setting(None, at_least=1)
    isl_max: int | None = setting(None, at_least=1, at_most=MAX_TOKENS)
    osl: int = setting(UNSET, at_least=1, at_most=MAX_TOKENS)
    osl_stdev: float = setting(0.0, at_least=0, at_most=MAX_TOKENS)
    osl_min: int | None = setting(None, at_least=1)
    osl_max: int | None = setting(None, at_least=1, at_most=MAX_TOKENS)
    distribution: str = setting("lognormal", one_of=("lognormal", "normal", "uniform"))

    isl_cached: int = setting(0, at_least=0)
    """How many of a prompt's tokens are a prefix that its group shares."""
    prefix_groups: int = setting(1, at_least=1, at_most=1_000_000)

    turns: int = setting(1, at_least=1, at_most=10_000)
    turn_isl: int | None = setting(None, at_least=1, at_most=MAX_TOKENS)
    """New tokens in each turn after the first. Default: isl - isl_cached."""
    think_s: float = setting(0.0, at_least=0, at_most=MAX_SECONDS)
    """The mean pause before each turn after the first."""

    prompts: str | None = None
    """A file of the user's own prompts or conversations."""
    trace: str | None = None
    """A file of arrival times and lengths, or of sessions; or a folder of such files."""
    trace_limit: int | None = setting(None, at_least=1)
    date_order: str | None = setting(None, one_of=("dmy", "mdy"))

    api: str = setting("completions", one_of=("completions", "chat"))
    seed: int | None = setting(None, at_least=0)
    """Default: 0, or a fresh one for an endpoint, whose cache may remember an earlier sweep."""
    extra_body: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    header_env: dict[str, str] = field(default_factory=dict)
    """Headers whose values are secrets: each names the environment variable that holds its value."""

    range_ratio: float | None = setting(None, above=0, at_most=1)
    """Lengths are uniform from this share of isl and osl up to all of them, in place of the distribution."""
    subrequests: int = setting(0, at_least=0, at_most=256)
    """Parallel requests that branch off a turn's context, each with turn_isl new tokens. The next turn awaits them."""
    subrequests_every: int = setting(1, at_least=1)
    """In turns."""
    max_think_s: float | None = setting(None, at_least=0, at_most=MAX_SECONDS)
    """Cuts every pause short, also a recorded one."""

    prompts_column: str | None = None
    trace_columns: dict[str, str] = field(default_factory=dict)
    """The file's name for each meaning in TRACE_MEANINGS that pdrun cannot tell."""
    trace_time_unit: str | None = setting(None, one_of=("s", "ms", "us", "ns"))
    trace_block_tokens: int | None = setting(None, at_least=1, at_most=MAX_TOKENS)
    trace_sessions: bool | None = None
    """Whether a session's turns wait for each other. Default: unless every row has a time of its own and no delay."""
    trace_history: str | None = setting(None, one_of=("whole", "new"))
    """Whether a later turn's length is its whole prompt, or only what it adds to the conversation."""
    trace_spread: bool = False
    """Spread the requests that share a coarse timestamp over its step."""

    @property
    def input_length(self) -> Length:
        return self._length(self.isl, self.isl_stdev, self.isl_min, self.isl_max, floor=self.isl_cached + 1)

    @property
    def output_length(self) -> Length:
        return self._length(self.osl, self.osl_stdev, self.osl_min, self.osl_max, floor=1)

    @property
    def later_turn_tokens(self) -> int:
        return self.turn_isl or self.isl - self.isl_cached

    @property
    def length_distribution(self) -> str:
        return "uniform" if self.range_ratio else self.distribution

    def _length(self, mean: int, stdev: float, low: int | None, high: int | None, floor: int) -> Length:
        if self.range_ratio:
            least, most = max(floor, low or 1, int(self.range_ratio * mean)), min(mean, high or mean)
            return Length((least + most) // 2, max(0, most - least) / 12**0.5, least, most)
        if not stdev and self.distribution != "uniform":
            return Length(mean, 0, mean, mean)
        reach = round(stdev * (3**0.5 if self.distribution == "uniform" else CLIP_STDEVS))
        return Length(mean, stdev, max(floor, low or mean - reach), high or mean + reach)

    def problems(self) -> Iterator[Problem]:
        for name in self.extra_body.keys() & _OWN_FIELDS:
            yield Problem(f"workload.extra_body.{name}", "the measurement depends on pdrun's own value.", "remove it.")
        if self.trace and self.prompts:
            yield Problem(
                "workload.prompts", "a trace already says what each request is.", "remove it or workload.trace."
            )
        if self.trace and self.turns > 1:
            yield Problem("workload.turns", "a trace says itself which requests are turns of a session.", "remove it.")
        for meaning in self.trace_columns.keys() - TRACE_MEANINGS:
            yield Problem(
                f"workload.trace_columns.{meaning}", "no column has that meaning.", suggest(meaning, TRACE_MEANINGS)
            )
        if self.subrequests and (self.trace or self.prompts or self.turns <= self.subrequests_every):
            cause = "they come between the turns of a synthetic conversation, and this workload has no such gap."
            yield Problem(
                "workload.subrequests", cause, "set it to 0, or set workload.turns above workload.subrequests_every."
            )
        if self.turns * (1 + self.subrequests // self.subrequests_every) > MAX_SESSION_REQUESTS:
            cause = f"a session would have over {MAX_SESSION_REQUESTS:,} requests."
            yield Problem("workload.subrequests", cause, "lower it, or workload.turns.")
        if self.trace or self.prompts:
            if self.isl_cached:
                yield Problem("workload.isl_cached", "the file says what prompts share.", "set it to 0.")
            return
        if self.isl_cached >= self.isl:
            cause = f"{self.isl_cached} leaves nothing unique in a prompt of workload.isl={self.isl}."
            fix = f"isl includes the prefix: for {self.isl} more tokens, set it to {self.isl + self.isl_cached}."
            yield Problem("workload.isl_cached", cause, fix)
            return
        for key, length in (("isl", self.input_length), ("osl", self.output_length)):
            low, high = getattr(self, f"{key}_min") or 1, getattr(self, f"{key}_max") or MAX_TOKENS
            by_bounds = self.length_distribution == "uniform" and high < MAX_TOKENS
            if length.low > length.high or not (by_bounds or low <= length.mean <= high):
                cause = f"{length.mean:,} does not lie between workload.{key}_min and workload.{key}_max."
                yield Problem(f"workload.{key}", cause, "choose a length between them, or widen them.")


@dataclass(frozen=True)
class Level:
    """One point's load: users in a closed loop; or a rate, or a trace's speed, with concurrency as its cap."""

    concurrency: int | None = None
    rate: float | None = None
    speed: float | None = None
    repeat: int = field(default=0, compare=False)
    """How many points at this level came before. Each repeat has lengths and arrivals of its own."""

    @property
    def amount(self) -> float:
        """The one of the three that a sweep varies."""
        return self.speed or self.rate or self.concurrency or 0

    @property
    def open_loop(self) -> bool:
        return bool(self.rate or self.speed)

    def __str__(self) -> str:
        again = f", repeat {self.repeat + 1}" if self.repeat else ""
        if not self.open_loop:
            return f"concurrency {self.concurrency}{again}"
        cap = f", at most {self.concurrency} at once" if self.concurrency else ""
        return (f"{self.speed:g}x the trace's speed" if self.speed else f"{self.rate:g} requests/s") + cap + again


@dataclass
class Load:
    concurrency: list[int] = setting(UNSET, at_least=1, at_most=MAX_USERS)
    """Users at each point. Each sends its next request when the last has ended."""
    rate: list[float] = setting([], at_least=1e-4, at_most=1e6)
    """Requests/s at each point, sent whether or not earlier ones have ended. Takes the place of concurrency."""
    speed: list[float] = setting([], at_least=1e-4, at_most=1e9)
    """Replays workload.trace at each of these multiples of its own pace."""
    arrival: str = setting("poisson", one_of=("poisson", "constant", "bursty"))
    burstiness: float = setting(3.0, at_least=0.001, at_most=100)
    """For bursty arrivals: the gaps' standard deviation over their mean. Poisson has 1."""
    max_concurrency: int | None = setting(None, at_least=1, at_most=MAX_USERS)

    search: bool = False
    """Find the highest load that meets the SLO. The list then gives only the kind of load, and where to start."""
    search_points: int = setting(8, at_least=1, at_most=100)
    search_tolerance: float = setting(0.02, above=0, at_most=1)
    """The search ends when a load that meets the SLO and one that misses it are this close."""
    search_min: float | None = setting(None, at_least=1e-4)
    search_max: float | None = setting(None, at_least=1e-4, at_most=1e9)
    """Default: 1 to 4,096 users; for a rate or a speed, from the list's lowest / 256 to its highest x 256."""
    early_stop: bool = False
    """Skip the loads above one that misses the SLO and adds no throughput."""
    repeats: int = setting(1, at_least=1, at_most=1000)
    """Points at each load."""

    requests: int | None = setting(None, at_least=1, at_most=MAX_REQUESTS)
    duration_s: float | None = setting(None, above=0, at_most=MAX_SECONDS)
    """Either one sets every point's size, in place of the next three."""
    requests_per_user: int = setting(UNSET, at_least=1, at_most=MAX_REQUESTS)
    seconds_per_rate: float = setting(UNSET, above=0, at_most=MAX_SECONDS)
    min_requests: int = setting(UNSET, at_least=0, at_most=MAX_REQUESTS)

    warmup_per_user: int = setting(1, at_least=0, at_most=1000)
    ramp_s: float | None = setting(None, at_least=0, at_most=MAX_SECONDS)
    """Users start evenly over this time. Default: as long as the server took to get through the warm-up's prompts."""
    timeout_s: float = setting(UNSET, above=0, at_most=MAX_SECONDS)
    """For a point's warm-up, and again for its measured requests, beyond any time that its schedule takes."""
    idle_timeout_s: float = setting(600.0, above=0, at_most=MAX_SECONDS)
    """A request that goes this long without a token fails."""
    request_timeout_s: float | None = setting(None, above=0, at_most=MAX_SECONDS)
    clients: int | None = setting(None, at_least=1, at_most=256)
    """Client processes. Default: one per 512 streams, up to half of the cores."""
    probe: bool = True
    """Check with a greedy known-answer request that the output is not garbage."""
    save_replies: bool = False
    """Write the text of each measured reply to replies/."""
    outage_s: float = setting(120.0, at_least=0, at_most=MAX_SECONDS)
    """How long to wait for a server that has gone away, before the run fails and can be resumed."""
    search_requests: int | None = setting(None, at_least=0, at_most=MAX_REQUESTS)
    """A search makes a point up to four times as long to reach so many requests. Default: 1,000 in a full sweep."""

    @property
    def levels(self) -> list[Level]:
        if self.speed:
            return [Level(self.max_concurrency, speed=speed) for speed in self.speed]
        if self.rate:
            return [Level(self.max_concurrency, rate=rate) for rate in self.rate]
        return [Level(users) for users in self.concurrency]

    def level_at(self, amount: float) -> Level:
        """Rounded to whole users, or to three digits."""
        if self.speed:
            return Level(self.max_concurrency, speed=float(f"{amount:.3g}"))
        if self.rate:
            return Level(self.max_concurrency, rate=float(f"{amount:.3g}"))
        return Level(max(1, round(amount)))

    @property
    def search_range(self) -> tuple[float, float]:
        if listed := self.speed or self.rate:
            least, most = max(1e-4, min(listed) / SEARCH_REACH), max(listed) * SEARCH_REACH
        else:  # a point of a fixed size cannot keep more users busy than it has requests
            least, most = 1, min(max([SEARCH_USERS, *self.concurrency]), self.requests or MAX_USERS)
        most = self.search_max or max(most, self.search_min or 0)
        return self.level_at(self.search_min or min(least, most)).amount, self.level_at(most).amount

    @property
    def search_start(self) -> float:
        """The middle of the list."""
        (least, most), listed = self.search_range, sorted(level.amount for level in self.levels)
        return self.level_at(min(max(listed[len(listed) // 2], least), most)).amount

    @property
    def max_points(self) -> int:
        return (self.search_points if self.search else len(self.levels)) * self.repeats

    @property
    def highest_level(self) -> Level:
        """No point of the sweep lies above it."""
        if self.search:
            return self.level_at(self.search_range[1])
        return max(self.levels, key=lambda level: level.amount)

    def requests_at(self, level: Level) -> int | None:
        """None if a duration or a trace decides."""
        if self.requests or self.duration_s or level.speed:
            return self.requests
        return round(self._usual_requests(level) * self.lengthening(level))

    def lengthening(self, level: Level) -> float:
        """The factor on a point's requests and its time limit. A few hundred cannot tell two capacities 10% apart."""
        if not (self.search and self.search_requests) or self.requests or self.duration_s or level.speed:
            return 1
        return lengthening_for(self._usual_requests(level), self.search_requests)

    def _usual_requests(self, level: Level) -> int:
        if level.rate:
            return max(1, self.min_requests, round(level.rate * self.seconds_per_rate))
        return max(self.min_requests, (level.concurrency or 0) * self.requests_per_user)

    def problems(self, workload: Workload) -> Iterator[Problem]:
        open_loop = self.rate or self.speed
        if not self.levels:
            yield Problem("load.concurrency", "the list is empty.", "give at least one point, such as [1,8,64].")
        if self.speed and (self.rate or not workload.trace):
            yield Problem("load.speed", "it paces a trace's own arrivals.", "give workload.trace, and no load.rate.")
        if self.requests and self.duration_s:
            yield Problem("load.duration_s", "load.requests also sets a point's size.", "give one of the two.")
        if self.max_concurrency and not open_loop:
            yield Problem("load.max_concurrency", "it caps a rate, and there is none.", "give load.rate, or remove it.")
        if self.requests and not open_loop and self.requests < max(self.concurrency, default=0):
            cause = f"{self.requests} requests cannot keep {max(self.concurrency)} users busy."
            yield Problem("load.requests", cause, "raise it, or use load.requests_per_user.")
        if max(self.rate, default=0) * (self.duration_s or self.seconds_per_rate) > MAX_REQUESTS and not self.requests:
            yield Problem(
                "load.rate", f"a point would have over {MAX_REQUESTS:,} requests.", "lower it, or load.duration_s."
            )
        largest = max([0, *self.concurrency]) * self.requests_per_user
        if largest > MAX_REQUESTS and not (open_loop or self.requests or self.duration_s):
            cause = f"a point would have {largest:,} requests, and the limit is {MAX_REQUESTS:,}."
            yield Problem("load.requests_per_user", cause, "lower it, or load.concurrency.")
        if self.max_points > MAX_POINTS:
            cause = f"the sweep would have {self.max_points:,} points, and the limit is {MAX_POINTS:,}."
            yield Problem("load.repeats" if self.repeats > 1 else "load", cause, "give fewer loads or repeats.")
        if self.ramp_s and self.ramp_s >= (self.duration_s or self.timeout_s):
            cause = (
                f"a ramp of {self.ramp_s:g} s cannot end within the point's {self.duration_s or self.timeout_s:g} s."
            )
            yield Problem("load.ramp_s", cause, "shorten it, or raise load.duration_s or load.timeout_s.")
        if self.search:
            yield from self._search_problems()

    def _search_problems(self) -> Iterator[Problem]:
        if self.search_min and self.search_max and self.search_min > self.search_max:
            cause = f"{self.search_min:g} is above load.search_max={self.search_max:g}."
            yield Problem("load.search_min", cause, "swap the two values, or remove one.")
        most_users = min(self.requests or MAX_USERS, MAX_USERS)
        for key, users in (("search_min", self.search_min), ("search_max", self.search_max)):
            if users and not (self.rate or self.speed) and (users % 1 or users > most_users):
                cause = f"the search is over users, and {users:g} is not a whole number from 1 to {most_users:,}."
                fix = "give such a number; to search over requests/s, give load.rate a first value to try."
                yield Problem(f"load.{key}", cause, fix)


@dataclass
class Slo:
    ttft_ms: float = setting(1000.0, above=0)
    tpot_ms: float = setting(50.0, above=0)
    attainment: float = setting(0.9, at_least=0, at_most=1)
    """The share of requests that must meet both."""
    joint: bool = True
    """False: each limit is met by that share on its own, as in "p90 TTFT and p90 TPOT"."""

    @property
    def summary(self) -> str:
        if not self.joint:
            percentile = f"p{self.attainment * 100:g}"
            return f"{percentile} TTFT ≤ {self.ttft_ms:g} ms and {percentile} TPOT ≤ {self.tpot_ms:g} ms"
        return f"{self.attainment * 100:g}% of requests with TTFT ≤ {self.ttft_ms:g} ms and TPOT ≤ {self.tpot_ms:g} ms"


def lengthening_for(requests: float, wanted: int = SEARCH_REQUESTS) -> float:
    """The factor by which a search lengthens a point of so many requests."""
    return min(max(1, wanted / requests), MOST_LENGTHENING)
