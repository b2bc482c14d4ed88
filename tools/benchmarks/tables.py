"""The same steps as a store and as a Lance dataset, for the benchmarks of reading."""

from typing import Any

import lance
import pyarrow as pa

import expstore
from benchmarks.rollouts import Transitions


def write_store(data: Transitions, path: str, copies: int, **options: Any) -> expstore.Store:
    """Each copy of the steps has its number in the tag `copy`."""
    store = expstore.open(path, "x")
    for copy in range(copies):
        with store.writer(tags={"copy": copy}, **options) as writer:
            writer.write(data)
    return store


def write_lance(store: expstore.Store, path: str, *, next_obs: bool = False) -> None:
    """With an index on `episode`, which is how Lance finds an episode quickly."""
    frames = store.steps(next_obs=next_obs).collect_batches()
    batches = (batch for frame in frames for batch in frame.to_arrow().to_batches())
    schema = store.steps(next_obs=next_obs).head(0).collect().to_arrow().schema
    dataset = lance.write_dataset(pa.RecordBatchReader.from_batches(schema, batches), path)
    dataset.create_scalar_index("episode", "BTREE")
