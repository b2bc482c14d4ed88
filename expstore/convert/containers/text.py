"""Text files as lines, and as JSON records."""

import io
import json
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

import msgspec

from expstore.convert.sources.files import PIECE_BYTES, SourceFile

# A reader calls this with the place of something that it cannot read, and the reason.
Skip = Callable[[str, str], None]
# A record's line, its size, and its value.
Record = tuple[int, int, Any]


class Torn(str):
    """The reason why a line cannot be read, in the place of its value."""


def encoding_of(file: SourceFile) -> str:
    """The encoding that the user gave, or else the UTF that the first bytes show."""
    return file.encoding or json.detect_encoding(file.head)


def lines(file: SourceFile) -> Generator[str]:
    """Each line with its ending, which may be LF, CRLF or CR."""
    with file.open() as stream, io.TextIOWrapper(stream, encoding_of(file), newline="") as text:
        position = 0
        while line := text.readline(file.limit.most + 1):
            file.limit.check(len(line))
            if (position + len(line)) // PIECE_BYTES > position // PIECE_BYTES:
                file.reached(position)
            position += len(line)
            yield line


def records(file: SourceFile, skip: Skip) -> Generator[Record]:
    """As `records_or_torn`, but the torn ones go to `skip`."""
    for line, size, value in records_or_torn(file):
        if isinstance(value, Torn):
            skip(f"{file.location}, line {line}", value)
        else:
            yield line, size, value


def records_or_torn(file: SourceFile) -> Generator[Record]:
    """Each record of a JSON file, which may be a line, an array's item, or the whole document."""
    with closing(lines(file)) as source:
        numbered = ((n, line) for n, line in enumerate(source, start=1) if not line.isspace())
        start, first = next(numbered, (1, ""))
        if first.lstrip().startswith("[") or not first.rstrip().endswith("}"):
            # If the file is not one document after all, then its first line is torn.
            with suppress(json.JSONDecodeError):
                whole = document(file)
                items = whole if isinstance(whole, list) else [whole]
                yield from ((start, file.size // len(items), item) for item in items)
                return
        for number, line in chain([(start, first)], numbered):
            try:
                value = _loads(line)
                if not isinstance(value, dict):
                    raise json.JSONDecodeError("Expecting an object", line, 0)
            except json.JSONDecodeError as error:
                value = Torn(f"it is not valid JSON ({error.msg})")
            yield number, len(line), value


def document(file: SourceFile) -> Any:
    """The whole file as one JSON value."""
    return json.loads(file.read().decode(encoding_of(file)))


def _loads(line: str) -> Any:
    """msgspec reads numbers several times as fast, but only `json` takes a bare NaN."""
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(line)
