"""A pytest plugin that adds `--every-package`, which fails a run that leaves a package untested.

The package expstore/NAME counts as tested when a test under tests/NAME has called its code and
passed. Importing it does not count, and neither does a test that was skipped or left out.
"""

import sys
import traceback

import pytest

_PROPERTY = "called package"


def pytest_addoption(parser):
    parser.addoption("--every-package", action="store_true", help="fail if a package has no test")


def pytest_configure(config):
    if config.getoption("every_package"):
        config.pluginmanager.register(_PackageCheck(config.rootpath))


class _PackageCheck:
    def __init__(self, root):
        self._tests = root / "tests"
        self._untested = {path.parent.name for path in root.glob("expstore/*/__init__.py")}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        package = item.path.relative_to(self._tests).parts[0]
        if package not in self._untested:
            return (yield)

        # Watching every call is slow, so it ends with the first one that counts.
        def watch(frame, event, argument):
            if event == "call" and _is_in(frame, package) and not _is_importing(frame):
                sys.setprofile(None)
                item.user_properties.append((_PROPERTY, package))

        sys.setprofile(watch)
        try:
            return (yield)
        finally:
            sys.setprofile(None)

    def pytest_runtest_logreport(self, report):
        """xdist's main process runs no tests, and learns of the calls through their reports."""
        if report.when == "call" and report.passed:
            self._untested.discard(dict(report.user_properties).get(_PROPERTY))

    def pytest_sessionfinish(self, session):
        is_worker = hasattr(session.config, "workerinput")
        if self._untested and not is_worker and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for package in sorted(self._untested):
            message = f"FAILED: no test under tests/{package} called expstore.{package} and passed"
            terminalreporter.write_line(message, red=True)


def _is_in(frame, package):
    return frame.f_globals.get("__name__", "").split(".")[:2] == ["expstore", package]


def _is_importing(frame):
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    return any(caller.f_globals.get("__name__") == "importlib._bootstrap" for caller in callers)
