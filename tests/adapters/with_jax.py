"""JAX and PyTorch may keep a batch's memory. test_adapters.py runs this in another process."""

import jax
import numpy as np
import torch

import expstore
from tests.support.batches import assert_same


def convert_batches():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    ring = expstore.RingBuffer(50, seed=0)
    obs = {"pixels": rng.integers(256, size=(50, 4, 32, 32), dtype="u1"), "x": rng.random((50, 3))}
    ring.add({"obs": obs, "reward": rng.random(50, "f4"), "half": np.ones(50, "f2")})
    prioritized = expstore.Prioritized(ring)
    for draw in (
        lambda: ring.sample(33),
        lambda: prioritized.sample(33, n_step=3),
        lambda: ring.sample_sequences(3, 5, pad="end"),
        lambda: expstore.Mixture([(ring, 1), (prioritized, 1)]).sample(33),
    ):
        for convert in (jax.device_put, lambda batch: jax.tree.map(torch.from_numpy, batch)):
            batch = draw()
            expected = jax.tree.map(np.copy, batch)
            converted = convert(batch)
            # Memory that only the other library still refers to must not be reused.
            del batch
            for _ in range(6):
                draw()
            assert_same(jax.tree.map(np.asarray, converted), expected)
