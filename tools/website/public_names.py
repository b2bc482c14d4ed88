"""A Sphinx extension that keeps private modules out of the reference, and links to its names."""

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.domains.python import PythonDomain
from sphinx.environment import BuildEnvironment


def public_module(name: str) -> str | None:
    """None for a private module, so that a class which calls only return has its bare name."""
    is_public = name in ("expstore", "expstore.errors") or name.startswith("expstore.adapters.")
    return name if is_public else None


def link_by_public_name(
    app: Sphinx, env: BuildEnvironment, link: pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Resolve a name that Sphinx did not find, as it is from another module or a private one."""
    if link["refdomain"] != "py":
        return None
    name = link["reftarget"].partition("(")[0]
    if name.startswith("expstore.") and not name.startswith("expstore.adapters."):
        name = name.rpartition(".")[2]
    for module in ("expstore", "expstore.errors"):
        link["py:module"] = module
        found = env.domains["py"].resolve_xref(
            env, link["refdoc"], app.builder, "obj", name, link, text
        )
        if found:
            return found
    return None


def setup(app: Sphinx) -> None:
    for kind in ("class", "method", "property", "attribute"):
        PythonDomain.directives[kind].option_spec["module"] = public_module
    app.connect("missing-reference", link_by_public_name)
