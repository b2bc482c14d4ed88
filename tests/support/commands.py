"""Running the `expstore` command, in this process where that shows the same as a new one."""

import errno
import importlib
import io
import os
import pty
import signal
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest

from expstore.cli import main

COMMAND = [sys.executable, "-m", "expstore"]

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_HIDDEN_BY_PYTHON = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def run(*arguments, code=0, terminal=None, typed=None):
    """Run the command in this process, which saves a second or two of imports.

    `terminal` is "stdout" or "stderr", to connect that stream to a terminal. With `typed`, stdin is
    a terminal on which that text has been typed.

    Returns a `subprocess.CompletedProcess` with text, after checking its exit code. An exception
    that a user would have seen as a traceback is raised.
    """
    arguments = [str(argument) for argument in arguments]
    with (
        _keyboard(typed),
        _captured("stdout", is_terminal=terminal == "stdout") as stdout,
        _captured("stderr", is_terminal=terminal == "stderr") as stderr,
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
    return getattr(run(*arguments, terminal=stream), stream)


@contextmanager
def _keyboard(typed):
    if typed is None:
        with mock.patch.object(sys, "stdin", io.StringIO()):
            yield
        return
    ours, theirs = pty.openpty()
    with open(ours, "w") as keys, open(theirs) as stdin, mock.patch.object(sys, "stdin", stdin):
        print(typed, end="", file=keys, flush=True)
        yield


@contextmanager
def _captured(name, is_terminal):
    """Yields a buffer that is filled at the end. Workers and native code write to it too."""
    text = io.StringIO()
    descriptor = _DESCRIPTORS[name]
    original = os.dup(descriptor)
    with _terminal(text) if is_terminal else _file(text) as target:
        os.dup2(target, descriptor)
        try:
            with (
                open(descriptor, "w", encoding="utf-8", closefd=False) as stream,
                mock.patch.object(sys, name, stream),
            ):
                yield text
        finally:
            os.dup2(original, descriptor)
            os.close(original)


@contextmanager
def _file(text):
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
        yield file.fileno()
        file.seek(0)
        text.write(file.read())


@contextmanager
def _terminal(text):
    ours, theirs = pty.openpty()
    # A terminal holds only a few lines that nobody has read.
    with ThreadPoolExecutor(1) as pool, mock.patch.dict(os.environ, TERM="xterm"):
        shown = pool.submit(_read_until_closed, ours)
        try:
            yield theirs
        finally:
            os.close(theirs)
    text.write(shown.result().decode())


def _read_until_closed(descriptor):
    shown = b""
    with open(descriptor, "rb", buffering=0) as terminal:
        try:
            while data := terminal.read(4096):
                shown += data
        except OSError as error:
            # This is how Linux says that the other side has closed.
            if error.errno != errno.EIO:
                raise
    return shown


@contextmanager
def _like_a_new_interpreter(arguments):
    """Give the command what it would start with, and afterwards undo what it does to a process."""
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(sys, "argv", ["expstore", *arguments]))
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
