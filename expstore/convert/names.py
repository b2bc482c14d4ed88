"""What other tools and people call our columns, and which table a set of columns is for."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache

from expstore.convert import curve_names, own_exports
from expstore.schema.columns import FLAGS
from expstore.support.notices import listed

# Only an import has these columns. They cannot clash, as no stored name starts with a slash.
POLICY = "/policy"
AGENT = "/agent"
DONE = "/done"
ENDS = "/ends"
OVER = "/over"

# A step is made of these, and of its flags.
CORE = ("obs", "action", "reward")
# A source may have "done" in place of our two flags.
ALL_FLAGS = (*FLAGS, "done")
# These columns are true until the flag that they stand for is.
NEGATED = {"not_done": DONE, "not_terminated": "terminated"}
FLAGS_OR_NEGATIONS = (*ALL_FLAGS, *NEGATED)

# Each of our names has its aliases here, with the likeliest first.
_FOR_STEPS = {
    "obs": "observation observations state states",
    "next_obs": "new_obs next_observation next_observations next_state next_states obs_next",
    "action": "actions act acts",
    "reward": "rewards rew rews",
    "terminated": "terminateds terminal terminals termination terminations is_terminal",
    "truncated": "truncateds truncation truncations timeout timeouts",
    "done": "dones is_done is_last",
    "info": "infos env_infos",
    "episode": "eps_id episode_id episode_ids episode_index ep ep_id trajectory_id",
    "t": "step timestep time_step episode_step episode_index_forwards",
    "agent": "agent_id agent_index env_index env_idx stream",
    "not_done": "not_dones notdone",
    "not_terminated": "not_terminal not_terminals nonterminal nonterminals non_terminal",
    "has_next": "",
    POLICY: "module_id policy_id",
}
_FOR_EPISODES = {
    "episode_return": "return returns episode_reward total_reward ep_return r score reward",
    "episode_length": "length episode_len ep_length len l steps num_steps n_steps",
    "episode": "episode_id eps_id ep",
    "env_id": "env environment task game",
    **dict.fromkeys(("partial_return", "outcome", "reset_seed", "started_at", "ended_at"), ""),
    **dict.fromkeys(("name", "index"), ""),
}
_FOR_METRICS = {
    "name": "tag metric key",
    "time": "wall_time",
    **dict.fromkeys(("run", "group", "step", "value", "values"), ""),
}


def _inverted(aliases: Mapping[str, str]) -> dict[str, str]:
    """Our name for each alias, and for the alias as `tidy` leaves it if it was in CamelCase."""
    ours = {alias: name for name, others in aliases.items() for alias in (name, *others.split())}
    return ours | {alias.replace("_", ""): name for alias, name in ours.items() if "_" in alias}


_ALIASES = {
    "steps": _inverted(_FOR_STEPS),
    "episodes": _inverted(_FOR_EPISODES),
    "evals": _inverted(_FOR_EPISODES),
    "metrics": _inverted(_FOR_METRICS),
}
# This matches an element of a vector, such as `obs_0`, `obs.0`, `obs[0]` or `obs0`.
_ELEMENT = re.compile(r"(.*?[^\d_.\[])[_.\[]?(\d+)\]?")
_NUMBER = re.compile(r"(?i)[-+\d., ]*(e[-+]?\d+|nan|inf|true|false)?")


def is_word(cell: str) -> bool:
    """Whether a cell could be a name: it is no number, flag, vector or blank."""
    return not (cell.startswith(("[", "(")) or _NUMBER.fullmatch(cell))


def check_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two of its columns have the same name: {listed(repeated)}")


@lru_cache(2**15)
def tidy(header: str) -> str:
    """The one spelling of `Episode Return`, `episode-return` and `EPISODE_RETURN `."""
    root, slash, rest = header.strip().partition("/")
    return re.sub(r"[\s-]+", "_", root.strip()).lower() + slash + rest


def mapped(headers: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Each header with the user's name for it, less those that were mapped to nothing."""
    headers = list(headers)
    present = set(map(tidy, headers))
    present |= {match[1] for match in map(_ELEMENT.fullmatch, present) if match}
    wanted = {}
    for old, new in rename.items():
        # Whichever way round the user thought of it, only one side is in the file.
        if tidy(old) not in present and tidy(new) in present:
            old, new = new, old
        wanted[tidy(old)] = new
    names = {header: _mapped(header, wanted) for header in headers}
    return {header: name for header, name in names.items() if name}


def _mapped(header: str, wanted: Mapping[str, str]) -> str:
    name = tidy(header)
    root, slash, rest = name.partition("/")
    if name in wanted:
        return wanted[name]
    if root in wanted:
        return wanted[root] and wanted[root] + slash + rest
    if (match := _ELEMENT.fullmatch(name)) and match[1] in wanted:
        return wanted[match[1]] and f"{wanted[match[1]]}_{match[2]}"
    return header


def canonical(names: Iterable[str], table: str) -> dict[str, str]:
    """Our name for each column. If several are aliases of one name, the likeliest gets it."""
    names = list(names)
    if table != "steps" and own_exports.table_of(names):
        return {name: name for name in names}
    aliases = _ALIASES[table]
    parts = {name: tidy(name).partition("/") for name in names}
    roots = {root for root, _, _ in parts.values()}
    winners = {aliases[alias]: alias for alias in reversed(aliases) if alias in roots}
    ours = {
        name: aliases[root] + slash + rest if root in winners.values() else name
        for name, (root, slash, rest) in parts.items()
    }
    check_distinct(ours.values())
    return ours


