"""Finding the format of each of a source's files, from its content."""

from __future__ import annotations

from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from expstore.convert import names, unread
from expstore.convert.containers import text
from expstore.convert.formats.declaration import Format, Reader, pass_over
from expstore.convert.formats.registry import all_formats
from expstore.convert.options import ImportOptions, Notes
from expstore.convert.probe import Probe, UnknownFormatError, probe_file
from expstore.convert.sources.files import SourceFile, natural_order, reading
from expstore.errors import SourceError
from expstore.support.notices import first_few

_Readers = list[tuple[Format, Reader]]
# Any columns may be metrics, so among other files only these are taken for such a table.
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")


class Part(NamedTuple):
    """A file, or a dataset of many, that is imported or known to be imported as a whole."""

    format: Format
    reader: Reader
    file: SourceFile
    # The files of the dataset that `file` describes.
    members: tuple[SourceFile, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in (self.file, *self.members))

    def series(self) -> tuple[str, str, int]:
        """A key that is equal for parts whose episodes may go on from one into the next."""
        place, number = self.format.series_of(self.file) or (self.file.name, 0)
        return place, self.format.name, number


def find_parts(files: list[SourceFile], options: ImportOptions, notes: Notes) -> list[Part]:
    """What there is to import, in the order in which to read it.

    A file that is alone must be readable. Among others, it may be there for another purpose, and
    is left out with a note.
    """
    readers = [(format, reader) for format in all_formats() for reader in format.readers]
    is_alone = len(files) == 1
    parts = []
    for file in files:
        with reading(file.location):
            if dataset := _recognised(Probe(file, is_alone, "folder"), readers):
                parts.append(dataset)
    taken = {file.name for part in parts for file in (part.file, *part.members)}
    ignored: list[str] = []
    for file in files:
        if file.name in taken:
            continue
        try:
            with reading(file.location):
                probe = probe_file(file, options.rename, is_alone=is_alone)
                parts.append(_recognised(probe, readers) or _as_table(probe, readers, options))
        except SourceError as error:
            if is_alone:
                raise
            if isinstance(error.__cause__, UnknownFormatError):
                ignored.append(file.name)
            else:
                notes.skip(file.location, f"it cannot be read ({error.__cause__})")

    parts = [part for part in parts if part.reader.read is not pass_over]
    if not all(part.format.yields_to_others for part in parts):
        ignored += [part.file.name for part in parts if part.format.yields_to_others]
        parts = [part for part in parts if not part.format.yields_to_others]
    listed = first_few(ignored, 5)
    if not parts:
        # The files of a folder or an archive may together be one thing, such as a workbook.
        if known := unread.recognised(files[0].others[name] for name in ignored):
            raise SourceError(f"{known[0].location}: {known[1]}")
        reasons = notes.warnings[:3]
        if ignored:
            reasons.append(f"of no known format: {listed}")
        raise SourceError(
            f"none of the {len(files):,} files can be imported ({'; '.join(reasons)}); "
            "import one of them alone to see why"
        )
    notes.add(f"# file(s) of no known format [was|were] ignored: {listed}", len(ignored))
    return sorted(parts, key=_reading_order)


def _recognised(probe: Probe, readers: _Readers) -> Part | None:
    # Our own exports hold names that the user chose, and those may be any format's.
    if probe.is_own_export:
        return None
    for format, reader in readers:
        if reader.container == probe.container and reader.recognises and reader.recognises(probe):
            return Part(format, reader, probe.file, tuple(reader.members(probe.file)))
    return None


def _as_table(probe: Probe, readers: _Readers, options: ImportOptions) -> Part:
    """Give a file to its container's general reader, or raise `UnknownFormatError`."""
    for format, reader in readers:
        if reader.container == probe.container and reader.recognises is None:
            if not probe.is_own_export:
                _check_is_table(probe, options)
            return Part(format, reader, probe.file, ())
    raise UnknownFormatError(probe.refusal)


def _check_is_table(probe: Probe, options: ImportOptions) -> None:
    try:
        columns = [*probe.names, *probe.file.partition]
        renamed = list(names.mapped(columns, options.rename).values())
        if options.table == "metrics" and (probe.is_alone or probe.file.base.endswith(_TABLES)):
            names.check_is_header(renamed)
            return
        is_chosen = options.table and names.recognised(renamed)
        table = options.table if is_chosen else names.table_for(renamed)
        if table == "metrics" and names.are_wide(renamed) and _is_one_record(probe):
            raise ValueError("it has settings or a summary; for metrics, pass --table metrics")
    except ValueError as error:
        raise UnknownFormatError(error) from error


def _is_one_record(probe: Probe) -> bool:
    if probe.container != "json":
        return False
    with closing(text.records_or_torn(probe.file)) as records:
        return len(list(islice(records, 2))) == 1


def _reading_order(part: Part) -> tuple[Any, ...]:
    place, format, number = part.series()
    return natural_order(place), format, number, natural_order(part.file.name)
