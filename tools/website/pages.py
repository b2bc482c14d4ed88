"""A Sphinx extension that adds to the repository's files what a site needs and GitHub does not."""

import re
from pathlib import Path

from sphinx.application import Sphinx

GROUP_ROW = re.compile(r"^\| \*\*(.+?)\*\* \|", re.MULTILINE)
PAGE_ROW = re.compile(r"^\| \[(.+?)\]\((.+?)\) \|", re.MULTILINE)
# A page lists its reference pages in a comment, since they are of no use on GitHub.
SUBPAGES = re.compile(r"<!-- On the site:\n(.*?)-->", re.DOTALL)


def navigation(readme: str) -> str:
    """A hidden table of contents for each group in the README's table of pages."""
    table = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    _, *parts = GROUP_ROW.split(table)
    contents = ""
    for group, rows in zip(parts[::2], parts[1::2], strict=True):
        entries = "".join(f"{title} <{path}>\n" for title, path in PAGE_ROW.findall(rows))
        contents += f"\n```{{toctree}}\n:hidden:\n:caption: {group}\n\n{entries}```\n"
    return contents


def listing(path: Path, code: str) -> str:
    """A page that shows a file. It needs no row in the table of pages."""
    return (
        f"---\norphan: true\n---\n# {path.name}\n\n{{download}}`Download this file <{path.name}>`\n"
        f"\n````{path.suffix.lstrip('.')}\n{code}````\n"
    )


def completed(name: str, path: Path, text: str) -> str:
    """The Markdown that the site shows for a file."""
    if path.suffix in (".py", ".json"):
        return listing(path, text)
    if name == "README":
        return text + navigation(text)
    return SUBPAGES.sub(r"```{toctree}\n:maxdepth: 1\n\n\1```", text)


def on_source_read(app: Sphinx, name: str, source: list[str]) -> None:
    # Sphinx passes the text as the one item of a list, so that it can be replaced.
    source[0] = completed(name, app.env.doc2path(name), source[0])


def setup(app: Sphinx) -> None:
    app.connect("source-read", on_source_read)
