"""Sphinx's settings for `tools/docs`, which builds the repository's pages where they stand."""

import sys
from pathlib import Path

import expstore

sys.path.append(str(Path(__file__).parent))

project = "expstore"
release = expstore.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
# These are the modules beside this file.
extensions += ["corrections", "pages", "public_names"]

root_doc = "README"
include_patterns = [
    "README.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "docs/examples/*.py",
    "docs/reference/*.rst",
    "schemas/*",
]
# Otherwise Sphinx walks through every file of .venvs.
exclude_patterns = [".*"]
# `pages` turns a script or a schema into Markdown, so that a link to one opens in the browser.
source_suffix = {
    ".md": "markdown",
    ".py": "markdown",
    ".json": "markdown",
    ".rst": "restructuredtext",
}
myst_heading_anchors = 6
# A fence that names no language is plain, as on GitHub.
highlight_language = "text"
# It would turn the two hyphens of an option into a dash.
smartquotes = False

# Backticks in a docstring mark code, as they do in Markdown.
default_role = "code"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "special-members": "__bool__, __enter__, __len__",
}
autodoc_member_order = "bysource"
autodoc_mock_imports = ["ray", "stable_baselines3", "torch"]
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
# These would be spelled out as unions of private types.
autodoc_type_aliases = {name: name for name in ("ArrayLike", "BatchLike", "DTypeLike")}
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"expstore {release}"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False
html_domain_indices = False
