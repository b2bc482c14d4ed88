"""Holding the quick paths of rings and writers against their general ones."""

from types import MappingProxyType

import numpy as np

from expstore import ExpstoreError

# This has a column of each sort for which a form has a rule of its own.
DTYPES = {"bool": "?", "byte": "u1", "long": "i8", "half": "f2", "float": "f4", "double": "f8"}
NAMES = [*DTYPES, "rounded", "pair", "text", "reward", "terminated"]
DECLARED = {"rounded": "float16"}

_SCALARS = [
    *(True, 0, 1, 2, -1, 255, 256, 65_520, 2**24 + 1, 2**53 + 1, 2**63, 2**64, -(2**63) - 1),
    *(0.0, -0.0, 1.0, 0.1, 65_504.0, 65_519.0, 65_520.0, 1e39, float("inf"), float("nan")),
    *(np.True_, np.int8(-1), np.uint8(200), np.int64(1), np.int64(2**53 + 1), np.uint64(3)),
    *(np.float16(0.5), np.float32(0.1), np.float32(1e9), np.float64(0.1), np.float64(1e300)),
    *("a", "", np.str_("b"), b"c", None, 1j, np.array(1.5, "f4"), np.array(1.5, ">f4")),
    np.longdouble(0.5),
]
_PAIRS = [[1, 2], [0.5, 1], [1, "a"], [1], [], np.ones(2, "f4"), np.ones(2), np.ones(3, "f4")]
_NESTED = [(1, 2), {"a": 1}, MappingProxyType({"a": 1}), np.ma.masked_array([1, 2], dtype="f4")]
# These are values of one step, of which most are wrong for any one column.
VALUES = [*_SCALARS, *_PAIRS, *_NESTED]


def by_general_path(batch):
    """The same batch as a mapping that is no dict, for which no form is made."""
    return MappingProxyType(batch)


def usual_batch(rows):
    batch = {name: np.ones(rows, dtype) for name, dtype in DTYPES.items()}
    return batch | {
        "rounded": np.ones(rows),
        "pair": np.ones((rows, 2), "f4"),
        "text": np.full(rows, "usual"),
        "reward": np.ones(rows),
        "terminated": np.zeros(rows, bool),
    }


def unusual_columns(rows):
    """Each of `VALUES` as a column in several ways, and with too many rows or no row axis."""
    for value in VALUES:
        yield value
        yield [value] * rows
        yield [value] * (rows + 1)
        yield [value] + [np.uint8(1)] * (rows - 1)
        if isinstance(value, np.generic | np.ndarray):
            yield np.stack([value] * rows)


def outcome(call, *arguments, **options):
    """None if the call succeeds, or else its error's type and message."""
    try:
        call(*arguments, **options)
    except ExpstoreError as error:
        return type(error), str(error)
    return None
