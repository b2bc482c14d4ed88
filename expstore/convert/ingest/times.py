"""Times as tables have them."""

from datetime import UTC, datetime
from typing import Any

from expstore.convert.options import Notes


def as_time(name: str, value: Any, notes: Notes) -> datetime | None:
    """A cell of the named column as a time with a zone. Raises `ValueError` if it is none."""
    if value is None:
        return None
    try:
        if isinstance(value, int | float):
            # A spreadsheet counts days, and a script may log the seconds since it started.
            notes.add(f"{name!r} was taken as seconds since 1970, and is before 2001", value < 1e9)
            return datetime.fromtimestamp(value, UTC)
        time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except (ValueError, OverflowError, OSError) as error:
        raise ValueError(
            f"column {name!r} has {value!r}, which is neither an ISO 8601 time nor seconds since "
            f"1970; keep it as it is with --map {name}=source_{name}"
        ) from error
    if time.tzinfo is None:
        notes.add("times with no zone were taken as UTC")
        return time.replace(tzinfo=UTC)
    return time
