"""What speculative decoding gains in a step, and what it drafts with."""

from typing import NamedTuple

from engines.flags.dialect import USUAL_DRAFT_TOKENS
from engines.model import Speculative
from engines.sim.cost_constants import Constants


class Drafting(NamedTuple):
    tokens: int = 0
    accept_length: float = 1.0
    passes: int = 0
    """Of a draft model, which is taken to be one layer and an output head."""


NO_DRAFTING = Drafting()


def acceptance_name(method: str) -> str:
    """The constant that holds for this method."""
    kind = "mtp" if "mtp" in method else "ngram" if "ngram" in method or method == "suffix" else "draft"
    return f"{kind}_acceptance"


def accept_length(chance: float, tokens: int) -> float:
    """A step gains one token, and the drafted ones up to the first that is refused."""
    return sum(chance**position for position in range(tokens + 1))


def drafting(speculative: Speculative, constants: Constants) -> Drafting:
    if not speculative.method:
        return NO_DRAFTING
    tokens, name = speculative.tokens or USUAL_DRAFT_TOKENS, acceptance_name(speculative.method)
    length = speculative.accept_length or accept_length(getattr(constants, name), tokens)
    return Drafting(tokens, round(min(length, tokens + 1), 2), 0 if name == "ngram_acceptance" else tokens)
