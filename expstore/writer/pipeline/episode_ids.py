"""Episode ids that no other writer has, with no commit for each episode."""

import numpy as np

from expstore.schema.arrays import Array
from expstore.storage.log.commit import Committer
from expstore.storage.log.log import Log
from expstore.storage.records.entry import Entry

# Whoever commits a "define" entry as version V owns this many ids, from (V - 1) times as many.
IDS_PER_CLAIM = 10**9


class EpisodeIds:
    """One writer's supply of ids. It starts with `ids`, and claims more when it runs short."""

    def __init__(self, log: Log, ids: range = range(0)) -> None:
        # The writer's definitions use this committer too, so that it takes its turns fairly.
        self.committer = Committer(log)
        self.claims: list[range] = []
        self._unused = ids

    def claim(self) -> range:
        """Commit an empty definition, and return the ids that come with it."""
        return ids_of_version(self.committer.append(Entry(operation="define")))

    def offer(self, version: int) -> None:
        """Use the ids of a definition that this writer has committed, if it has none left."""
        if not self._unused:
            self._use(ids_of_version(version))

    def reserve(self, episodes: int) -> None:
        """Make sure that `take` can give this many without waiting for storage."""
        if len(self._unused) < episodes:
            self._use(self.claim())

    def take(self, episodes: int) -> Array:
        """The next so many ids."""
        self.reserve(episodes)
        # This is one statement, so that a signal handler that writes cannot get the same ids.
        taken, self._unused = self._unused[:episodes], self._unused[episodes:]
        return np.arange(taken.start, taken.stop)

    def _use(self, ids: range) -> None:
        self._unused = ids
        self.claims.append(ids)


def ids_of_version(version: int) -> range:
    """The ids that belong to whoever committed this version as a definition."""
    return range((version - 1) * IDS_PER_CLAIM, version * IDS_PER_CLAIM)


def version_of_id(episode: int) -> int:
    """The version whose definition claimed this id."""
    return episode // IDS_PER_CLAIM + 1
