"""What commands put out: text, tables, progress bars and files.

Stored text is never read as markup, and never reaches a terminal as escape codes.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from expstore.errors import ArgumentError, ExpstoreError, StorageError
from expstore.support.progress import Advance, ReportShare, reporting, reporting_share
from expstore.support.strict_json import to_json

if TYPE_CHECKING:
    import polars as pl

_CELL_WIDTH = 60
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str) -> str:
    """The text with each control character spelt out, as in a Python string."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Print one line, in a style that Rich knows."""
    Console(stderr=stderr, soft_wrap=True).print(Text(printable(text), style))


def complain(kind: str, message: object) -> None:
    """Print "kind: message" on stderr, as one line."""
    line = printable(" ".join(_COLOUR.sub("", str(message)).split()))
    style = "bold red" if kind == "error" else "yellow"
    Console(stderr=True, soft_wrap=True).print(Text.assemble((f"{kind}: ", style), line))


def print_json(value: object) -> None:
    print(to_json(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table. One too wide for the terminal comes in parts, so that no cell is cut."""
    rows = list(rows)
    console = Console()
    if not console.is_terminal:
        console.width = 10**6
    part: list[tuple[Column, list[Text]]] = []
    part_width = 0
    for at, name in enumerate(headers):
        header = Text(printable(name))
        cells = [Text(_cell(row[at])) for row in rows]
        width = max(text.cell_len for text in (header, *cells)) + 3
        if part and part_width + width > console.width:
            console.print(_table(part), "")
            part = []
            part_width = 0
        is_numeric = any(type(row[at]) in (int, float) for row in rows)
        column = Column(header, justify="right" if is_numeric else "left", overflow="fold")
        part.append((column, cells))
        part_width += width
    console.print(_table(part))


def print_frame(frame: pl.DataFrame) -> None:
    print_table(frame.columns, frame.iter_rows())


def _table(part: list[tuple[Column, list[Text]]]) -> Table:
    columns = [column for column, _ in part]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in zip(*(cells for _, cells in part), strict=True):
        table.add_row(*row)
    return table


def _cell(value: Any) -> str:
    if isinstance(value, list):
        text = f"[{', '.join(map(_cell, value[:_CELL_WIDTH]))}]"
        return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 1] + "…"
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return "null" if value is None else printable(str(value))


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def check_is_free(output: Path, overwrite: bool) -> None:
    if output.exists() and not overwrite:
        raise ArgumentError(f"{output} exists; choose another name, or pass --overwrite")


@contextmanager
def output_file(output: Path) -> Iterator[Path]:
    """Yield a temporary path that then becomes `output`, so a failure leaves no half a file."""
    from expstore.convert.export.workspace import tidy_up, workspace_for

    for message in tidy_up(output.parent):
        complain("note", message)
    try:
        with workspace_for(output) as workspace:
            yield workspace.new
            workspace.publish()
    except ExpstoreError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write {output}: {error.strerror or error}; choose another --output"
        ) from error


def progress_bar(label: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """A bar on stderr, if that is a terminal. It yields a function for the work just done."""
    return reporting(sys.stderr.isatty(), label, total)


def share_bar(label: str) -> AbstractContextManager[ReportShare]:
    """A `progress_bar` in per cent. Its function takes the work done so far, and the total."""
    return reporting_share(sys.stderr.isatty(), label)
