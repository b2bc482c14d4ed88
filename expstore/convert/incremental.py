"""Reading only what a store has not imported yet. Content is known by its digest, wherever it lies.

A *series* is the parts whose episodes continue one another. The log has an import record for each
part, and one for each series. The latter says how much of the series was imported, so that one
that has grown since adds only the rest.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import compress, groupby
from typing import NamedTuple

from msgspec.structs import replace

from expstore.convert.detection import Part
from expstore.convert.ingest.destination import Destination
from expstore.convert.sources.files import PIECE_BYTES, reading
from expstore.errors import SourceError
from expstore.storage.records.documents import Document, checksum
from expstore.storage.records.entry import ImportRecord
from expstore.support.notices import did_you_mean, listed
from expstore.support.progress import ReportShare

_PLACE_DIGITS = 16


class _Plan(NamedTuple):
    """What to read of a series."""

    parts: list[Part]
    # How much of these parts an earlier import took, as `Destination.end` gave it.
    imported_before: Document
    # The key of the series' new import record, if it gets one.
    record_key: str | None = None


class IncrementalRead:
    """Goes through each part twice: first for its digest, and then to read it if it is new."""

    def __init__(self, parts: list[Part], report: ReportShare) -> None:
        self._all_series = [list(series) for _, series in groupby(parts, key=Part.series)]
        self._has_many_parts = len(parts) > 1
        self._report = report
        self._done_bytes = 0
        self._total_bytes = 2 * sum(part.size for part in parts)

    def fill(self, destination: Destination) -> None:
        """Put all that is new into the destination, with the import records that say so."""
        self._done_bytes = 0
        # These sources have data, of which nothing could be taken.
        fruitless: list[str] = []
        has_any_rows = False
        records_at = defaultdict[str, dict[str, ImportRecord]](dict)
        for key, record in destination.earlier.items():
            records_at[record.place[:_PLACE_DIGITS]][key] = record
        destination.has_many_sources = len(self._all_series) > 1
        for series in self._all_series:
            start = self._done_bytes
            location = series[0].file.location
            place = _place_of(series[0])
            records_before = len(destination.imports)
            plan = self._plan(series, place, records_at[place[:_PLACE_DIGITS]], destination)
            skipped = destination.notes.skipped
            destination.begin(plan.imported_before)
            for part in plan.parts:
                self._read(part, destination)
            with reading(location):
                imported = destination.end()
            has_any_rows |= destination.has_taken_rows or not plan.parts
            if plan.parts and not plan.parts[0].format.tracks_own_imports:
                has_data = destination.notes.skipped > skipped or "trajectories" in imported
                if has_data and not destination.has_taken_rows:
                    fruitless.append(location)
                    self._give_up(location, records_before, destination)
            if plan.record_key and plan.record_key in destination.imports:
                record = destination.imports[plan.record_key]
                destination.imports[plan.record_key] = replace(record, imported=imported)
            self._advance(start, 2 * sum(part.size for part in series))
        source = fruitless[0] if fruitless else destination.passed_over
        if source and not has_any_rows:
            reasons = destination.notes.warnings[:3] or destination.notes.lines()
            raise SourceError(f"nothing can be taken from {source} ({'; '.join(reasons)})")
        if destination.imports:
            _check_options_applied(destination)

    def _give_up(self, location: str, records_before: int, destination: Destination) -> None:
        """Take back the source's import records, so that it does not count as imported."""
        for key in list(destination.imports)[records_before:]:
            del destination.imports[key]
        if len(self._all_series) > 1:
            destination.notes.skip(location, "nothing can be taken from it")

    def _read(self, part: Part, destination: Destination) -> None:
        file = part.file
        destination.tags = destination.options.tags
        if self._has_many_parts and not part.format.tracks_own_imports:
            destination.tags = {"source_file": file.name, **destination.tags}
        file.reached = partial(self._advance, self._done_bytes)
        destination.steps.location = file.location
        with reading(file.location):
            part.reader.read(file, destination)
        file.reached(part.size)

    def _plan(
        self,
        series: list[Part],
        place: str,
        records_here: dict[str, ImportRecord],
        destination: Destination,
    ) -> _Plan:
        """Decide what to read, and add its import records. `records_here` are those of `place`."""
        if series[0].format.tracks_own_imports:
            return _Plan(series, {})
        notes = destination.notes
        records = destination.imports
        policy = destination.options.policy
        # A file may be imported once for each policy, unless it was imported for all.
        suffix = "" if policy is None else f"/{policy}"
        earlier_sizes = {record.size or 0 for record in records_here.values()}
        digests, digests_by_size = self._digests(series, earlier_sizes)
        size = max(digests_by_size)
        series_key = digests_by_size[size] + suffix
        if size and series_key in records:
            notes.add("# source(s) [is|are] the same as another in this import, and came in too")
        is_new = [destination.earlier.keys().isdisjoint((d, d + suffix)) for d in digests]
        for part, digest in compress(zip(series, digests, strict=True), is_new):
            records[digest + suffix] = ImportRecord(name=part.file.base)

        prefix_keys = [digests_by_size[size] + suffix for size in sorted(digests_by_size)]
        grown_from = next((key for key in reversed(prefix_keys) if key in records_here), None)
        imported_before: Document = {}
        if grown_from and any(is_new):
            notes.add("# source(s) had grown since an earlier import, and added the rest")
            imported_before = records_here[grown_from].imported
            # Only one series may continue it, so its record loses its size and its place.
            records[grown_from] = ImportRecord(name=records_here[grown_from].name)
        elif not all(is_new):
            note = "# file(s) had been imported before, and added nothing; see --again"
            notes.add(note, is_new.count(False))
            return _Plan(list(compress(series, is_new)), {})
        elif policy is None and any(place.startswith(r.place) for r in records_here.values()):
            notes.add("# source(s) had changed since an earlier import, and came in whole")
        records[series_key] = ImportRecord(name=series[0].file.base, size=size, place=place)
        return _Plan(series, imported_before, series_key)

    def _digests(self, series: list[Part], sizes: set[int]) -> tuple[list[str], dict[int, str]]:
        """The digest of each part, and those of the series up to these sizes and up to its end."""
        whole = hashlib.sha256()
        position = 0
        of_parts = []
        by_size = {}
        for part in series:
            # A part that is alone is the whole, and need not be hashed twice.
            of_part = hashlib.sha256() if len(series) > 1 else None
            with reading(part.file.location):
                for piece in _content(part):
                    stop = position + len(piece)
                    hashed = 0
                    for size in sorted(size for size in sizes if position < size <= stop):
                        whole.update(piece[hashed : size - position])
                        hashed = size - position
                        by_size[size] = whole.hexdigest()[:32]
                    whole.update(piece[hashed:])
                    if of_part:
                        of_part.update(piece)
                    position = stop
                    self._advance(self._done_bytes, len(piece))
            of_parts.append((of_part or whole).hexdigest()[:32])
        return of_parts, by_size | {position: whole.hexdigest()[:32]}

    def _advance(self, start: int, position: int) -> None:
        self._done_bytes = max(self._done_bytes, min(start + position, self._total_bytes))
        self._report(self._done_bytes, self._total_bytes)


