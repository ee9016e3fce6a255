"""Numbers, loads and lists as the page and the terminal write them."""

import math
import re
from collections.abc import Iterable

from engines.plurals import counted
from sweeps.accuracy.scores import Score
from sweeps.search.levels import level_of
from sweeps.settings import Figures
from sweeps.stats.ratio import EQUAL, Ratio

_VALUES = {
    "true": "on",
    "false": "off",
    "kv_aware": "KV-aware",
    "least_loaded": "least-loaded",
    "round_robin": "round-robin",
}


def number(value: float | None) -> str:
    """About three significant digits."""
    if value is None:
        return "-"
    size = abs(value)
    if 0 < size < 0.01:
        return f"{value:.{1 - math.floor(math.log10(size))}f}" if size > 1e-6 else "0"
    decimals = 0 if size >= 99.95 or size == 0 else 1 if size >= 9.995 else 2 if size >= 0.1 else 3
    return f"{value:,.{decimals}f}"


def exact(value: float) -> str:
    """As summary.csv has it, to six digits."""
    return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.6g}"


def percent(share: float | None) -> str:
    """Rounded down, so that a miss never reads as the target."""
    if share is None:
        return "-"
    return f"{int(share * 1000 + 1e-9) / 10}%" if 0.99 < share < 1 else f"{int(share * 100 + 1e-9)}%"


def interval_of(row: Figures, name: str) -> tuple[float, float] | None:
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return None if low is None or high is None else (low, high)


def load_text(row: Figures) -> str:
    """For a table's first column: users, or requests/s."""
    if not level_of(row).open_loop:
        return str(row["concurrency"])
    text = number(row["rate"])
    return text.rstrip("0").rstrip(".") if "." in text else text


def load_with_unit(row: Figures) -> str:
    return f"{load_text(row)} req/s" if level_of(row).open_loop else counted(row["concurrency"] or 0, "user")


def listed(names: Iterable[str], most: int = 4) -> str:
    words = list(names)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 20 else f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def change(ratio: float) -> str:
    return f"{ratio - 1:+,.0%}".replace("-0%", "+0%")


def chance(share: float) -> str:
    """Never certainty."""
    return "over 99%" if share > 0.99 else "under 1%" if share < 0.01 else f"{share:.0%}"


def within(ratio: Ratio) -> str:
    return f"{max(1, math.ceil(ratio.within * 100 - 1e-9))}%"


def outcome(ratio: Ratio) -> str:
    return f"equal within {within(ratio)}" if ratio.outcome == EQUAL else ratio.outcome


def short_key(key: str) -> str:
    """Without the parts that say nothing among the keys of one study."""
    return re.sub(r"^(topology\.(agg\.)?|model\.|engine\.)", "", key).replace("args.", "")


def value_words(value: str | None) -> str:
    return _VALUES.get((value or "null").lower(), value or "null")


def setting_words(key: str, value: str | None) -> str:
    """As one would say it."""
    name, words = short_key(key), value_words(value)
    if name == "routing":
        return f"{words} routing"
    if name in ("kv_dtype", "quantization") and words not in ("auto", "null"):
        return f"{words.upper()} {'KV cache' if name == 'kv_dtype' else 'weights'}"
    return f"{name.replace('_', ' ')} {words}" if words in ("on", "off") else f"{name}={value or 'null'}"


def shorten(text: str, most: int) -> str:
    """One printable line. The middle goes, since labels differ at their ends."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


def score(found: Score) -> str:
    """With its standard error."""
    return f"{found.value:.3g}" + (f" ± {found.stderr:.2g}" if found.stderr else "")
