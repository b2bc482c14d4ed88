import re
import subprocess
import sys
import textwrap
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from expstore import ExpstoreWarning

ROOT = Path(__file__).parents[2]


def steps(count, start=0, *, ends=None):
    """Steps whose reward is their number, and whose obs counts up, so any mix-up shows."""
    numbers = np.arange(start, start + count)
    obs = np.stack([numbers, -numbers], axis=1).astype(np.float32)
    batch = {
        "obs": obs,
        "action": numbers % 3,
        "reward": numbers.astype(np.float64),
        "next_obs": np.stack([numbers + 1, -(numbers + 1)], axis=1).astype(np.float32),
    }
    if ends:
        batch[ends] = numbers == start + count - 1
    return batch


def flat(batch, prefix=""):
    items = enumerate(batch) if isinstance(batch, tuple) else batch.items()
    columns = {}
    for key, value in items:
        is_nested = isinstance(value, dict | tuple)
        columns |= flat(value, f"{prefix}{key}/") if is_nested else {f"{prefix}{key}": value}
    return columns


def assert_same(actual, expected, where=""):
    """The same nesting, dtypes, shapes and bits."""
    if isinstance(expected, dict | tuple):
        assert type(actual) is type(expected), where
        keys = range(len(expected)) if isinstance(expected, tuple) else expected
        assert len(actual) == len(expected), f"{where}: {list(actual)} against {list(expected)}"
        for key in keys:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif expected.dtype.kind in "TU":
        assert actual.tolist() == expected.tolist(), where
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.tobytes() == expected.tobytes(), f"{where}: {actual} against {expected}"


def assert_holds(actual, expected):
    assert_same({name: actual[name] for name in expected}, expected)


@contextmanager
def warns_once(match):
    """Expects exactly one warning, which points at a line of a test."""
    # This does without pytest, which the many subprocesses that import `steps` would pay for.
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    [warning] = caught
    assert warning.category is ExpstoreWarning, warning
    assert re.search(match, str(warning.message)), warning.message
    assert Path(warning.filename).is_relative_to(ROOT / "tests"), warning.filename


def run_python(code, *arguments, check=True, cwd=ROOT, **options):
    result = subprocess.run(
        python_command(code, *arguments),
        capture_output=True,
        text=True,
        timeout=180,
        cwd=cwd,
        **options,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
