"""Running the `expstore` command, in this process where that shows the same as a new one."""

import importlib
import io
import os
import pty
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest

from expstore.cli import main

COMMAND = [sys.executable, "-m", "expstore"]

_HIDDEN_BY_PYTHON = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def run(*arguments, code=0):
    """Run the command in this process, which saves a second or two of imports.

    Returns a `subprocess.CompletedProcess` with text, after checking its exit code. An exception
    that a user would have seen as a traceback is raised.
    """
    arguments = [str(argument) for argument in arguments]
    with (
        _captured("stdout", descriptor=1) as stdout,
        _captured("stderr", descriptor=2) as stderr,
        _like_a_new_interpreter(arguments),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    exit_code = ending.value.code or 0
    assert exit_code == code, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())


def run_as_process(*arguments, code=0, **options):
    """`run`, for a test of limits, imports or exiting. The options go to `subprocess.run`."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options
    )
    assert result.returncode == code, result.stderr
    return result


def on_terminal(*arguments, stream):
    """What the command writes to a terminal on this stream."""
    ours, theirs = pty.openpty()
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: theirs}
    with subprocess.Popen([*COMMAND, *arguments], env=os.environ | {"TERM": "xterm"}, **pipes):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while data := terminal.read(4096):
                    shown += data
            except OSError:  # How Linux says that the other side has closed.
                pass
    return shown.decode()


@contextmanager
def _captured(name, descriptor):
    """Yields a buffer that is filled at the end. Workers and native code write to it too."""
    text = io.StringIO()
    original = os.dup(descriptor)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
        os.dup2(file.fileno(), descriptor)
        try:
            with (
                open(descriptor, "w", encoding="utf-8", closefd=False) as stream,
                mock.patch.object(sys, name, stream),
            ):
                yield text
        finally:
            os.dup2(original, descriptor)
            os.close(original)
        file.seek(0)
        text.write(file.read())


@contextmanager
def _like_a_new_interpreter(arguments):
    """Give the command what it would start with, and afterwards undo what it does to a process."""
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(sys, "argv", ["expstore", *arguments]))
        undo.enter_context(mock.patch.object(sys, "stdin", io.StringIO()))
        undo.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.getsignal(number))

        undo.enter_context(warnings.catch_warnings(action="default"))
        for category in _HIDDEN_BY_PYTHON:
            warnings.simplefilter("ignore", category)

        importlib.invalidate_caches()
        undo.callback(_forget_users_modules, already_loaded=set(sys.modules))
        yield


def _forget_users_modules(already_loaded):
    """`--policy` imports from the working directory, and the next test may use the same name."""
    for name in sys.modules.keys() - already_loaded:
        if Path(f"{name}.py").exists():
            del sys.modules[name]
