import os
import pty
import subprocess
import sys

COMMAND = [sys.executable, "-m", "expstore"]


def run(*arguments, code=0):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=180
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
