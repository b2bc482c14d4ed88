"""A pytest plugin that adds `--quick`, which runs the tests that are not marked `slow`."""

import re

import pytest

# These fixtures start a server, whose libraries the quick tier does not install. A test gets one
# by asking for it, or through a parameter that names it, as those of `place` do.
_SERVER_FIXTURES = {
    f"{service}{suffix}"
    for service in ("s3", "gcs", "azure")
    for suffix in ("", "_place", "_server")
}
_WHOLE_MODULE_IS_SLOW = re.compile(r"^pytestmark = .*\bpytest\.mark\.slow\b", re.MULTILINE)


def slow(*cases):
    """Cases of a sweep that the quick tier leaves out. A tuple has a value for each parameter."""
    spread = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*values, marks=pytest.mark.slow) for values in spread]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_ignore_collect(collection_path, config):
    """A module that is slow as a whole is not even imported, so it may import what it likes."""
    is_candidate = config.getoption("quick") and collection_path.match("test_*.py")
    if is_candidate and _WHOLE_MODULE_IS_SLOW.search(collection_path.read_text()):
        return True
    return None


# This comes first so that `-m slow` sees the marks too.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _needs_a_server(item):
            item.add_marker(pytest.mark.slow)
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]


def _needs_a_server(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
    return bool(names & _SERVER_FIXTURES)


def _is_slow(item):
    return item.get_closest_marker("slow") is not None
