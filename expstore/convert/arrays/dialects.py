"""What some writers mean by their arrays, beyond what the names say. Each is known by its names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from expstore.convert.arrays.parts import Arrays, Part, whole
from expstore.convert.containers.cells import DescribedCells, child_path
from expstore.convert.ingest.destination import Destination
from expstore.convert.ingest.layouts.alignment import blank_rows
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.ingest.uneven import codec_of_file
from expstore.convert.names import ALL_FLAGS, ENDS, OVER
from expstore.convert.own_exports import UNFINISHED
from expstore.schema.arrays import is_numeric
from expstore.schema.cells.picture_files import declared_by
from expstore.schema.codecs.codec import Codec
from expstore.schema.columns import Column
from expstore.schema.nesting import root_of
from expstore.support.notices import listed

_OF_DREAMER = ("action", "reward", "discount", "is_first", "logprob", "reset", *ALL_FLAGS)
_OF_ITS_REPLAY = ("id", "stepid", "consec", "deter", "stoch", "enc", "dyn", "dec", "log")
_NOT_OBSERVED = (*_OF_DREAMER, *_OF_ITS_REPLAY, "episode", "t", "agent", "info")
# Time limits are multiples of this.
_ROUND = 50


def translate(part: Part, destination: Destination) -> Layout | None:
    """Change the part's arrays to say the same in our terms. Returns its layout, if known."""
    layouts = [dialect(part, destination) for dialect in _DIALECTS]
    return next(filter(None, layouts), None)


def _episode_starts(part: Part, destination: Destination) -> None:
    """Stable-Baselines marks first steps. Its returns tell whether the last episode ended."""
    arrays = part.arrays
    if "episode_starts" in arrays and arrays.keys().isdisjoint(ALL_FLAGS):
        if "agent" in arrays:
            # The row before a start is another env's.
            arrays["is_first"] = arrays.pop("episode_starts")
            return
        starts = whole(arrays.pop("episode_starts"))
        returns = part.scalars.get("episode_returns")
        has_ended = getattr(returns, "shape", None) == (np.count_nonzero(starts),)
        arrays["done"] = np.append(starts[1:], has_ended)


def _other_dones(part: Part, destination: Destination) -> None:
    """JAXRL and others have a flag for each step under a name that may also mean something else."""
    arrays = part.arrays
    for name in ("dones_float", "episode_ends", "episode_end"):
        is_there = name in arrays and arrays.keys().isdisjoint(ALL_FLAGS)
        if is_there and np.isin(whole(arrays[name]), (0, 1)).all():
            arrays["done"] = arrays.pop(name)


def _step_types(part: Part, destination: Destination) -> Layout | None:
    """In V-D4RL, as in dm_env, 0 is the type of an episode's first row and 2 that of its last."""
    arrays = part.arrays
    if not ({"step_type", "discount"} <= arrays.keys() and arrays.keys().isdisjoint(ALL_FLAGS)):
        return None
    types = whole(arrays["step_type"])
    if not (types.ndim == 1 and is_numeric(types.dtype) and np.isin(types, (0, 1, 2)).all()):
        return None
    del arrays["step_type"]
    arrays.setdefault("is_first", types == 0)
    arrays[OVER] = types == 2
    part.sign = "where 'step_type' says"
    if "next_step_type" not in arrays:
        return None
    # TF-Agents has this too. Its last row only leads to the reset, and the step before has the end.
    is_last_step = whole(arrays.pop("next_step_type")) == 2
    is_terminal = is_last_step & (whole(arrays["discount"]) == 0)
    lanes = len(np.unique(whole(arrays["agent"]))) if "agent" in arrays else 1
    arrays["terminated"] = np.roll(is_terminal, lanes) & arrays[OVER]
    return Layout(align="final")


def _td_mpc(part: Part, destination: Destination) -> None:
    """It fills all but the observation of a first row with NaN, and so its flag too."""
    arrays = part.arrays
    if {"terminated", "reward"} <= arrays.keys() and arrays["terminated"].dtype.kind == "f":
        flags = whole(arrays["terminated"])
        is_filler = np.isnan(flags)
        if is_filler[:1].any() and np.array_equal(is_filler, np.isnan(whole(arrays["reward"]))):
            arrays["terminated"] = np.nan_to_num(flags)


def _maniskill(part: Part, destination: Destination) -> None:
    """A demonstration may go on past the env's time limit, and is `truncated` from there on."""
    arrays = part.arrays
    if part.mark != OVER or "truncated" not in arrays or destination.options.boundaries == "flags":
        return
    flags = whole(arrays["truncated"])
    if flags.ndim == 1 and flags[-2:].tolist() == [1, 1]:
        arrays["truncated"] = np.arange(len(flags)) == len(flags) - 1
        destination.notes.add(
            "# episode(s) went on after 'truncated' was set, which only the last step keeps; if "
            "each such flag ends an episode, pass --boundaries flags"
        )


def _d3rlpy(part: Part, destination: Destination) -> None:
    """In its first format only these end an episode, and `terminals` may be set a row early."""
    arrays = part.arrays
    if "episode_terminals" not in arrays:
        return
    ends = arrays["done"] = whole(arrays.pop("episode_terminals"))
    if "terminated" in arrays:
        given = arrays["source_terminal"] = arrays["terminated"]
        arrays["terminated"] = whole(given) * ends
        destination.notes.add(
            "# terminal flag(s) not at an episode's end went to 'source_terminal'",
            np.count_nonzero(whole(given)) - np.count_nonzero(arrays["terminated"]),
        )


