"""A deployment's workers, in the words of someone who has never seen a topology's name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engines.plurals import counted
from engines.topology import ROLES
from sweeps.sizing import Sizing

_ROLE_WORDS = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}


class Team(NamedTuple):
    workers: int
    gpus_each: int
    """0 on a CPU."""


@dataclass(frozen=True)
class Layout:
    teams: dict[str, Team]
    """By role."""

    @classmethod
    def of(cls, roles: Mapping[str, Any], on_gpus: bool = True) -> "Layout":
        """From a config's topology, or from what parse_name gives."""
        teams = {}
        for role in ROLES:
            if (sizes := roles.get(role) or {}).get("workers"):
                gpus = math.prod(sizes.get(key, 1) for key in ("tp", "pp", "dp"))
                teams[role] = Team(sizes["workers"], gpus * on_gpus)
        return cls(teams)

    @property
    def gpus(self) -> int:
        return sum(team.workers * team.gpus_each for team in self.teams.values())

    def grown(self, target: float, served_req_s: float) -> "Layout":
        """To serve the target."""
        counts = Sizing.workers(target, served_req_s, {role: team.workers for role, team in self.teams.items()})
        return Layout({role: team._replace(workers=counts[role]) for role, team in self.teams.items()})

    @property
    def words(self) -> str:
        """Such as: 3 prefill workers and 1 decode worker, of 4 GPUs each."""
        teams = {counted(team.workers, f"{_ROLE_WORDS[role]} worker"): team for role, team in self.teams.items()}
        sizes = {team.gpus_each for team in teams.values()}
        if not self.gpus:
            return " and ".join(teams)
        if len(teams) > 1 and len(sizes) == 1:
            return f"{' and '.join(teams)}, of {counted(sizes.pop(), 'GPU')} each"
        return " and ".join(
            f"{name} of {counted(team.gpus_each, 'GPU')}{' each' * (team.workers > 1)}" for name, team in teams.items()
        )

    @property
    def counts(self) -> str:
        """Such as: 3 prefill + 1 decode."""
        return " + ".join(f"{team.workers:,} {_ROLE_WORDS[role]}" for role, team in self.teams.items())

    @property
    def sizes(self) -> str:
        """Such as: 2 and 4 GPUs each."""
        *others, last = dict.fromkeys(team.gpus_each for team in self.teams.values())
        each = " each" * (sum(team.workers for team in self.teams.values()) > 1)
        return f"{others[0]} and {last} GPUs each" if others else counted(last, "GPU") + each
