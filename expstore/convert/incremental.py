"""Reading only what a store has not had. Content is known by its digest, wherever it lies."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from expstore.convert import detection
from expstore.convert.detection import Part
from expstore.convert.ingest.destination import Destination
from expstore.convert.sources.files import PIECE_BYTES, File, reading
from expstore.errors import SourceError
from expstore.storage.records.documents import Document, checksum
from expstore.storage.records.entry import ImportRecord
from expstore.support.progress import ReportShare


class Reading:
    """A *source* is the parts whose episodes continue one another. Each is read twice."""

    def __init__(self, parts: list[Part], report: ReportShare) -> None:
        self._sources = [list(group) for _, group in groupby(parts, key=detection.series_of)]
        self._report, self._done, self._total = report, 0, 2 * sum(map(_size, parts))

    def __call__(self, to: Destination) -> None:
        self._done, at_place = 0, defaultdict[str, dict[str, ImportRecord]](dict)
        for key, record in to.earlier.items():
            at_place[record.place][key] = record
        to.has_many_sources = len(self._sources) > 1
        has_many_files = sum(map(len, self._sources)) > 1
        for parts in self._sources:
            start = self._done
            # The same two last names may be the same log, copied from another machine.
            place = checksum("/".join(parts[0].file.location.split("/")[-2:]).encode())[:16]
            new, had, own_key = self._what_is_new(parts, place, at_place[place], to)
            to.begin(had)
            for part in new:
                file = part.file
                origin = (
                    {"source_file": file.name}
                    if has_many_files and part.format != "expstore"
                    else {}
                )
                to.tags, file.reached = (
                    {**origin, **to.options.tags},
                    partial(self._advance, self._done),
                )
                with reading(file.location):
                    part.read(file, to)
                file.reached(_size(part))
            with reading(parts[0].file.location):
                had = to.end()
            if own_key:
                to.imports[own_key] = replace(to.imports[own_key], had=had)
            self._advance(start, 2 * sum(map(_size, parts)))
        if to.imports:
            _check_options_applied(to)

    def _what_is_new(
        self, parts: list[Part], place: str, before: dict[str, ImportRecord], to: Destination
    ) -> tuple[list[Part], Document, str | None]:
        """The parts to read, what to leave out of them, and the key of the record to complete."""
        if parts[0].format == "expstore":
            return parts, {}, None
        suffix = "" if to.options.policy is None else f"/{to.options.policy}"
        own, starts = self._digests(parts, {record.size or 0 for record in before.values()})
        size, keys = max(starts), [digest + suffix for digest in own]
        is_new = [to.earlier.keys().isdisjoint(pair) for pair in zip(own, keys, strict=True)]
        if starts[size] + suffix in to.imports and size:
            to.notes.add("# source(s) [is|are] the same as another in this import, and came in too")
        for part, key, is_unknown in zip(parts, keys, is_new, strict=True):
            if is_unknown:
                to.imports[key] = ImportRecord(name=part.file.base)

        known = [key for _, d in sorted(starts.items()) if (key := d + suffix) in before]
        record = ImportRecord(name=parts[0].file.base, size=size, place=place)
        if any(is_new) and (known or all(is_new)):
            if known:
                to.notes.add("# source(s) had grown since an earlier import, and added the rest")
                # Only one source may continue it.
                to.imports[known[-1]] = ImportRecord(name=before[known[-1]].name)
            elif before and not suffix:
                to.notes.add("# source(s) had changed since an earlier import, and came in whole")
            to.imports[starts[size] + suffix] = record
            return parts, before[known[-1]].had if known else {}, starts[size] + suffix
        to.notes.add(
            "# file(s) had been imported before, and added nothing; see --again",
            is_new.count(False),
        )
        return (
            [part for part, is_unknown in zip(parts, is_new, strict=True) if is_unknown],
            {},
            None,
        )

    def _digests(self, parts: list[Part], sizes: set[int]) -> tuple[list[str], dict[int, str]]:
        """Of each part; and of them all together, up to these sizes and to the end."""
        whole, position, own, starts = hashlib.sha256(), 0, [], {}
        for part in parts:
            # A part that is alone is the whole.
            digest = hashlib.sha256() if parts[1:] else None
            with reading(part.file.location):
                for piece in _content(part):
                    stop, cut = position + len(piece), 0
                    for size in sorted(size for size in sizes if position < size <= stop):
                        whole.update(piece[cut : (cut := size - position)])
                        starts[size] = whole.hexdigest()[:32]
                    whole.update(piece[cut:])
                    if digest:
                        digest.update(piece)
                    position = stop
                    self._advance(self._done, len(piece))
            own.append((digest or whole).hexdigest()[:32])
        return own, starts | {position: whole.hexdigest()[:32]}

    def _advance(self, start: int, position: int) -> None:
        self._done = max(self._done, min(start + position, self._total))
        self._report(self._done, self._total)


def _size(part: Part) -> int:
    return sum(file.size for file in (part.file, *part.others))


def _content(part: Part) -> Iterator[bytes]:
    if rows := detection.REWRITTEN.get(part.read):
        yield from (repr(row).encode() for row in rows(part.file))
        return
    # A dataset's first file only describes it.
    files: tuple[File, ...] = part.others or (part.file,)
    for file in files:
        with file.open() as stream:
            yield from iter(partial(stream.read, PIECE_BYTES), b"")


def _check_options_applied(to: Destination) -> None:
    wanted = to.options.policy
    if wanted is not None and wanted not in to.policies:
        raise SourceError(f"there is no policy {wanted!r}; there are {list(to.policies)}")
    for old, new in to.options.rename.items():
        if to.steps.seen and not to.steps.has_seen(old) and not to.steps.has_seen(new):
            raise SourceError(
                f"there is no column {old!r} to map; there are {sorted(to.steps.seen)}"
            )
