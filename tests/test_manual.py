"""The manual's code runs, its links lead somewhere, and its indexes lack nothing."""

import re
import sys

import pytest
import typer

import expstore
from expstore.cli.app import app
from tests.support.batches import ROOT
from tests.support.preloaded import python_with

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.fixture(scope="module")
def run_strictly():
    libraries = ["fsspec", "gymnasium", "numba", "polars", "pyarrow.compute", "pyarrow.parquet"]
    with python_with(libraries, "-W", "error") as run:
        yield run


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(run_strictly, page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if sys.version_info >= (3, 13):
        # dm_control does not install there.
        blocks = [block for block in blocks if "dm_control" not in block]
    run_strictly("\n".join(blocks), tmp_path)


def test_the_reference_pages_list_everything_public():
    pages = {name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("api", "cli")}
    kinds = "Store", "Writer", "Run", "RingBuffer", "Prioritized", "Mixture"
    members = [name for kind in kinds for name in dir(getattr(expstore, kind)) if name[0] != "_"]
    errors = [name for name in vars(expstore.errors) if name.endswith("Error")]
    names = [*expstore.__all__, *members, *errors]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", pages["api"])] == []
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"| `expstore {name} " not in pages["cli"]] == []


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("schemas/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
