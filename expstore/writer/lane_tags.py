"""The tags of a rollout, each of which is one value or one for each lane."""

from collections.abc import Mapping
from typing import Any

from expstore.errors import SchemaError
from expstore.schema.casting import as_value
from expstore.schema.episodes import Scalar, checked_tag_value, checked_tags


def tags_of_lanes(
    common: Mapping[str, Scalar | None], tags: Mapping[str, Any] | None, lanes: int
) -> list[dict[str, Scalar | None]]:
    """For each lane, the writer's `common` tags and a user's. Raises as `checked_tags` does."""
    names = checked_tags(dict.fromkeys(tags) if isinstance(tags, Mapping) else tags)
    shared = {**common, **names}
    by_lane = {}
    for name, given in (tags or {}).items():
        values = as_value(name, given).array.tolist() if hasattr(given, "ndim") else given
        if not isinstance(values, list | tuple | range):
            shared[name] = checked_tag_value(name, values)
        elif len(values) == lanes:
            by_lane[name] = [checked_tag_value(name, value) for value in values]
        else:
            raise SchemaError(
                f"tag {name!r}: expected one value, or one for each of {lanes} lanes, "
                f"received {len(values)}"
            )
    each = [shared.copy() for _ in range(lanes)]
    for name, values in by_lane.items():
        for own, value in zip(each, values, strict=True):
            own[name] = value
    return each
