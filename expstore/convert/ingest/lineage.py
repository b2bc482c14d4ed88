"""Telling which of a store's episodes another store already has.

An episode's id is not enough. After `cp -r a b` both stores have the same origin, and go on to
give the same ids to different episodes. But every id was *claimed* by one log entry, and entries
have random ids of their own. So a copied episode remembers its claim, in a hidden column.

Copies that an earlier release made have no claim, and are recognised by what they hold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from expstore.dataset.reading.digests import DIGEST, episode_digests
from expstore.dataset.reading.selection import Selection
from expstore.schema.arrays import Array
from expstore.schema.episodes import COPIED_EPISODE, COPIED_FROM, WIDENING, tags_among
from expstore.storage.folders.prefetch import fetch_ahead
from expstore.storage.log import spans
from expstore.storage.log.state import State
from expstore.writer.pipeline.episode_ids import IDS_PER_CLAIM

SOURCE_CLAIM = "_source_claim"
_CLAIM_DIGITS = 16


@dataclass(frozen=True)
class Copies:
    """Episodes that the destination has from one origin, and where to read their steps.

    `rows` are episodes of `state`, with `COPIED_EPISODE` and `SOURCE_CLAIM`. `ids` are their ids in
    the destination. Until an import is committed, `state` is the store that they came from.
    """

    state: State
    rows: pa.Table
    ids: Array


class Comparison(NamedTuple):
    """For each episode of a source, how it relates to some `Copies`."""

    # True if one of the copies has all of its steps.
    is_held: Array
    # This is the position of a copy that is an unfinished start of it, or else -1.
    continues: Array
    # True if it is held, but has a tag that the copy lacks or has another value of.
    has_other_tags: Array


def origin_of(state: State) -> str:
    """An id that a store shares with every copy of its folder, and with no other store."""
    return state.log.entry(0).id[:16]


def claims_of(state: State, episodes: Array) -> pa.Array:
    """The id of the log entry that claimed each of these episode ids."""

    def claim(version: int) -> str | None:
        # Another implementation of the format may number its episodes in its own way.
        is_in_log = 0 < version <= state.version
        return state.log.entry(version).id[:_CLAIM_DIGITS] if is_in_log else None

    versions, positions = np.unique(episodes // IDS_PER_CLAIM + 1, return_inverse=True)
    claims = fetch_ahead(claim, versions.tolist(), overlap=state.log.folder.is_remote)
    return pa.array(list(claims), pa.string()).take(positions)


def committed_copies(state: State, origin: str) -> Copies | None:
    """What earlier imports have brought into this store from an origin, if anything."""
    episodes = state.episodes
    if not {COPIED_FROM, COPIED_EPISODE} <= set(episodes.column_names):
        return None
    rows = episodes.filter(pc.field(COPIED_FROM).cast(pa.string()) == origin)

    # The episodes table leaves out hidden columns that it does not know, and its files have them.
    files = spans.gather(state.log, state.spans, lambda span: span.episodes(state.dropped))
    wanted = pa.schema({"episode": pa.int64(), SOURCE_CLAIM: pa.string()})
    parts = [file.select(wanted.names) for file in files if SOURCE_CLAIM in file.column_names]
    claimed = pa.concat_tables([wanted.empty_table(), *parts]).drop_null()
    positions = pc.index_in(rows["episode"], claimed["episode"].combine_chunks())
    rows = rows.append_column(SOURCE_CLAIM, claimed[SOURCE_CLAIM].take(positions))
    return Copies(state, rows, rows["episode"].to_numpy())


def compare(
    episodes: pa.Table, source: Selection, copies: Copies, given_tags: Sequence[str]
) -> Comparison:
    """Compare a source's `episodes`, which have `SOURCE_CLAIM`, with the copies of the same ids.

    `given_tags` are those that the import sets, so that a copy does not have the source's.
    """
    copied_ids = copies.rows[COPIED_EPISODE].cast(pa.int64())
    matches = pc.index_in(copied_ids, episodes["episode"].combine_chunks()).fill_null(-1).to_numpy()
    copy_positions = np.flatnonzero(matches >= 0)
    source_positions = matches[copy_positions]
    # From here on, row n of one table is paired with row n of the other.
    ours = copies.rows.take(copy_positions)
    theirs = episodes.take(source_positions)

    has_claim = ours[SOURCE_CLAIM].is_valid().to_numpy()
    # A recorded episode has the microsecond of its start, which is as good as a claim.
    is_identified = has_claim | ours["started_at"].is_valid().to_numpy()
    is_same = _agree(ours, theirs, ["started_at", "reset_seed", "env_id", "_has_steps"])
    is_same &= ~has_claim | _agree(ours, theirs, [SOURCE_CLAIM])
    tags = _tags_to_compare(theirs, given_tags)
    # A label may have been given since the copy was made, on either side.
    labelled = {
        *source.state.episode_table.labels.by_tag,
        *copies.state.episode_table.labels.by_tag,
    }
    is_same &= is_identified | _agree(ours, theirs, [tag for tag in tags if tag not in labelled])

    our_length = ours["episode_length"].to_numpy()
    their_length = theirs["episode_length"].to_numpy()
    has_steps = ours["_has_steps"].to_numpy()
    is_as_long = our_length == their_length
    has_grown = (our_length < their_length) & _is_unfinished(ours)
    is_older = (their_length < our_length) & _is_unfinished(theirs)
    # The return of an episode with steps may have been relabelled on its way.
    has_same_return = has_steps | _agree(ours, theirs, ["partial_return"])
    has_same_end = has_claim | (_agree(ours, theirs, ["outcome"]) & has_same_return)
    is_same &= np.where(is_as_long, has_same_end, has_grown | is_older)
    is_same &= is_as_long | has_steps | is_identified

    relabelled = source.derivation.columns if source.derivation else {}
    shared = [name for name in source.state.schema if name not in relabelled]
    # A copy is replaced only if all that it holds is in the source, and not just what is shared.
    checks = (
        (has_grown, list(copies.state.schema)),
        (is_older | (is_as_long & ~is_identified), shared),
    )
    recoded = _recoded_names(source.state, copies.state)
    for needs_steps, listed in checks:
        names = [name for name in listed if name not in recoded]
        pairs = np.flatnonzero(is_same & has_steps & needs_steps)
        lengths = np.minimum(our_length, their_length)[pairs]
        our_steps = _digests(copies.state, ours["episode"].to_numpy()[pairs], lengths, names)
        their_steps = _digests(source.state, theirs["episode"].to_numpy()[pairs], lengths, names)
        is_same[pairs] = our_steps == their_steps

    is_held = np.zeros(len(episodes), bool)
    is_held[source_positions[is_same & ~has_grown]] = True
    continues = np.full(len(episodes), -1)
    continues[source_positions[is_same & has_grown]] = copy_positions[is_same & has_grown]
    has_other_tags = np.zeros(len(episodes), bool)
    has_other_tags[source_positions[is_same & is_as_long & ~_agree(ours, theirs, tags)]] = True
    return Comparison(is_held, continues, has_other_tags)


def _recoded_names(source: State, destination: State) -> set[str]:
    """The columns that have another codec in each store, so that their bytes cannot be compared."""
    shared = source.schema.keys() & destination.schema.keys()
    return {name for name in shared if source.schema[name].codec != destination.schema[name].codec}


def _is_unfinished(episodes: pa.Table) -> Array:
    is_unfinished: Array = pc.equal(episodes["outcome"], "unfinished").to_numpy()
    return is_unfinished


def _tags_to_compare(episodes: pa.Table, given_tags: Sequence[str]) -> list[str]:
    # Infos describe an episode's last step, so they change when it grows.
    others = {*given_tags, COPIED_FROM, COPIED_EPISODE, SOURCE_CLAIM}
    return [name for name in tags_among(episodes.column_names) if name not in others]


def _agree(ours: pa.Table, theirs: pa.Table, names: Sequence[str]) -> Array:
    """True for the pairs of rows in which ours has every value of these columns that theirs has."""
    agrees = np.ones(len(ours), bool)
    for name in names:
        expected = theirs[name]
        actual = ours[name] if name in ours.column_names else pa.nulls(len(ours), expected.type)
        if actual.type != expected.type:
            # Either store may have widened a tag for the sake of other episodes.
            widest = max(actual.type, expected.type, key=list(WIDENING.values()).index)
            actual = actual.cast(widest, safe=False)
            expected = expected.cast(widest, safe=False)
        is_equal = pc.equal(actual, expected)
        if pa.types.is_floating(expected.type):
            is_equal = pc.or_(is_equal, pc.and_(pc.is_nan(actual), pc.is_nan(expected)))
        agrees &= pc.or_(is_equal.fill_null(False), expected.is_null()).to_numpy()
    return agrees


def _digests(state: State, ids: Array, lengths: Array, names: Sequence[str]) -> Array:
    """A digest of the first `lengths` steps of each episode. An id may be given several times."""
    columns = [state.schema[n] for n in names if n in state.schema and n != "episode"]
    digests = np.zeros(len(ids), DIGEST)
    waiting = np.arange(len(ids))
    while len(waiting):
        # A selection has each episode once, in the order of their ids.
        _, firsts = np.unique(ids[waiting], return_index=True)
        chosen = waiting[firsts]
        selection = Selection(state, ids[chosen], np.zeros_like(lengths[chosen]), lengths[chosen])
        digests[chosen] = episode_digests(selection, columns)
        waiting = np.delete(waiting, firsts)
    return digests
