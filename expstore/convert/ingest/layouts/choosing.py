"""Choosing each source's layout while it streams by, and starting again if the choice was wrong."""

from dataclasses import dataclass, field

from expstore.convert.ingest.layouts.evidence import Evidence, Reading
from expstore.convert.ingest.layouts.layout import Layout
from expstore.convert.options import ImportOptions, Notes
from expstore.errors import SourceError

# Sources with the same names of columns have one layout, so a short file cannot mislead.
Names = frozenset[str]

_MOST_CORRECTIONS = 4


class WrongLayout(Exception):  # noqa: N818 (it is no error, but a request to start again)
    """The rows have shown another layout than the one that they were read with."""


@dataclass
class Lessons:
    """What earlier tries at an import have learnt about sources with certain names."""

    layout: Layout = field(default_factory=Layout)
    corrections: int = 0
    # Once all rows have been seen, the first ones have nothing to add.
    has_seen_all: bool = False


class Layouts:
    """The layouts of one try at an import. It adds to `lessons`, which outlast it."""

    def __init__(self, options: ImportOptions, lessons: dict[Names, Lessons]) -> None:
        self._options = options
        self._lessons = lessons
        self._evidence: dict[Names, Evidence] = {}
        self._locations: dict[Names, str] = {}
        # These have grown since an import that read them with another layout.
        self.changed_sources: list[str] = []

    def presumed(self, names: Names, location: str) -> tuple[Layout, Evidence]:
        """The layout to read a source with, and where to count what its rows show."""
        if names not in self._evidence:
            self._evidence[names] = Evidence(names, self._options)
            self._locations[names] = location
        if names not in self._lessons:
            self._lessons[names] = Lessons(self._evidence[names].reading(None).layout)
        self._evidence[names].lanes.begin()
        return self._lessons[names].layout, self._evidence[names]

    def check_start(self, names: Names) -> None:
        """Raise `WrongLayout` if the first rows already show another, which is cheap to correct."""
        lessons = self._lessons[names]
        if not lessons.has_seen_all and lessons.corrections < _MOST_CORRECTIONS // 2:
            self._check(names)

    def check_all(self, notes: Notes) -> None:
        """Raise `WrongLayout`, or `SourceError` if two layouts fit. Otherwise say what was used."""
        for names in self._evidence:
            self._lessons[names].has_seen_all = True
            reading = self._check(names)
            if reading.doubt:
                raise SourceError(f"{self._locations[names]}: {reading.doubt}")
            for reason in reading.reasons:
                notes.add(reason)
        if self.changed_sources:
            raise SourceError(
                f"{self.changed_sources[0]} has grown, and is now read with another layout than "
                "before; pass the --align, --boundaries and --map that read it as then, or delete "
                "its episodes and pass --again"
            )

    def _check(self, names: Names) -> Reading:
        lessons = self._lessons[names]
        reading = self._evidence[names].reading(lessons.layout.lane)
        if reading.layout == lessons.layout:
            return reading
        if lessons.corrections == _MOST_CORRECTIONS:
            raise SourceError(
                f"{self._locations[names]}: its rows fit several layouts; say which it has with "
                "--align and --boundaries"
            )
        lessons.layout = reading.layout
        lessons.corrections += 1
        raise WrongLayout
