"""`tools/docs`, run in a copy of the pages with the tests' own environment."""

import html
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from expstore.cli.app import app
from tests.support.api import public_callables
from tests.support.batches import ROOT

pytestmark = pytest.mark.slow


def build_site(folder):
    shutil.copytree(ROOT / "tools", folder / "tools")
    shutil.copy(ROOT / "pyproject.toml", folder)
    # The script takes this for an environment that it has built already.
    venv = folder / ".venvs/docs"
    venv.mkdir(parents=True)
    (venv / "bin").symlink_to(Path(sys.executable).parent)
    shutil.copy(ROOT / "pyproject.toml", venv / "built-from")
    return subprocess.run([folder / "tools/docs"], capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in ("docs", "schemas"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("README.md", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, folder)
    result = build_site(folder)
    assert result.returncode == 0, result.stderr
    return folder / "build/site"


@pytest.fixture(scope="module")
def reference(site):
    return "".join(page.read_text() for page in site.glob("docs/reference/*.html"))


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def test_the_reference_has_every_promised_name(reference):
    lines = (ROOT / "tests/frozen/api.txt").read_text().splitlines()
    promised = {re.match(r"[\w.]+", line)[0] for line in lines} - {"expstore", "writer_options"}
    entries = re.findall(r'<dt class="sig sig-object py" id="(?:expstore\.)?([\w.]+)"', reference)
    # A store's entry points to its base class for what it inherits.
    inherited = [name.replace("Dataset.", "Store.") for name in entries]
    exported = [name.removeprefix("errors.") for name in entries if ".Expstore" in name]
    assert sorted(promised - {*entries, *inherited, *exported}) == []


def test_the_reference_shows_an_adapters_own_signature_and_not_its_mocked_bases(reference):
    assert "SampledBatches(sampler, batch_size, *, batches=None, **options)" in text_of(reference)


def test_the_reference_shows_each_paragraph_of_a_docstring_as_it_was_written(reference):
    text = text_of(reference.replace("*", ""))
    # These are the titles of sections, and the names that begin their entries.
    labels = r"^(?:\w+:$| {4}\**\w+: )"
    changed = []
    for name, function in public_callables():
        parts = re.split(rf"{labels}|^ *- |\n\n", inspect.getdoc(function), flags=re.MULTILINE)
        paragraphs = [" ".join(re.sub("[`*]", "", part).split()) for part in parts]
        changed += [(name, words) for words in paragraphs if words not in text]
    assert changed == []
    assert "`" not in text


def test_the_reference_has_every_option_under_its_command(site):
    page = (site / "docs/reference/commands.html").read_text()
    sections = dict(re.findall(r'<section id="expstore-(\w+)">(.*?)</section>', page, re.DOTALL))
    for name, command in typer.main.get_command(app).commands.items():
        shown = re.findall(r"-[\w-]+", text_of(sections[name]))
        flags = [flag for option in command.params for flag in option.opts + option.secondary_opts]
        assert [flag for flag in flags if flag.startswith("-") and flag not in shown] == [], name


def test_the_index_of_the_api_links_to_the_reference(site):
    page = (site / "docs/api.html").read_text()
    for link in (
        "stores.html#expstore.open",
        "sampling.html#expstore.RingBuffer.sample",
        "writing.html#Recorder.annotate",
        "errors.html#expstore.errors.DamageError",
    ):
        assert f'href="reference/{link}"' in page


@pytest.mark.parametrize("path", ["docs/examples/offline.py", "schemas/step.schema.json"])
def test_a_linked_file_is_shown_whole(site, path):
    page = site / Path(path).with_suffix(".html")
    assert " ".join((ROOT / path).read_text().split()) in text_of(page.read_text())


def test_the_site_loads_nothing_from_another_host(site):
    assert (site / "index.html").exists()
    remote = r"""(?:<link[^>]* href=|\bsrc=|url\(|@import )["']?(?:https?:)?//\S+"""
    for path in (*site.rglob("*.html"), *site.rglob("*.css")):
        assert re.findall(remote, path.read_text()) == [], path


def test_a_broken_link_or_anchor_or_an_unlisted_page_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(
        "# Home\n\n## Manual\n\n| Page | Topic |\n| --- | --- |\n"
        "| **Group** | |\n| [Listed](docs/listed.md) | Links |\n"
    )
    (tmp_path / "docs/listed.md").write_text(
        "# Listed\n\n[Sound](../README.md#manual), [page](no-page.md), [file](no-file.py),\n"
        "[anchor](../README.md#no-anchor) and [own anchor](#no-section).\n"
    )
    (tmp_path / "docs/unlisted.md").write_text("# Unlisted\n")
    result = build_site(tmp_path)
    assert result.returncode != 0
    faults = ["no-page", "no-file", "no-anchor", "no-section", "unlisted"]
    named = [re.search("|".join(faults), line) for line in result.stderr.splitlines()]
    assert all(named), result.stderr
    assert sorted(match[0] for match in named) == sorted(faults)
