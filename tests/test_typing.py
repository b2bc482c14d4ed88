"""What mypy makes of a user's script."""

import re
import subprocess
import sys

import pytest

from tests.support.batches import ROOT

START = """
import gymnasium as gym
import numpy as np

import expstore

store = expstore.open("store", "a")
ring = store.ring()
three = np.int64(3)

class OtherEnv:
    def step(self, action: int) -> float: return 0.0

def train(env: OtherEnv) -> None: ...
"""
RIGHT = [
    'expstore.collect("CartPole-v1", store, steps=three, engine="ray", tags={"a": 1})',
    'expstore.evaluate(None, "CartPole-v1", store, name="a", episodes=three, engine="local")',
    'expstore.record(gym.make("CartPole-v1"), store, format="jsonl", max_rows=three)',
    "train(expstore.record(OtherEnv(), store))",
    'expstore.import_data("file", store, format="minari", table="steps", done_as="truncated")',
    'expstore.export_data(store, "folder", format="minari")',
    'expstore.open("store", version=three)',
    "store.episode(three)",
    "store.ring(three, seed=three).sample(three, n_step=three)",
    "store.batches(three, capacity=three, rank=three)",
    "expstore.Prioritized(ring).sample_sequences(three, three, pad='end')",
    "ring.load(store.split([0.5, 0.5])[0])",
    "ring.save_latest(store)",
    "ring.save_latest('s3://bucket/store')",
]
WRONG = [
    'expstore.collect("CartPole-v1", store, steps=3, engine="rey")',
    'expstore.collect("CartPole-v1", store, steps=3, tgas={"a": 1})',
    'expstore.collect("CartPole-v1", store, steps=3, format="jsno")',
    'expstore.evaluate(None, "CartPole-v1", store, name="a", episodes=3, engine="rey")',
    'expstore.record(gym.make("CartPole-v1"), store, tgas={"a": 1})',
    'expstore.record("CartPole-v1", store)',
    "expstore.record(OtherEnv(), store).flush(3)",
    'expstore.import_data("file", store, format="minary")',
    'expstore.import_data("file", store, table="step")',
    'expstore.export_data(store, "folder", format="minary")',
    'store.writer(tgas={"a": 1})',
    "store.episode(3.0)",
    "ring.sample(3, nstep=3)",
    "ring.sample_sequences(3, 3, pad='ned')",
    "ring.save_latest(store.split([0.5, 0.5])[0])",
]


@pytest.mark.slow
def test_mypy_refuses_exactly_the_wrong_calls(tmp_path):
    lines = [*START.splitlines(), *RIGHT, *WRONG]
    script = tmp_path / "script.py"
    script.write_text("\n".join(lines))
    # The cache is the one that tools/test has just filled, or else this would take a minute.
    command = [sys.executable, "-m", "mypy", "--cache-dir", f"{sys.prefix}/mypy-cache", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    numbers = re.findall(r"script\.py:(\d+): error", result.stdout)
    assert {lines[int(number) - 1] for number in numbers} == set(WRONG), result.stdout
