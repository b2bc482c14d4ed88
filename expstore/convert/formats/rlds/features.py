"""What `features.json` says of the flat lists that a record holds."""

from typing import Any, NamedTuple

from expstore.schema.limits import MAX_NESTING, MAX_RANK

# The names of the steps' features start with this. Any others are the episode's own.
STEPS = "steps/"


class Feature(NamedTuple):
    """One value of a step or an episode. The default is one of which nothing is known."""

    dtype: str | None = None
    # An axis whose length varies is -1, here and in `sequences`.
    shape: tuple[int, ...] | None = None
    # This is "bytes" or "zlib" for a tensor that is one string, or "image" for a picture file.
    encoding: str = "none"
    # These are the lengths of the sequences that it lies in, of which a step's first is the steps.
    sequences: tuple[int, ...] = ()


def features_in(document: Any) -> dict[str, Feature]:
    """The features by their names in a record. Raises `ValueError` if they are malformed."""
    features: dict[str, Feature] = {}
    _collect(document, (), (), features)
    return features


def _collect(
    node: Any, path: tuple[str, ...], sequences: tuple[int, ...], features: dict[str, Feature]
) -> None:
    name = "/".join(path)
    if len(path) + len(sequences) > MAX_NESTING:
        raise ValueError(f"a feature is nested deeper than {MAX_NESTING} levels")
    match node:
        case {"featuresDict": dict(members)}:
            for key, member in members.get("features", {}).items():
                _collect(member, (*path, key), sequences, features)
        case {"sequence": {"feature": member} as sequence}:
            _collect(member, path, (*sequences, int(sequence.get("length", -1))), features)
        case {"tensor": dict(tensor)} | {"boundingBox": dict(tensor)}:
            encoding = str(tensor.get("encoding") or "none").lower()
            if encoding not in ("none", "bytes", "zlib"):
                raise ValueError(f"feature {name!r} has the unknown encoding {encoding!r:.40}")
            features[name] = Feature(tensor.get("dtype"), _shape(tensor), encoding, sequences)
        case {"image": dict(image)}:
            features[name] = Feature(image.get("dtype"), _shape(image), "image", sequences)
        case {"text": _}:
            features[name] = Feature("string", (), sequences=sequences)
        case {"classLabel": _}:
            features[name] = Feature("int64", (), sequences=sequences)


def _shape(described: dict[str, Any]) -> tuple[int, ...]:
    shape = tuple(map(int, described.get("shape", {}).get("dimensions", ())))
    if len(shape) > MAX_RANK or not all(-1 <= size < 2**31 for size in shape):
        raise ValueError(f"a feature has the impossible shape {shape!r:.80}")
    return shape
