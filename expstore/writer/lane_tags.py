"""The tags of a rollout, each of which is one value or one for each lane."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expstore.errors import SchemaError
from expstore.schema.casting import as_value
from expstore.schema.episodes import Scalar, checked_tag_value, checked_tags


def tags_of_lanes(
    common: Mapping[str, Scalar | None], tags: Mapping[str, Any] | None, lanes: int
) -> list[dict[str, Scalar | None]]:
    """For each lane, the writer's `common` tags and a user's. Raises as `checked_tags` does."""
    if isinstance(tags, Mapping):
        # A TensorDict is a mapping, but to iterate over it gives its rows.
        tags = dict(tags.items())
    names = checked_tags(dict.fromkeys(tags) if isinstance(tags, dict) else tags)
    shared = {**common, **names}
    each = [shared.copy() for _ in range(lanes)]
    for name, given in (tags or {}).items():
        for own, value in zip(each, _value_of_each_lane(name, given, lanes), strict=True):
            own[name] = value
    return each


def _value_of_each_lane(name: str, given: Any, lanes: int) -> Sequence[Scalar | None]:
    if hasattr(given, "ndim"):
        is_numpy = type(given) is np.ndarray
        array = given if is_numpy else as_value(name, given).array
        if array.shape == (lanes, 1):
            array = array[:, 0]
        given = array.tolist()
        if array.shape == (lanes,) and array.dtype.kind in "bif" and array.itemsize <= 8:
            # A tag can have any value of these dtypes, so there is nothing to check.
            return list(given)
    if not isinstance(given, list | tuple | range):
        return [checked_tag_value(name, given)] * lanes
    if len(given) != lanes:
        raise SchemaError(
            f"tag {name!r}: expected one value, or one for each of {lanes} lanes, "
            f"received {len(given)}"
        )
    return [checked_tag_value(name, value) for value in given]
