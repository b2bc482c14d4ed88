"""Small files as other tools write them."""

import base64
import json
import pickle

import gymnasium as gym
import lz4.frame
import numpy as np
import pytest

import expstore
from tests.support.batches import ROOT

# Real files of other tools are not in the repository. Tests use them if they lie beside it.
SAMPLES = ROOT.parent / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="the real samples are not here")
FIELD = SAMPLES.parent / "field"
needs_field = pytest.mark.skipif(not FIELD.exists(), reason="the real files are not here")
SPACE = gym.spaces.Dict(
    pixels=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8),
    pair=gym.spaces.Tuple([gym.spaces.Discrete(3, start=1), gym.spaces.Box(-np.inf, 1, (2, 2))]),
    bits=gym.spaces.MultiBinary(3),
    counts=gym.spaces.MultiDiscrete([2, 3]),
)
CORE = ["obs", "next_obs", "action", "reward", "terminated", "truncated", "t"]


def pack(value, protocol=5):
    return pack_bytes(pickle.dumps(value, protocol))


def pack_bytes(data, **options):
    return base64.b64encode(lz4.frame.compress(data, **options)).decode()


def rllib_batch(id, start, stop, *, ends=None, numbered=True, **extra):
    """Steps whose obs is (id, t), and whose reward is t."""
    t = np.arange(start, stop)
    obs = np.stack([np.full(len(t), id), t], axis=1).astype(np.float32)
    batch = {
        "type": "SampleBatch",
        "obs": pack(obs),
        "new_obs": pack(obs + np.float32([0, 1])),
        "actions": (t % 2).tolist(),
        "rewards": t.astype(float).tolist(),
        "eps_id": [id] * len(t),
        **({"t": t.tolist()} if numbered else {}),
    }
    flags = ["dones"] if ends == "dones" else ["terminateds", "truncateds"]
    return batch | {flag: ((t == stop - 1) & (flag == ends)).tolist() for flag in flags} | extra


def write_lines(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
    return path


def imported(source, **options):
    """A new store with this source in it, and what the import said."""
    store = expstore.open(f"memory://{np.random.default_rng().integers(2**62)}", "x")
    result = expstore.import_data(source, store, **options)
    store.verify()
    return store, result


def episode_rows(store, *columns):
    return store.episodes().select("episode_length", "outcome", *columns).collect().rows()


def says(result, text):
    return any(text in note for note in result.notes)
