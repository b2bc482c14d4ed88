"""The checks that compare whole episodes: `time_limit` and `duplicate`."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from expstore.analysis.audit.findings import Findings
from expstore.dataset.dataset import Dataset, view_of
from expstore.dataset.reading.digests import episode_digests
from expstore.schema.arrays import Array
from expstore.schema.columns import Column, Schema
from expstore.storage.records.documents import Document

_FEWEST_AT_LIMIT = 3


def check_time_limits(
    episodes: pl.DataFrame, is_truncated: Array, envs: Mapping[str, Document], findings: Findings
) -> None:
    """Find episodes that end at a time limit and are only terminated.

    A step that ends its episode both ways has both flags, so these have lost one.
    """
    table = episodes.with_columns(is_truncated=is_truncated)
    length = pl.col("episode_length")
    for (key, _), rows in table.group_by("_env", "env_id", maintain_order=True):
        spec = envs.get(key, {}).get("spec")
        limit = spec and spec.get("max_episode_steps")
        longest = rows["episode_length"].max()
        ended = rows.filter(pl.col("outcome").is_in(["terminated", "done"]), is_truncated=False)
        at_limit = ended.filter(length == (limit or longest))
        if limit:
            reason = f"the env's time limit of {limit}"
        else:
            # Where no spec was recorded, a limit shows as a pile of episodes at the longest length.
            reason = f"{longest!s} steps, as many episodes are and none exceeds"
            shorter = ended.filter(length == pl.lit(longest) - 1)
            is_pile = len(at_limit) >= max(_FEWEST_AT_LIMIT, 3 * len(shorter), len(ended) / 20)
            flagged = rows.filter(length == longest, is_truncated=True)
            if spec or not is_pile or len(flagged) > len(at_limit):
                continue
        if len(at_limit):
            last_t = at_limit["episode_length"] - 1
            message = f"it is terminated and not truncated at {reason}"
            findings.add("time_limit", at_limit["episode"], last_t, "terminated", message)


def identifying(schema: Schema) -> list[Column]:
    """The columns that make an episode a duplicate, whatever its flags and other columns."""
    return [column for column in schema.values() if column.path[0] in ("obs", "action", "reward")]


def check_duplicates(ids: Array, digests: Array, other: Dataset | None, findings: Findings) -> None:
    """Find the episodes whose digest an earlier one has, or one of the `other` dataset."""

    def report(copies: Array, originals: Array, where: str) -> None:
        messages = [f"it has the same steps as episode {id}{where}" for id in originals.tolist()]
        if messages:
            findings.add("duplicate", copies, 0, None, messages)

    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    is_copy = firsts[groups] != np.arange(len(ids))
    report(ids[is_copy], ids[firsts[groups[is_copy]]], "")
    if other is not None and len(other):
        selection = view_of(other).selection
        theirs = episode_digests(selection, identifying(selection.schema))
        order = np.argsort(theirs)
        at = order[np.minimum(np.searchsorted(theirs, digests, sorter=order), len(order) - 1)]
        is_shared = theirs[at] == digests
        report(ids[is_shared], selection.ids[at[is_shared]], f" of {other.uri}")
