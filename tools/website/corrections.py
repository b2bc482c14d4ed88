"""A Sphinx extension that corrects what autodoc and Napoleon get wrong in the reference."""

import inspect
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature


def keep_result_whole(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    """Give a result an empty type, or Napoleon takes the words before its first colon for one."""
    if "Returns:" in lines:
        first = lines.index("Returns:") + 1
        lines[first] = f"    : {lines[first].lstrip()}"


def signature_of_adapter(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, signature: str, result: str
) -> tuple[str, str] | None:
    """Read an adapter's `__init__`, where autodoc would read the `__new__` of its mocked base."""
    if kind != "class" or signature != "(*args, **kwargs)":
        return None
    _self, *parameters = inspect.signature(value.__init__).parameters.values()
    return stringify_signature(inspect.Signature(parameters), show_annotation=False), ""


def draw_dashes(app: Sphinx, page: nodes.document) -> None:
    """Put a dash between a name and its description, as `smartquotes` would if it were on."""
    for text in list(page.findall(nodes.Text)):
        if text == " -- ":
            text.parent.replace(text, nodes.Text(" \N{EN DASH} "))


def setup(app: Sphinx) -> None:
    # Napoleon has the default priority of 500, so this runs before it.
    app.connect("autodoc-process-docstring", keep_result_whole, priority=400)
    app.connect("autodoc-process-signature", signature_of_adapter)
    app.connect("doctree-read", draw_dashes)
