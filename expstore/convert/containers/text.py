"""Text files as lines, and as JSON records."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

from expstore.convert.sources.files import PIECE_BYTES, File

# Told where something cannot be read, and why.
Skip = Callable[[str, str], None]


def encoding_of(file: File) -> str:
    return file.encoding or json.detect_encoding(file.head)


def lines(file: File) -> Generator[str]:
    """With their endings, which may be LF, CRLF or CR."""
    with file.open() as stream, io.TextIOWrapper(stream, encoding_of(file), newline="") as text:
        position = 0
        while line := text.readline(file.limit.most + 1):
            file.limit.check(len(line))
            if (position + len(line)) // PIECE_BYTES > position // PIECE_BYTES:
                file.reached(position)
            position += len(line)
            yield line


def records(file: File, skip: Skip) -> Generator[tuple[int, int, Any]]:
    """The line, size and value of each of JSON Lines, of an array's items, or of one document."""
    loads = _quickest_loads()
    with closing(lines(file)) as source:
        numbered = ((n, line) for n, line in enumerate(source, start=1) if not line.isspace())
        first = next(numbered, (1, ""))
        if _may_open_a_document(first[1]):
            with suppress(json.JSONDecodeError):  # Then it is a torn first line.
                document = json.loads(file.read().decode(encoding_of(file)))
                items = document if isinstance(document, list) else [document]
                yield from ((first[0], file.size // len(items), item) for item in items)
                return
        for number, line in chain([first], numbered):
            try:
                value = loads(line)
                if not isinstance(value, dict):
                    raise json.JSONDecodeError("Expecting an object", line, 0)
            except json.JSONDecodeError as error:
                skip(f"{file.location}, line {number}", f"it is not valid JSON ({error.msg})")
            else:
                yield number, len(line), value


def _quickest_loads() -> Callable[[str], Any]:
    """msgspec, from the `convert` extra, reads numbers several times as fast, and as exactly."""
    try:
        import msgspec
    except ModuleNotFoundError:
        return json.loads

    def loads(line: str) -> Any:
        try:
            return msgspec.json.decode(line)
        except (msgspec.DecodeError, UnicodeError):
            return json.loads(line)  # It takes a bare NaN, and words the errors.

    return loads


def _may_open_a_document(line: str) -> bool:
    return line.lstrip().startswith("[") or not line.rstrip().endswith("}")


def document(file: File) -> Any:
    return json.loads(file.read().decode(encoding_of(file)))
