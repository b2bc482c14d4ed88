"""A card and a Minari dataset's metadata, each as the other.

Minari has names of its own for the authors and the reference scores. All else that says what a
dataset is has the same key in both, since Minari keeps the keys that it does not know.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from expstore.convert.options import Notes
from expstore.schema.card import Card
from expstore.schema.episodes import as_scalar
from expstore.storage.records.documents import Document
from expstore.support.notices import listed

# These say how Minari's files are read, and would be untrue of any other copy.
_ABOUT_THE_FILES = frozenset({
    "action_space", "combined_datasets", "data_format", "dataset_id", "dataset_size", "env_spec",
    "eval_env_spec", "flatten_action", "flatten_observation", "jpeg_encoding", "minari_version",
    "observation_space", "total_episodes", "total_steps",
})  # fmt: skip
_SCORES = ("ref_min_score", "ref_max_score")


def card_from(metadata: Mapping[str, Any], env_id: str | None, notes: Notes) -> Document:
    """The card of a dataset that was recorded in this env."""
    values = {key: value for key, value in metadata.items() if key not in _ABOUT_THE_FILES}
    if "author" in values:
        values["authors"] = values.pop("author")
    # HDF5's attributes are NumPy's numbers.
    scores = [as_scalar(values.get(key)) for key in _SCORES]
    if not Card.of({"reference": {"": scores}}).reference:
        return values
    reference = Card.of(values).reference
    if env_id:
        values["reference"] = reference | {env_id: scores}
    elif scores not in reference.values():
        notes.add(f"it names no env, so the card has its {listed(_SCORES)} and no 'reference'")
        return values
    return {key: value for key, value in values.items() if key not in _SCORES}


def metadata_from(values: Document, env_ids: list[str | None], notes: Notes) -> Document:
    """The members of the metadata of a dataset whose episodes have these distinct env ids."""
    if taken := [key for key in values if key in _ABOUT_THE_FILES]:
        notes.add(f"the card's {listed(taken)} means something else to Minari, and was left out")
    metadata = {key: value for key, value in values.items() if key not in taken}
    card = Card.of(values)
    if card.authors:
        del metadata["authors"]
        metadata["author"] = card.authors
    for key in ("author", "author_email"):
        # Minari makes a set of each, and would take a text letter by letter.
        if key in metadata and not isinstance(metadata[key], list):
            metadata[key] = [metadata[key]]
    if card.reference:
        # Episodes that a writer stored name no env, so the card's only one must be theirs.
        envs = list(card.reference) if env_ids == [None] else env_ids
        if len(envs) == 1 and envs[0] in card.reference:
            metadata |= zip(_SCORES, card.reference[envs[0]], strict=True)
        else:
            notes.add(
                "Minari normalises by one pair of scores, and the card's reference has none for "
                "all these episodes; export the episodes of one of its envs"
            )
    return metadata
