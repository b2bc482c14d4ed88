"""Arrays and numbers in a cell of text, as Python and its libraries print them."""

import json
import re
from typing import Any

import polars as pl

# NumPy prints only the ends of a long array.
ABRIDGED = r"(?s)^(\w+\()?\[.*[\d.\]]\s*,?\s+\.\.\.,?\s+[-\d\[]"
# PyTorch, JAX, TensorFlow and NumPy print a value inside such a call, with its dtype or device.
_CALL = r"(?:tensor|array|Array|DeviceArray|tf\.Tensor|(?:np|numpy)\.\w+)"
_VALUE = r"\[[^=]*\]|[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)|True|False"
_WRAPPED = rf"{_CALL}\(\s*({_VALUE})(?:,\s*\w+=(?:[^()]|\([^()]*\))*)?\)"


def unwrapped(cells: pl.Series) -> pl.Series:
    """The cells with `[0.5, 1.0]` in place of `tensor([0.5, 1.0], device='cpu')`, and so on."""
    if not cells.str.contains(r"[)_]$").any():
        return cells
    return cells.str.replace(f"^{_WRAPPED}$", "$1").str.replace(r"^np\.(True|False)_$", "$1")


def with_whole_arrays(cells: list[str], delimiter: str, width: int) -> list[str]:
    """Join the cells of arrays that had no quotes, if that gives the row exactly this width."""
    joined: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth > 0:
            joined[-1].append(cell)
        else:
            joined.append([cell])
        depth += cell.count("[") + cell.count("(") - cell.count("]") - cell.count(")")
    if depth or len(joined) != width:
        return cells
    wholes = [delimiter.join(parts) for parts in joined]
    rejoined = (whole for whole, parts in zip(wholes, joined, strict=True) if len(parts) > 1)
    return wholes if all(isinstance(parse_vector(whole), list) for whole in rejoined) else cells


def parse_vector(cell: str) -> Any:
    """Parse JSON, or a list or array as Python and NumPy print it. Anything else stays text."""
    try:
        return json.loads(cell)
    except ValueError:
        body = re.sub(_WRAPPED, r"\1", cell)
    if ";" in body:
        body = body.replace(",", ".")
    tokens = re.findall(r"[\[\]]|[^\s,;\[\]]+", body.replace("(", "[").replace(")", "]"))
    try:
        return json.loads(",".join(map(_as_json, tokens)).replace("[,", "[").replace(",]", "]"))
    except ValueError:
        return cell


def _as_json(token: str) -> str:
    if token.lower() in ("[", "]", "true", "false"):
        return token.lower()
    return str(int(token)) if re.fullmatch(r"[-+]?\d+", token) else json.dumps(float(token))
