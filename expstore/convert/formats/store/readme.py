"""The README.md of a published store, with the front matter that the Hugging Face Hub reads."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from expstore.dataset.dataset import view_of
from expstore.dataset.summary import column_text
from expstore.schema.card import Card
from expstore.storage.folders.folder import Folder
from expstore.store import Store

README = "README.md"
_SIGNATURE = "<!-- Written by expstore. Remove this line, and no export will replace the file. -->"
_MOST_BYTES = 2**26
# The Hub refuses a license that is not in its list. These are the ones that datasets often have.
_HUB_LICENSES = frozenset({
    "apache-2.0", "bsd-2-clause", "bsd-3-clause", "cc-by-3.0", "cc-by-4.0", "cc-by-nc-4.0",
    "cc-by-nc-nd-4.0", "cc-by-nc-sa-4.0", "cc-by-nd-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc0-1.0",
    "cdla-permissive-2.0", "gpl-2.0", "gpl-3.0", "mit", "odbl", "odc-by", "pddl", "unlicense",
})  # fmt: skip
# An underscore between two letters or digits is no markup, and names are full of those.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKER = re.compile(r"^([0-9]+(?=[.)](?: |$))|(?=[-+=:]))")
_HOW_TO_OPEN = """\
This folder is a store of the Python package expstore. Give it the folder's path, its address on a
web server, or `hf://datasets/OWNER/NAME`:

```python
import expstore

store = expstore.open(ADDRESS)
print(store.episodes().collect())
print(store.fingerprint())

batches = store.batches(256, capacity=100_000)  # Iterate over these to train.
```

The fingerprint depends only on the content, so it tells whether a copy is the same."""


def was_exported(folder: Folder) -> bool | None:
    """Whether an export wrote the folder's README, or None if there is none."""
    data = folder.read(README, 0, _MOST_BYTES)
    return None if data is None else _SIGNATURE.encode() in data


def write_readme(store: Store, title: str) -> None:
    """Describe the store in its own folder. This reads every step, for the fingerprint."""
    info = store.info()
    card = Card.of(info["card"])
    labelled = card.in_words()
    description = labelled.pop(0)[1] if card.description.strip() else ""
    columns = [(name, column_text(column)) for name, column in info["columns"].items()]
    parts = [
        _front_matter(card, [shard.path for shard in view_of(store).selection.shards]),
        _SIGNATURE,
        f"# {_inline(title)}",
        "\n".join(map(_line, description.splitlines())),
        _table(("Card", "Value"), labelled),
        "## Contents",
        _table(("Item", "Value"), [*_numbers(info), ("fingerprint", store.fingerprint())]),
        _table(("Column", "Type"), columns),
        "## Opening it",
        _HOW_TO_OPEN,
    ]
    text = "\n\n".join(part for part in parts if part) + "\n"
    view_of(store).log.folder.write(README, [text.encode()])


def _front_matter(card: Card, shards: list[str]) -> str:
    """YAML with none of the user's own text in it."""
    lines = ["task_categories:", "- reinforcement-learning", "tags:", "- expstore"]
    if license := card.license.strip().lower():
        lines.append(f"license: {license if license in _HUB_LICENSES else 'other'}")
    if shards:
        # The Hub would take the log for data, and a glob would find shards that were replaced.
        lines += ["configs:", "- config_name: steps", "  data_files:"]
        lines += [f"  - {json.dumps(path)}" for path in shards]
    else:
        lines.append("viewer: false")
    return "\n".join(["---", *lines, "---"])


def _numbers(info: dict[str, Any]) -> Iterator[tuple[str, str]]:
    returns = {name: value for name, value in info["returns"].items() if value is not None}
    yield "steps", f"{info['steps']:,}"
    yield "episodes", f"{info['episodes']:,}"
    yield "outcomes", ", ".join(f"{count:,} {name}" for name, count in info["outcomes"].items())
    yield "returns", ", ".join(f"{name} {value:.6g}" for name, value in returns.items())
    yield "shards", f"{info['shards']:,}, with {info['bytes']:,} bytes"
    for name in ("envs", "tags", "evaluations", "runs"):
        yield name, ", ".join(info[name])


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of the rows that have a value, or nothing if none has."""
    body = [[_inline(label), _inline(value)] for label, value in rows if value]
    lines = (f"| {' | '.join(cells)} |" for cells in (headers, ["---", "---"], *body))
    return "\n".join(lines) if body else ""


def _inline(text: str) -> str:
    """The text on one line, as Markdown that shows it as it is."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return _MARKUP.sub(r"\\\g<0>", printable.strip())


def _line(text: str) -> str:
    """`_inline`, for the start of a line, where more characters begin a list or end a heading."""
    return _BLOCK_MARKER.sub(r"\1\\", _inline(text))
