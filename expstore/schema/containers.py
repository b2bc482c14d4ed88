"""What a batch may come in besides a dict: a NamedTuple, a dataclass, or any mapping."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar, Protocol

from expstore.errors import ArgumentError
from expstore.schema.limits import MAX_NESTING
from expstore.schema.nesting import PLAIN_LEAVES, Batch, Path, leaves, too_deep


class _NamedTuple(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


BatchLike = Mapping[str, Any] | _NamedTuple | _Dataclass
# `dict` comes first, since it is several times as quick to test for.
MAPPINGS = (dict, Mapping)


def as_dicts(batch: object, noun: str = "a batch") -> Batch:
    """The batch as nested dicts and tuples, with the same arrays. A field that is None is left out.

    A NamedTuple inside it stays a tuple. `noun` is what an `ArgumentError` calls the batch.
    """
    if isinstance(batch, tuple) and hasattr(batch, "_asdict"):
        batch = _without_none(batch._asdict())
    plain = _plain(batch, ())
    if type(plain) is not dict:
        raise ArgumentError(
            f"{noun} is a dict, a NamedTuple, a dataclass or a TensorDict, "
            f"got {type(batch).__name__}"
        )
    return plain


def has_dataclass(batch: Mapping[str, Any]) -> bool:
    """Whether there is a dataclass among the batch's nested dicts and tuples."""
    return any(is_dataclass(value) for _, value in leaves(batch))


def _plain(value: Any, path: Path) -> Any:
    if type(value) in PLAIN_LEAVES:
        return value
    if len(path) > MAX_NESTING:
        raise too_deep(path, MAX_NESTING)
    if isinstance(value, MAPPINGS):
        # A TensorDict iterates over its rows, and its `items` leaves strings in wrappers.
        keys = value.keys()
        return {key: _plain(value[key], (*path, key)) for key in keys}
    if isinstance(value, tuple):
        return tuple(_plain(member, (*path, n)) for n, member in enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        named = {field.name: getattr(value, field.name) for field in fields(value)}
        return _plain(_without_none(named), path)
    return value


def _without_none(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if value is not None}
