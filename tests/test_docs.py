"""The manual: its programs run, its links lead somewhere, and its reference is current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("cluster_configs/*.md")]


def code_of(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL))


def run(*command, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MPLBACKEND": "agg"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose_of(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name} links to {file}#{anchor}")
    assert not broken


def test_the_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/make_api.py"))
    is_current = generator["PAGE"].read_text(encoding="utf-8") == generator["page"]()
    assert is_current, "Run python docs/make_api.py"


@pytest.mark.slow
def test_the_readme_runs(tmp_path):
    code = code_of("README.md", "python")
    smaller = re.sub(r"^rows = [\d_]+", "rows = 1500", code, flags=re.MULTILINE)
    assert smaller != code
    assert "prediction" in run(sys.executable, "-c", smaller, cwd=tmp_path)


@pytest.mark.slow
def test_the_guide_runs(tmp_path):
    # What the guide's text says of its results.
    claims = """
keys = set(model.neighborhoods_["key"])
assert {("shop",), ("product",)} <= keys, keys
flagged = model.check(X_test.assign(price=100 * X_test["price"]))["flagged"]
assert flagged[flagged].index.tolist() == ["price"]
"""
    run(sys.executable, "-c", code_of("docs/guide.md", "python") + claims, cwd=tmp_path)
    run("sh", "-ec", code_of("docs/guide.md", "sh"), cwd=tmp_path)
    forecast = pd.read_csv(tmp_path / "forecast.csv")
    assert set(forecast) == {"shop", "prediction", "lower", "upper"}
    assert len(forecast) == 4000


@pytest.mark.slow
def test_the_schema_page_runs(tmp_path):
    claims = """
assert not model.schema_.loc["id", "used"]
assert model.schema_.loc["sold", ["kind", "reading"]].tolist() == ["date", "day first"]
flagged = model.check(homes.assign(area=10.764 * homes["area"]))["flagged"]
assert flagged[flagged].index.tolist() == ["area"]
"""
    run(sys.executable, "-c", code_of("docs/schema.md", "python") + claims, cwd=tmp_path)
