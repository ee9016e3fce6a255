"""Markdown output, a row at a time, so that a long run shows its progress."""


def row(*cells: object) -> None:
    print("|", " | ".join(str(cell).replace("|", "/") for cell in cells), "|", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def ratio(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.3g}" if theirs else "-"


def verdict(met: bool | None, target: str, seen: str) -> None:
    print(f"- {'not measured' if met is None else 'pass' if met else 'MISS'}: {target}{seen and f' ({seen})'}")
