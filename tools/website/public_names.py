"""A Sphinx extension that keeps private modules out of the reference, and links to its names."""

import re

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.domains.python import PythonDomain
from sphinx.environment import BuildEnvironment

# A bare word in lower case is left alone, since it may be an argument that has a function's name.
QUALIFIED_NAME = re.compile(r"(expstore\.|[A-Z])[\w.]+")


def public_module(name: str) -> str | None:
    """The module to show before a name. A class that users never import is shown without one."""
    is_public = name in ("expstore", "expstore.errors") or name.startswith("expstore.adapters.")
    return name if is_public else None


def link_code_spans(app: Sphinx, page: nodes.document) -> None:
    """Ask for a link from each name in backticks, in the reference and its index."""
    name = app.env.docname
    if name != "docs/api" and not name.startswith("docs/reference/"):
        return
    for code in list(page.findall(nodes.literal)):
        match = QUALIFIED_NAME.match(code.astext())
        if match and not isinstance(code.parent, nodes.reference | pending_xref):
            link = pending_xref(refdomain="py", reftype="obj", reftarget=match[0], refdoc=name)
            code.parent.replace(code, link)
            link += code


def find_public_name(
    app: Sphinx, env: BuildEnvironment, link: pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Resolve a link that Sphinx could not, as its target has no module or a private one."""
    if link["refdomain"] != "py":
        return None
    name = link["reftarget"]
    if name.startswith("expstore."):
        name = name.rpartition(".")[2]
    for target in (name, f"expstore.{name}", f"expstore.errors.{name}"):
        if target in env.domains["py"].objects:
            return env.domains["py"].resolve_xref(
                env, link["refdoc"], app.builder, "obj", target, link, text
            )
    return None


def setup(app: Sphinx) -> None:
    for kind in ("class", "method", "property", "attribute"):
        PythonDomain.directives[kind].option_spec["module"] = public_module
    app.connect("doctree-read", link_code_spans)
    app.connect("missing-reference", find_public_name)
