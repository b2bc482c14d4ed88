"""Arrays and numbers in a cell of text, as Python and its libraries print them."""

import json
import re
from typing import Any

# NumPy prints only the ends of a long array.
ABRIDGED = r"(?s)^(array\()?\[.*[\d.\]]\s*,?\s+\.\.\.,?\s+[-\d\[]"


def parse_vector(cell: str) -> Any:
    """Parse JSON, or a list or array as Python and NumPy print it. Anything else stays text."""
    try:
        return json.loads(cell)
    except ValueError:
        body = re.sub(r"np\.\w+\((.*?)\)", r"\1", re.sub(r"^array\(|, *dtype=\w+\)$", "", cell))
    if body.startswith("["):
        body = body.removesuffix(")")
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
