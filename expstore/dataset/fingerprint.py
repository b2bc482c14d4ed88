"""A dataset's fingerprint. People cite these, so what goes into one must not change."""

import hashlib
import json

from expstore.dataset.reading.digests import episode_digests
from expstore.dataset.view import View
from expstore.schema.agents import stored_returns
from expstore.schema.episodes import COPIED_EPISODE, COPIED_FROM
from expstore.support.progress import Advance

_NOT_CONTENT = ("episode", "started_at", "ended_at", "_env", COPIED_FROM, COPIED_EPISODE)
# Where there are steps, these follow from their rewards, which `with_columns` may have replaced.
_RETURNS = ("episode_return", "partial_return")


def fingerprint(view: View, advance: Advance) -> str:
    """Hash each episode's row with the digest of its steps, and then hash those, sorted."""
    columns = [c for c in view.selection.schema.readable.values() if c.name != "episode"]
    step_digests = iter(episode_digests(view.selection, columns, advance).tolist())
    table = view.episodes.select([n for n in view.episodes.column_names if n not in _NOT_CONTENT])
    returns = {*_RETURNS, *stored_returns(table.column_names)}
    digests = []
    for row in (row for batch in table.to_batches(2**14) for row in batch.to_pylist()):
        has_steps = row.pop("_has_steps")
        left_out = returns if has_steps else set()
        known = {name: v for name, v in row.items() if v is not None and name not in left_out}
        text = json.dumps(known, sort_keys=True).encode()
        digests.append(hashlib.sha256(text + (next(step_digests) if has_steps else b"")).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