def _our_d4rl(part: Part, destination: Destination) -> None:
    """An export of ours that has lost its ids still marks the timeouts that were none."""
    arrays = part.arrays
    if UNFINISHED in arrays and "truncated" in arrays:
        arrays[ENDS] = whole(arrays.pop(UNFINISHED))
        arrays["truncated"] = np.where(arrays[ENDS], False, whole(arrays["truncated"]))


def _ogbench(part: Part, destination: Destination) -> Layout | None:
    """It has no rewards, and `terminals` marks the last state of trajectories of one length."""
    arrays = part.arrays
    extras = arrays.keys() - {"obs", "action", "terminated"}
    has_its_names = len(arrays) - len(extras) == 3 and extras <= {"qpos", "qvel", "button_states"}
    if part.mark or not has_its_names or destination.options.align == "taken":
        return None
    terminals = whole(arrays["terminated"])
    lengths = np.diff(np.flatnonzero(terminals) + 1, prepend=0)
    if not (len(lengths) and terminals[-1]):
        return None
    is_regular = len(lengths) > 1 and (lengths == lengths[0]).all() and lengths[0] > 2
    align = destination.options.align
    # Its trajectories have a round number of steps, and so one row more.
    spare_rows = lengths[0] % _ROUND if is_regular and lengths[0] >= _ROUND else None
    is_shown = {"qpos", "qvel"} <= extras or spare_rows == 1
    if is_regular and not (is_shown or align or spare_rows == 0):
        raise ValueError(
            "it has no rewards, and 'terminals' at even distances: pass --align final if those "
            "rows are only final observations, as in OGBench, or --align taken if they are steps"
        )
    if not (is_shown or (is_regular and align == "final")):
        return None
    arrays["truncated"] = arrays.pop("terminated")
    destination.notes.add(
        "as in OGBench, 'terminals' marks each trajectory's last state, which is its final "
        "observation, and the step before it is truncated; if those rows are terminated steps, "
        "pass --align taken"
    )
    return Layout(align="final")


def _crafter(part: Part, destination: Destination) -> Layout | None:
    """Its recorder saves each step's info beside the image that came with it."""
    arrays = part.arrays
    if not {"image", "done", "discount", "semantic"} <= arrays.keys() or "obs" in arrays:
        return None
    is_dead = (whole(arrays["discount"]) == 0) & whole(arrays["done"])
    ours = {name: name if name in _OF_DREAMER else f"info/{name}" for name in arrays}
    part.arrays = {(ours | {"image": "obs"})[name]: array for name, array in arrays.items()}
    part.arrays["terminated"] = is_dead
    return Layout(align="led")


def _dreamer(part: Part, destination: Destination) -> Layout | None:
    """It saves each part of an observation under its own name. Its replay numbers its rows."""
    arrays = part.arrays
    has_marks = {"is_first", "terminated"} <= arrays.keys()
    is_replay = has_marks and ("stepid" in arrays or {"id", "reset"} <= arrays.keys())
    if not any(root_of(name) == "obs" for name in arrays) and (has_marks or _is_dreamer_1(arrays)):
        others = (name for name in arrays if root_of(name) not in _NOT_OBSERVED)
        as_observation(part, [name for name in others if not name.startswith("log_")], destination)
    return Layout(align="reward-led") if is_replay else None


def _is_dreamer_1(arrays: Arrays) -> bool:
    """It has no `is_first`, so only its blank first action tells it from others."""
    has_its_names = {"image", "action", "discount"} <= arrays.keys()
    return has_its_names and bool(blank_rows(np.asarray(arrays["action"][:1])).any())


def _aloha(part: Part, destination: Destination) -> None:
    """Each of its files is a whole episode with no flags, and may pad JPEG files to one length."""
    arrays = part.arrays
    if not ({"obs/qpos", "action"} <= arrays.keys() and arrays.keys().isdisjoint(ALL_FLAGS)):
        return
    if part.mark is None and "episode" not in arrays:
        part.mark = OVER
        part.sign = "with each file"
    for name, array in arrays.items():
        is_bytes = len(array.shape) == 2 and array.shape[0] and array.dtype == np.uint8
        if name.startswith("obs/images/") and is_bytes and codec_of_file(array[:1][0]) == "jpeg":
            arrays[name] = _PaddedJpegs(name, array)
            part.scalars.pop("compress_len", None)
            destination.notes.add(
                "ALOHA's JPEG files are kept as they are; its scripts encode with OpenCV, so red "
                "and blue may read as swapped"
            )


class _PaddedJpegs:
    def __init__(self, name: str, array: Any) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype
        codec = Codec("jpeg").with_defaults()
        dtype, shape = declared_by(name, codec, array[:1][0].tobytes())
        self._column = Column(child_path(name), dtype, shape, codec)

    def __getitem__(self, rows: slice) -> DescribedCells:
        # A JPEG file ends with a marker that is not zero.
        files = (row.tobytes().rstrip(b"\0") for row in self._array[rows])
        return DescribedCells(self._column, files)


def as_observation(part: Part, names: list[str], destination: Destination) -> None:
    """Make one array the observation, or several its parts."""
    destination.notes.add(
        f"no array is named as the observation, so {listed(names)} became obs", len(names)
    )
    for name in names:
        member = name.removeprefix("obs_").removeprefix("observation_")
        part.arrays["obs" if len(names) == 1 else f"obs/{member}"] = part.arrays.pop(name)


_DIALECTS: tuple[Callable[[Part, Destination], Any], ...] = (
    _episode_starts,
    _other_dones,
    _step_types,
    _td_mpc,
    _maniskill,
    _d3rlpy,
    _our_d4rl,
    _ogbench,
    _crafter,
    _dreamer,
    _aloha,
)