def for_steps(headers: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Our name for each column of steps that is kept, once the user's renaming is done."""
    given = mapped(headers, rename)
    ours = canonical(set(given.values()), "steps")
    return {header: ours[name] for header, name in given.items()}


def with_dotted_observations(ours: Mapping[str, str]) -> dict[str, str]:
    """If no column is `obs`, those with names like `observation.state` become its parts."""
    if any(name.partition("/")[0] == "obs" for name in ours.values()):
        return dict(ours)
    dotted = {name: re.fullmatch(r"(?:observations?|obs)\.(\D.*)", ours[name]) for name in ours}
    return {
        name: f"obs/{match[1].replace('.', '/')}" if match else ours[name]
        for name, match in dotted.items()
    }


def is_core(name: str) -> bool:
    """Whether this is our name for an observation, an action or a reward, or a part of one."""
    return name.partition("/")[0] in CORE


def rivals(chosen: Mapping[str, str], table: str) -> Iterator[tuple[str, list[str]]]:
    """Each alias that `canonical` chose over others, and those others."""
    meanings = {name: ours for name in chosen if (ours := _ALIASES[table].get(tidy(name)))}
    for name, ours in chosen.items():
        others = [other for other in meanings if other != name and meanings[other] == ours]
        if others and tidy(name) != ours:
            yield name, others


def vectors(names: Iterable[str]) -> dict[str, list[str]]:
    """The columns that are elements of one vector, as `obs_0` and `obs_1` are of `obs`."""
    names = list(names)
    groups: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        if "/" not in name and (match := _ELEMENT.fullmatch(tidy(name))):
            groups.setdefault(match[1], []).append((int(match[2]), name))
    elements = {}
    for base, members in groups.items():
        positions = sorted(position for position, _ in members)
        is_ours = _ALIASES["steps"].get(base) in ("obs", "next_obs", "action")
        is_whole = positions == list(range(positions[0], positions[-1] + 1)) and positions[0] < 2
        if is_ours and not is_whole:
            expected = enumerate(positions, start=min(positions[0], 1))
            missing = next(number for number, position in expected if position != number)
            raise ValueError(f"the columns of {base!r} are numbered with a gap, at {missing}")
        if is_whole and base not in names and (is_ours or len(members) > 1):
            elements[base] = [name for _, name in sorted(members)]
    return elements


def recognised(names: Iterable[str]) -> int:
    """How many of these names mean something to us, in any table."""
    roots = (tidy(name).partition("/")[0] for name in names)
    bases = (match[1] if (match := _ELEMENT.fullmatch(root)) else root for root in roots)
    return sum(any(base in aliases for aliases in _ALIASES.values()) for base in bases)


def show_steps(names: Collection[str]) -> bool:
    """Whether any of these columns is one that only steps have: an observation, action or flag."""
    roots = {re.split(r"[/.]", tidy(name))[0] for name in (*names, *vectors(names))}
    return any(
        _ALIASES["steps"].get(root) in ("obs", "action", *FLAGS_OR_NEGATIONS) for root in roots
    )


def table_for(names: Collection[str]) -> str:
    """The table that has such columns. Raises `ValueError` if the names do not tell."""
    if own_table := own_exports.table_of(names):
        return own_table
    tidied = {tidy(name).partition("/")[0] for name in names}
    steps = {_ALIASES["steps"].get(name) for name in (*tidied, *vectors(names))}
    episodes = {_ALIASES["episodes"].get(name) for name in tidied - {"reward"}}
    is_summary = {"episode_return", "episode_length"} <= episodes
    # A logger's user may call a metric anything, but may also map one to a score. No tag may be
    # named "_step", as W&B names its own.
    is_history = "_step" in names and not show_steps(names)
    has_score = "_step" not in names and not {"score", "episode_return"}.isdisjoint(names)
    if is_history or (curve_names.is_from_a_logger(names) and not has_score):
        return "metrics"
    if steps & {"obs", "action"}:
        return "steps"
    if "reward" in steps and not is_summary:
        if steps.intersection(FLAGS_OR_NEGATIONS) or {"episode", "t"} <= steps:
            return "steps"
        if "episode_length" in episodes:
            return "episodes"
        if "episode_return" not in episodes:
            raise ValueError(
                "its 'reward' may be a step's or a whole episode's; pass --table steps, "
                "--table evals, or for a learning curve --table metrics"
            )
    if is_summary and "score" not in tidied and not {"name", "index"} <= tidied:
        return "episodes"
    if "episode_return" in episodes:
        return "evals"
    metrics = {_ALIASES["metrics"].get(name) for name in tidied}
    if None not in metrics and "value" in metrics and ("name" in tidied or "step" in metrics):
        return "metrics"
    if curve_names.suggests_training(names) and not show_steps(names):
        return "metrics"
    check_is_header(names)
    raise ValueError(
        f"its columns {listed(name[:40] for name in names)} are not those of steps (obs, action, "
        "reward), episodes (episode_return, episode_length) or scores (score); rename with --map "
        "THEIRS=OURS, or for a learning curve pass --table metrics"
    )


def are_wide(names: Iterable[str]) -> bool:
    """Whether a table of metrics has a column for each, and not a row for each name and value."""
    ours = {_ALIASES["metrics"].get(tidy(name)) for name in names}
    return "name" not in ours or ours.isdisjoint(("value", "values"))


def check_is_header(names: Collection[str]) -> None:
    """Raise `ValueError` if what was taken for a header is a row of values, or JSON."""
    if re.match(r'\[?\{"', next(iter(names), "")):
        raise ValueError("it is JSON with other text above it; remove that text")
    if names and 2 * sum(map(is_word, names)) <= len(names) and not recognised(names):
        raise ValueError(
            f"it has no header, but starts with {listed(name[:40] for name in names)}; add a first "
            "line that names the columns"
        )
