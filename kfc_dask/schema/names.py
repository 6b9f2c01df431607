"""Matching column names as people type them."""

from collections import defaultdict
from collections.abc import Iterable


def folded(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()


def match_columns(names: Iterable[str], columns: Iterable[str], source: object) -> list[str]:
    """For each name its column, or else the only one that differs in case and spacing alone."""
    columns, alike, found = list(columns), defaultdict(list), []
    for column in columns:
        alike[folded(column)].append(column)
    for name in names:
        matches = alike[folded(name)]
        if name not in matches and len(matches) != 1:
            shown = ", ".join(map(repr, columns[:30])) + (", ..." if len(columns) > 30 else "")
            fault = "several columns like" if matches else "no column"
            raise ValueError(f"{source} has {fault} {name!r}. Its columns are: {shown}.")
        found.append(name if name in matches else matches[0])
    return found


def positional_names(width: int) -> list[str]:
    return [f"x{i}" for i in range(width)]
