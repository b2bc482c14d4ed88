"""Taking info dicts apart. Envs put anything in them, so nothing here raises."""

from collections.abc import Mapping
from typing import Any

from expstore.schema.episodes import Scalar, as_scalar
from expstore.schema.limits import MAX_NESTING
from expstore.schema.nesting import Path, flatten, name_of


def info_leaves(info: Any) -> list[tuple[Path, Any]]:
    """Every value but None, with its path. What is nested too deeply counts as one value."""
    leaves = flatten(info, ("info",), child_path=_child_path, depth=MAX_NESTING - 1)
    return [(path, value) for path, value in leaves if value is not None]


def _child_path(key: object, path: Path) -> Path:
    return (*path, *str(key).split("/"))


def scalars_of(info: Any) -> dict[str, Scalar]:
    """What an episode's last info adds to its row."""
    named = ((name_of(path), as_scalar(leaf)) for path, leaf in info_leaves(info) if len(path) > 1)
    return {name: value for name, value in named if value is not None and name.isprintable()}


def info_of_lane(
    infos: Mapping[Any, Any] | list[dict[Any, Any]], lane: int, lanes: int
) -> dict[Any, Any]:
    """One env's info, out of a vector env's arrays and their `_key` masks."""
    if isinstance(infos, list):
        return infos[lane]
    info = {}
    for key, values in infos.items():
        is_mask = (
            isinstance(key, str) and key.startswith("_") and any(f"_{k}" == key for k in infos)
        )
        mask = infos.get(f"_{key}")
        if is_mask or key == "final_obs" or (mask is not None and not mask[lane]):
            continue
        if isinstance(values, Mapping):
            info[key] = info_of_lane(values, lane, lanes)
        else:
            is_per_lane = getattr(values, "shape", ())[:1] == (lanes,) or (
                isinstance(values, list | tuple) and len(values) == lanes
            )
            info[key] = values[lane] if is_per_lane else values
    return info
