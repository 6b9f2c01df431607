"""Matching column names as people type them."""

from collections.abc import Iterable


def folded(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()


def find_column(name: str, columns: Iterable[str], source: object) -> str:
    """The column of that name, or else the only one that differs in case and spacing alone."""
    columns = list(columns)
    matches = [name] if name in columns else [c for c in columns if folded(c) == folded(name)]
    if len(matches) != 1:
        shown = ", ".join(map(repr, columns[:30])) + (", ..." if len(columns) > 30 else "")
        fault = "several columns like" if matches else "no column"
        raise ValueError(f"{source} has {fault} {name!r}. Its columns are: {shown}.")
    return matches[0]
