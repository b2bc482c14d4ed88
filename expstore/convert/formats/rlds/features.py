"""What `features.json` says of the flat lists that a record holds."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from expstore.schema.limits import MAX_NESTING, MAX_RANK

# The names of the steps' features start with this. Any others are the episode's own.
STEPS = "steps/"
_Length = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]


class Feature(NamedTuple):
    """One value of a step or an episode. The default is one of which nothing is known."""

    dtype: str | None = None
    # An axis whose length varies is -1, here and in `sequences`.
    shape: tuple[int, ...] | None = None
    # This is "bytes" or "zlib" for a tensor that is one string, or "image" for a picture file.
    encoding: str = "none"
    # These are the lengths of the sequences that it lies in, of which a step's first is the steps.
    sequences: tuple[int, ...] = ()


class _Shape(msgspec.Struct):
    dimensions: Annotated[tuple[_Length, ...], msgspec.Meta(max_length=MAX_RANK)] = ()


class _Tensor(msgspec.Struct):
    dtype: str | None = None
    shape: _Shape = msgspec.field(default_factory=_Shape)
    encoding: Literal["", "none", "bytes", "zlib"] = "none"


class _Members(msgspec.Struct):
    features: dict[str, _Node] = {}


class _Sequence(msgspec.Struct):
    feature: _Node
    length: _Length = -1


class _Node(msgspec.Struct, rename="camel"):
    """A feature as the file has it. One member is set, or none if it is of another kind."""

    features_dict: _Members | None = None
    sequence: _Sequence | None = None
    tensor: _Tensor | None = None
    bounding_box: _Tensor | None = None
    image: _Tensor | None = None
    text: dict[str, Any] | None = None
    class_label: dict[str, Any] | None = None


def features_in(document: Any) -> dict[str, Feature]:
    """The features by their names in a record. Raises `ValueError` if they are malformed."""
    features: dict[str, Feature] = {}
    # The file has its integers as text.
    _collect(msgspec.convert(document, _Node, strict=False), (), (), features)
    return features


def _collect(
    node: _Node, path: tuple[str, ...], sequences: tuple[int, ...], features: dict[str, Feature]
) -> None:
    name = "/".join(path)
    if len(path) + len(sequences) > MAX_NESTING:
        raise ValueError(f"a feature is nested deeper than {MAX_NESTING} levels")
    if node.features_dict:
        for key, member in node.features_dict.features.items():
            _collect(member, (*path, key), sequences, features)
    elif node.sequence:
        _collect(node.sequence.feature, path, (*sequences, node.sequence.length), features)
    elif tensor := node.tensor or node.bounding_box or node.image:
        encoding = "image" if node.image else tensor.encoding or "none"
        features[name] = Feature(tensor.dtype, tensor.shape.dimensions, encoding, sequences)
    elif node.text is not None:
        features[name] = Feature("string", (), sequences=sequences)
    elif node.class_label is not None:
        features[name] = Feature("int64", (), sequences=sequences)
