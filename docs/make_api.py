"""Write docs/api.md from the docstrings of the public names: ``python docs/make_api.py``."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sklearn.base import BaseEstimator

import kfc_dask

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

Every name here is imported from `kfc_dask`. This page is made from the docstrings by
`python docs/make_api.py`, so make changes there."""

# The estimators also have methods that only the package calls, so the public ones are listed.
METHODS = """
    fit update predict predict_proba predict_frame predict_dataset predict_interval
    predict_quantiles predict_set predict_to_zarr score explain summary check neighbors support
    prediction_space distances kernel_weights save
""".split()  # noqa: SIM905
DISPLAY_METHODS = ["from_estimator", "from_predictions", "plot"]
TABLE_SECTIONS = {"Parameters", "Attributes", "Returns", "Raises"}


def signature(name: str, function: Any) -> str:
    """The call as a block of code, without the annotations that the tables repeat."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    lines = textwrap.wrap(f"{name}{inspect.Signature(parameters)}", 96, subsequent_indent="    ")
    return "\n".join(["```text", *lines, "```"])


def table(title: str, entries: str) -> str:
    """A numpydoc list: each entry is "name : type", with its description indented below."""
    lines = [f"| {title} | Type | Meaning |", "|---|---|---|"]
    for entry in re.split(r"\n(?=\S)", entries.replace("|", r"\|")):
        head, _, description = entry.partition("\n")
        name, _, kind = head.partition(" : ")
        if title == "Returns" and not kind:
            name, kind = "", name
        lines.append(f"| {name and f'`{name}`'} | {kind} | {' '.join(description.split())} |")
    return "\n".join(lines)


def docstring(documented: Any) -> Iterator[str]:
    """A numpydoc docstring as paragraphs of Markdown."""
    text = (inspect.getdoc(documented) or "").replace("``", "`")
    summary, *sections = re.split(r"\n*^(\w[\w ]*)\n-{3,}\n", text, flags=re.MULTILINE)
    yield summary
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif body != "self":
            yield table(title, body) if title in TABLE_SECTIONS else body


def own_method(kind: type, name: str) -> Any:
    """The method if this package defines it, or else None."""
    method = getattr(kind, name, None)
    return method if method and method.__module__.startswith("kfc_dask") else None


def entry(name: str, documented: Any) -> Iterator[str]:
    yield f"### {name}"
    if not (inspect.isclass(documented) and issubclass(documented, Exception)):
        yield signature(name, documented)
    yield from docstring(documented)


def estimator_methods(estimators: dict[str, type]) -> Iterator[str]:
    """Each method once, with the estimators that share it."""
    for name in METHODS:
        owners: dict[Any, list[str]] = {}
        for owner, kind in estimators.items():
            # An instance hides the methods that do not apply to it, such as a regressor's sets.
            if hasattr(kind(), name) and (method := own_method(kind, name)):
                owners.setdefault(inspect.unwrap(method), []).append(owner)
        if owners:
            yield f"### {name}"
        for method, names in owners.items():
            is_shared_by_all = len(names) == len(estimators)
            yield f"**Of {'every estimator' if is_shared_by_all else ', '.join(names)}:**"
            yield signature(name, method)
            yield from docstring(method)


def paragraphs() -> Iterator[str]:
    public = {name: getattr(kfc_dask, name) for name in sorted(kfc_dask.__all__)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    estimators = {name: kind for name, kind in classes.items() if issubclass(kind, BaseEstimator)}
    displays = {name: kind for name, kind in classes.items() if name.endswith("Display")}
    others = {name: value for name, value in public.items() if name not in estimators | displays}
    methods = [name for name in METHODS if any(own_method(k, name) for k in estimators.values())]
    contents = {
        "Estimators": estimators,
        "Methods of the estimators": methods,
        "Displays": displays,
        "Functions and other classes": others,
    }
    yield INTRODUCTION
    yield "| Section | Names |\n|---|---|\n" + "\n".join(
        f"| {title} | {', '.join(f'[`{name}`](#{name.lower()})' for name in names)} |"
        for title, names in contents.items()
    )
    yield "## Estimators"
    for name, kind in estimators.items():
        yield from entry(name, kind)
    yield "## Methods of the estimators"
    yield from estimator_methods(estimators)
    yield "## Displays"
    for name, kind in displays.items():
        yield f"### {name}"
        yield from docstring(kind)
        for method_name in DISPLAY_METHODS:
            if method := own_method(kind, method_name):
                yield signature(f"{name}.{method_name}", method)
                yield from docstring(method)
    yield "## Functions and other classes"
    for name, value in others.items():
        yield from entry(name, value)


def page() -> str:
    return "\n\n".join(filter(None, paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
