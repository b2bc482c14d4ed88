"""The columns of the episodes table, and what may become a tag.

A *tag* is a scalar that a user attaches to an episode. An episode's *facts* are what its row of the
table says that its steps do not: its tags, env, seed, times, and the infos of its last step.
"""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from expstore.errors import ArgumentError, SchemaError
from expstore.schema.agents import STORED_RETURN
from expstore.schema.limits import MAX_TEXT_BYTES

Scalar = bool | int | float | str

TIMESTAMP = pa.timestamp("us", tz="UTC")
EPISODE_SCHEMA = pa.schema(
    {
        "episode": pa.int64(),
        "episode_length": pa.int64(),
        "episode_return": pa.float64(),
        "partial_return": pa.float64(),
        "outcome": pa.string(),
        "env_id": pa.string(),
        "reset_seed": pa.uint64(),
        "started_at": TIMESTAMP,
        "ended_at": TIMESTAMP,
        "_has_steps": pa.bool_(),
        "_env": pa.string(),
    }
)
HIDDEN = ["_has_steps", "_env"]
# A row that takes the place of one of the same length has this column, with a higher number.
REVISION = "_revision"
# The tags that say of a copy which store it came from, and which id it had there.
COPIED_FROM = "copied_from"
COPIED_EPISODE = "copied_episode"
# Tags and infos have these types, narrowest first. A column with several takes the widest.
WIDENING = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}

# These columns of a block carry an episode's facts on its first or last row, from a writer's input
# to its episodes table. No user's column can start with a slash, and shards leave these out.
STARTED_AT = "/started_at"  # microseconds since 1970
ENDED_AT = "/ended_at"
START_FACTS = "/start_facts"  # a dict of tags, env_id, _env and reset_seed
END_FACTS = "/end_facts"  # a dict of info/<key>, and the outcome if the flags do not give it


def as_scalar(value: Any) -> Scalar | None:
    """`value` as a plain Python scalar that the episodes table can hold, or else None."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.item() if value.ndim == 0 and value.dtype.kind in "biufUT" else None
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        text = value.encode(errors="replace").decode()
        return text if text == value and len(text.encode()) <= MAX_TEXT_BYTES else None
    return None


def tags_among(columns: Iterable[str]) -> list[str]:
    """Those columns of an episodes table that are neither built in, nor infos or returns."""
    built_in = EPISODE_SCHEMA.names
    others = ("info/", STORED_RETURN)
    return [name for name in columns if name not in built_in and not name.startswith(others)]


def is_reserved(name: str) -> bool:
    """Whether a user's tag may not have this name."""
    return name in EPISODE_SCHEMA.names or name.startswith(("_", "info/"))


def checked_tags(tags: Mapping[str, Any] | None) -> dict[str, Scalar | None]:
    """A user's tags, checked, with plain values. None stays, and means that the tag is not set."""
    if not isinstance(tags, Mapping | None):
        raise ArgumentError(f"tags must be a dict, got {tags!r}")
    checked: dict[str, Scalar | None] = {}
    for name, value in (tags or {}).items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise SchemaError(f"a tag's name must be printable text, got {name!r}")
        if is_reserved(name):
            raise SchemaError(
                f"tag {name!r} is reserved: a tag may not take the name of a built-in column, "
                "or start with '_' or 'info/'"
            )
        checked[name] = checked_tag_value(name, value)
    return checked


def checked_tag_value(name: str, value: Any) -> Scalar | None:
    """What a user gave for the tag of this name, as a plain value."""
    # An env that runs on JAX or PyTorch gives its verdicts as their scalars.
    is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, np.generic | np.ndarray)
    plain = as_scalar(value.item() if is_tensor and getattr(value, "ndim", None) == 0 else value)
    if plain is None and value is not None:
        raise SchemaError(
            f"tag {name!r}: expected a bool, an int64, a float or a short string, "
            f"received {reprlib.repr(value)}"
        )
    return plain
