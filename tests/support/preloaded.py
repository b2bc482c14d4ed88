"""Running many short scripts, without importing the same libraries again for each.

One process imports the libraries and forks for each script. The child imports expstore itself, and
goes through all of Python's exit.
"""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import types
import warnings
from contextlib import contextmanager
from pathlib import Path

# Taking ROOT from `batches` would import expstore before the fork.
_ROOT = Path(__file__).parents[2]
_PRINTED = "printed.txt"
# This is under pytest's own limit, so that a script that hangs is ended and shows what it printed.
_LIMIT_SECONDS = 500


@contextmanager
def python_with(libraries, *flags, **environment):
    """Give `run(code, folder)`, which runs the code in that folder, as `python -c` would.

    It checks the exit code, and returns what was printed on either stream.
    """
    if sys.platform == "darwin":
        # There, a child may abort if it was forked after PyTorch had loaded the system's libraries.
        libraries = []
    serve = f"from tests.support.preloaded import serve; serve({libraries!r})"
    with subprocess.Popen(
        [sys.executable, *flags, "-c", serve],
        cwd=_ROOT,
        env=os.environ | {"TESTS_USUAL_EXIT": "1"} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run(code, folder):
            print(json.dumps([code, str(folder)]), file=server.stdin, flush=True)
            exit_code = server.stdout.readline()
            assert exit_code, f"the process that imports {libraries} has failed"
            printed = (folder / _PRINTED).read_text()
            assert int(exit_code) == 0, printed
            return printed

        yield run


def serve(libraries):
    for name in libraries:
        importlib.import_module(name)
    # The garbage collector then skips the libraries' objects, also as each child exits.
    gc.freeze()
    for request in sys.stdin:
        # Python warns of a fork beside threads, and the allocators of some libraries have one.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            _run_as_main(*json.loads(request))
            return
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


def _run_as_main(code, folder):
    os.chdir(folder)
    signal.alarm(_LIMIT_SECONDS)
    with open(os.devnull) as nothing, open(_PRINTED, "w") as printed:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(printed.fileno(), sys.stdout.fileno())
        os.dup2(printed.fileno(), sys.stderr.fileno())
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(code, vars(main))