def _place_of(part: Part) -> str:
    """A digest of the last names of the part's path.

    The same last names may be the same log, copied from another machine. If the format has
    `further_names`, a second digest that covers those too is appended. Older records have only the
    first, and so are compared as prefixes.
    """
    names = part.file.location.split("/")
    fewest = part.format.names_in_place
    counts = sorted({fewest, fewest + part.format.further_names})
    return "".join(checksum("/".join(names[-n:]).encode())[:_PLACE_DIGITS] for n in counts)


def _content(part: Part) -> Iterator[bytes]:
    if part.reader.stable_rows:
        yield from (repr(row).encode() for row in part.reader.stable_rows(part.file))
        return
    # A dataset's first file only describes it.
    for file in part.members or (part.file,):
        with file.open() as stream:
            yield from iter(partial(stream.read, PIECE_BYTES), b"")


def _check_options_applied(destination: Destination) -> None:
    """A policy or a column that the user named and the source lacks is probably a typo."""
    policy = destination.options.policy
    if policy is not None and policy not in destination.shapes_by_policy:
        raise SourceError(
            f"there is no policy {policy!r}; there are {list(destination.shapes_by_policy)}"
        )
    steps = destination.steps
    for old, new in destination.options.rename.items():
        if steps.seen and not steps.has_seen(old) and not steps.has_seen(new):
            known = sorted(steps.seen)
            raise SourceError(
                f"there is no column {old!r} to map{did_you_mean(old, known)}; "
                f"there are {listed(known)}"
            )
