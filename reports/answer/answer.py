"""An answer's parts, and the sentences that runs and plans share."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engines.plurals import counted
from reports.layout import Layout
from reports.wording import chance, exact, listed, number, times, within
from sweeps.sizing import Sizing
from sweeps.stats.ratio import BETTER, EQUAL, Ratio

MOST_OPTIONS = 5
_MULTIPLES: dict[float, str] = {
    1: "all of",
    2: "twice",
    3: "three times",
    4: "four times",
    5: "five times",
    10: "ten times",
}


class Tile(NamedTuple):
    value: str
    label: str
    note: str = ""


class Command(NamedTuple):
    title: str
    lines: list[str]
    note: str = ""


@dataclass(frozen=True)
class Option:
    """A deployment that was run or predicted."""

    label: str
    layout: Layout
    disaggregated: bool
    aggregated: bool
    """Neither holds for a server whose workers are not known."""
    goodput: float
    """Per GPU, if it has a count of them."""
    served_req_s: float
    gpus: int | None
    source: str
    settings: tuple[str, ...] = ()
    """Those that were varied, in words."""
    open_ended: bool = False
    """It met the SLO at the highest load that tells, so it may serve more."""

    @property
    def words(self) -> str:
        settings = f", with {listed(self.settings, 5)}" if self.settings else ""
        return (self.layout.words or self.label) + settings


@dataclass(frozen=True)
class Answer:
    headline: str
    facts: list[str] = field(default_factory=list)
    """What it carries, and what the target needs."""
    margin: list[str] = field(default_factory=list)
    """How sure it is, and what it must not be read without."""
    short: str = ""
    setting: str = ""
    """What sets it apart from the other answers of its page."""
    chosen: Option | None = None
    options: list[Option] = field(default_factory=list)
    tiles: list[Tile] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        """All that its page has to make room for."""
        lines = [line for command in self.commands for line in command.lines]
        return [str(self), *self.effects, *self.assumptions, *lines]

    def __str__(self) -> str:
        return f"With {self.setting}: " * bool(self.setting) + " ".join([self.headline, *self.facts, *self.margin])


@dataclass(frozen=True)
class Contest:
    """The deployment to take, and the one that it is held against."""

    chosen: Option
    rival: Option | None
    ratio: Ratio | None
    """Of the first to the second; None if that did not meet the SLO, or cannot win."""
    sizing: Sizing
    trace_rate: float | None

    @property
    def across_kinds(self) -> bool:
        one, other = self.chosen, self.rival
        return bool(other and ((one.disaggregated and other.aggregated) or (one.aggregated and other.disaggregated)))

    @property
    def undecided(self) -> bool:
        return bool(self.ratio and self.ratio.outcome != BETTER and not self.ratio.too_close)

    @property
    def verb(self) -> str:
        if self.undecided:
            return "cannot tell"
        if self.across_kinds:
            return "disaggregate" if self.chosen.disaggregated else "do not disaggregate"
        return "deploy"

    @property
    def headline(self) -> str:
        chosen = self.chosen
        if not self.rival:
            serves = f"serves {'at least ' * chosen.open_ended}{number(chosen.served_req_s)} requests/s"
            return f"{chosen.label} {serves} within the SLO{self._source}."
        if self.undecided:
            kind = "disaggregating" if chosen.disaggregated else "not disaggregating"
            return f"Cannot tell yet. It leans to {f'{kind}: ' * self.across_kinds}{chosen.words}."
        return f"{self.verb.capitalize()}{':' * self.across_kinds} {chosen.words}."

    @property
    def short(self) -> str:
        chosen, rival, ratio = self.chosen, self.rival, self.ratio
        if not rival:
            return f"{'at least ' * chosen.open_ended}{number(chosen.served_req_s)} requests/s within the SLO"
        against = f", {times(ratio.value)}x {rival.label}" if ratio else ""
        return f"{self.verb}: {chosen.label}{' leads' * self.undecided}{against}"

    @property
    def _source(self) -> str:
        return "" if self.chosen.source == "measured" else f" ({self.chosen.source})"

    @property
    def facts(self) -> list[str]:
        chosen, least = self.chosen, "at least " * self.chosen.open_ended
        serves = f"serves {least}{number(chosen.served_req_s)} requests/s within the SLO{self._source}"
        found = []
        if self.trace_rate:
            carries = f"It carries {least}{times(chosen.served_req_s / self.trace_rate)} times today's traffic"
            found.append(f"{carries}: it {serves}." if self.rival else f"{carries}.")
        elif self.rival:
            found.append(f"It {serves}.")
        if needed := self._needed:
            target, count, _ = needed
            need = "need" if self.sizing.rate and not self.sizing.multiple else "needs"
            found.append(f"{target[0].upper()}{target[1:]} {need} {count}.")
        return found

    @property
    def _needed(self) -> tuple[str, str, str] | None:
        """The target, what it takes, and how that is made up."""
        chosen, target = self.chosen, self.sizing.target(self.trace_rate)
        if not (target and chosen.served_req_s):
            return None
        multiple = self.sizing.multiple if self.trace_rate else None
        words = (
            f"{_MULTIPLES.get(multiple) or f'{multiple:g} times'} today's traffic"
            if multiple
            else f"{exact(target)} requests/s"
        )
        if (grown := chosen.layout.grown(target, chosen.served_req_s)).gpus:
            return words, counted(grown.gpus, "GPU"), f"workers: {grown.counts}"
        copies = counted(count := Sizing.workers(target, chosen.served_req_s, {"": 1})[""], "deployment")
        return words, counted(count * chosen.gpus, "GPU") if chosen.gpus else copies, f"{copies} like this one"

    @property
    def _rival_words(self) -> str:
        """What it is, to one who does not know its name. Empty if only the name tells."""
        assert self.rival
        if self.across_kinds:
            return f"the best {'aggregated' if self.rival.aggregated else 'disaggregated'} layout"
        own = [words for words in self.rival.settings if words not in self.chosen.settings]
        if self.rival.layout == self.chosen.layout:
            return f"the same with {listed(own, 3)}" if own else ""
        return self.rival.layout.words

    @property
    def margin(self) -> list[str]:
        chosen, rival, ratio = self.chosen, self.rival, self.ratio
        if not rival:
            return []
        this, other = (
            f"This one ({chosen.label})",
            f"{self._rival_words} ({rival.label})" if self._rival_words else rival.label,
        )
        if not ratio:
            return [] if rival.goodput else [f"{this} meets the SLO, which {other} does at no valid load."]
        figure = "goodput per GPU" if chosen.gpus else "goodput"
        gives = f"it gives {times(ratio.value)} times the {figure} ({times(ratio.low)} to {times(ratio.high)})"
        if ratio.outcome == BETTER:
            return [f"{this} is better than {other}: {gives}."]
        if ratio.outcome == EQUAL:
            simpler = " Between equals, take the simpler." * (ratio.value < 1)
            return [f"{this} and {other} are equal within {within(ratio)}.{simpler}"]
        if ratio.value >= 1:
            odds = f"The chance that it is truly ahead is {chance(ratio.chance)}."
        else:
            odds = (
                f"The chance that {rival.label} is truly ahead is {chance(1 - ratio.chance)}, but its lead is slight."
            )
            odds += " Take the simpler."
        return [f"{this} is not shown to be better than {other}: {gives}. {odds}"]

    @property
    def tiles(self) -> list[Tile]:
        chosen, rival, ratio = self.chosen, self.rival, self.ratio
        served, on = number(chosen.served_req_s) + "+" * chosen.open_ended, chosen.gpus and counted(chosen.gpus, "GPU")
        note = f"today's traffic is {number(self.trace_rate)}" if self.trace_rate else "within the SLO"
        tiles = [Tile(served, f"requests/s on {on}" if on else "requests/s", note)]
        if rival and ratio:
            against = rival.label
            if self.across_kinds:
                against = "not disaggregating" if rival.aggregated else "disaggregating"
            span = f"likely {times(ratio.low)} to {times(ratio.high)}"
            tiles.append(Tile(f"{times(ratio.value)}x", f"{'per GPU, ' * bool(on)}against {against}", span))
            if self.undecided:
                tiles.append(Tile(chance(ratio.chance), "chance that it is ahead", "not yet proven"))
        if needed := self._needed:
            tiles.append(Tile(needed[1], f"for {needed[0]}", needed[2]))
        return tiles

    def answer(self, ranked: list[Option]) -> Answer:
        """Its options are the two of the contest, and the best of each other layout."""
        layouts: dict[str, Option] = {}
        for each in filter(None, [self.chosen, self.rival, *ranked]):
            layouts.setdefault(each.layout.words or each.label, each)
        options = sorted(list(layouts.values())[:MOST_OPTIONS], key=lambda each: -each.goodput)
        return Answer(
            self.headline, self.facts, self.margin, self.short, chosen=self.chosen, options=options, tiles=self.tiles
        )
