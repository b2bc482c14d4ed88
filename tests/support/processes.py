"""A process that runs several checks in turn, since starting one costs more than most checks."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pkgutil import resolve_name


@contextmanager
def checking_process(package):
    """Give `check("module:function", *arguments)`, which raises what that function raises.

    The module is in `package`, and only the other process imports it.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *arguments: process.submit(
            _call, f"{package}.{name}", arguments
        ).result()


def _call(name, arguments):
    resolve_name(name)(*arguments)
