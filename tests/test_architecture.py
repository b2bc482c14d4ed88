"""Rules for the source that no linter has. import-linter checks the layers, and finds cycles."""

import ast
import inspect
import re
from dataclasses import is_dataclass

import pytest

from tests.support.api import public_callables
from tests.support.batches import ROOT


def is_private(name):
    # A named tuple's methods are public, in spite of their names.
    is_public = name.endswith("__") or name in ("_", "_replace", "_asdict")
    return name.startswith("_") and not is_public


def definitions(tree):
    """Each name that a module defines, and whether it is a member of one of its own classes.

    A protocol's members belong to whichever class meets it.
    """
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    concrete = [node for node in classes if "Protocol" not in map(ast.unparse, node.bases)]
    in_classes = {node for kind in concrete for node in ast.walk(kind)}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node in in_classes
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node in in_classes
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if is_own:
                yield node.attr, True


def trespasses(sources):
    """Each use of a private name that another folder defines and the user's folder does not.

    A name that no folder defines belongs to a library, and is not this check's business.
    """
    trees = {path: ast.parse(text) for path, text in sources.items()}
    # Every name of ours is a key here, with the folders whose classes have it.
    owners = {}
    for path, tree in trees.items():
        for name, is_member in definitions(tree):
            folders = owners.setdefault(name, set())
            if is_member:
                folders.add(path.rpartition("/")[0])
    for path, tree in trees.items():
        folder = path.rpartition("/")[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                if node.attr in owners and folder not in owners[node.attr]:
                    yield f"{path}:{node.lineno} {node.attr}"
            elif isinstance(node, ast.ImportFrom):
                private = [alias.name for alias in node.names if is_private(alias.name)]
                if node.module.replace(".", "/").rpartition("/")[0] != folder:
                    yield from (f"{path}:{node.lineno} {name}" for name in private)


def test_no_private_name_is_used_outside_its_package():
    paths = ROOT.glob("expstore/**/*.py")
    assert list(trespasses({str(p.relative_to(ROOT)): p.read_text() for p in paths})) == []


@pytest.mark.parametrize(
    "use",
    [
        "thing._secret",
        "thing._secret = 1",
        "from top.a.owner import _secret",
        "def _secret(): thing._secret()",
        "thing._secret()\nclass Wanted(Protocol):\n def _secret(self): ...",
    ],
)
def test_the_check_of_private_names_finds_a_use(use):
    owner = {"top/a/owner.py": "class Thing:\n def _secret(self): ..."}
    assert list(trespasses(owner | {"top/b/user.py": use})) == ["top/b/user.py:1 _secret"]
    assert list(trespasses(owner | {"top/a/neighbour.py": use})) == []


def gaps_in_docstring(function):
    docstring = inspect.getdoc(function)
    if not docstring:
        return ["a docstring"]
    if isinstance(function, property):
        return []
    signature = inspect.signature(function)
    gaps = [
        f"`{name}` under Args:"
        for name in signature.parameters
        if name != "self" and not re.search(rf"^ +\**{name}:", docstring, re.MULTILINE)
    ]
    returns_nothing = signature.return_annotation in (None, "None", signature.empty)
    if not (inspect.isclass(function) or returns_nothing or "Returns:" in docstring):
        gaps.append("Returns:")
    # Only the errors that its own body raises can be found here.
    is_constructor = inspect.isclass(function) and not is_dataclass(function)
    body = inspect.getsource(function.__init__ if is_constructor else function)
    return gaps + [
        error for error in re.findall(r"raise (\w+Error)", body) if error not in docstring
    ]


def test_every_public_callable_documents_its_arguments_its_result_and_its_errors():
    gaps = {name: gaps_in_docstring(function) for name, function in public_callables()}
    assert {name: lacking for name, lacking in gaps.items() if lacking} == {}
