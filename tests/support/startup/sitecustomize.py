"""A Python that a test starts runs this first, if it inherits the PYTHONPATH of conftest.py."""

import atexit
import gc
import os
import sys

# A short process otherwise spends a third of its time looking for garbage among the objects of
# libraries, both while it imports them and as it exits.
gc.set_threshold(1_000_000)
# The `usual_exit` fixture sets this variable.
if "TESTS_USUAL_EXIT" not in os.environ:
    atexit.register(gc.freeze)


# Each of these libraries is hidden from the package beside it.
UNNEEDED_BY = {"pandas": "expstore", "scipy": "numba"}


class AsInAPlainInstall:
    """Hides libraries that only the tests install from the code that would import them in passing.

    pyarrow imports pandas during expstore's calls, which doubles the cost of a process that writes
    a row, and Numba imports SciPy. Other libraries still get them, and after that everyone does.
    """

    def find_spec(self, name, path=None, target=None):
        if name not in UNNEEDED_BY:
            return
        importer = sys._getframe(1)
        while importer.f_code.co_filename.startswith("<frozen importlib"):
            importer = importer.f_back
        if importer.f_globals.get("__name__", "").partition(".")[0] == UNNEEDED_BY[name]:
            raise ModuleNotFoundError(f"a plain install has no {name}", name=name)


sys.meta_path.insert(0, AsInAPlainInstall())
