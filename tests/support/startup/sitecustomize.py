"""Every Python that a test starts runs this first, since conftest.py puts it on PYTHONPATH."""

import atexit
import gc
import os
import sys

# A short process otherwise spends a third of its time looking for garbage among the objects of
# libraries, both while it imports them and as it exits. The `usual_exit` fixture sets this name.
gc.set_threshold(100_000)
if "TESTS_USUAL_EXIT" not in os.environ:
    atexit.register(gc.freeze)


class NoPandasForExpstore:
    """Hides pandas from expstore's calls to pyarrow, as in a plain install.

    pyarrow imports pandas if it is there, which doubles the cost of a process that writes a row.
    Other libraries still get it, and so does pyarrow once one of them has imported it.
    """

    def find_spec(self, name, path=None, target=None):
        if name != "pandas":
            return
        importer = sys._getframe(1)
        while importer.f_code.co_filename.startswith("<frozen importlib"):
            importer = importer.f_back
        if importer.f_globals.get("__name__", "").startswith("expstore."):
            raise ModuleNotFoundError("a plain install has no pandas", name=name)


sys.meta_path.insert(0, NoPandasForExpstore())
