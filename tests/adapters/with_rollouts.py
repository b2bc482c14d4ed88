"""Rollouts of JAX and PyTorch. test_adapters.py runs this in another process."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

import expstore
from expstore.errors import SchemaError
from tests.support.batches import assert_same, warns_once
from tests.support.lanes import assert_has_episodes, episodes_in, simulated

LANES = 5


class Transition(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any


# flax's dataclasses are of this sort: frozen, and registered as trees.
Record = jax.tree_util.register_dataclass(
    dataclasses.make_dataclass("Record", Transition._fields, frozen=True)
)


@tensorclass
class Tensors:
    obs: torch.Tensor
    action: torch.Tensor
    reward: torch.Tensor
    next_obs: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor


def check(path, given, expected, lane_numbers):
    """A store and a ring must get the episodes of the NumPy rollouts from the given ones."""
    store = expstore.open(path, "x")
    ring = expstore.RingBuffer(1000)
    with warnings.catch_warnings(action="error"), store.writer() as writer:
        for number, rollout in enumerate(given):
            tags = {"lane": lane_numbers, "round": lane_numbers[number]}
            writer.write_rollout(rollout, tags=tags)
            ring.add_rollout(rollout)
    assert_has_episodes(store.read(), expected)
    assert_has_episodes(ring.all(), expected)
    tagged = store.episodes().sort("episode").select("round", "lane").collect()
    assert tagged.rows() == [episode[:2] for episode in episodes_in(expected)]


def walk(container, position, key):
    """One step of a random walk in each lane, with flags of float32 as Brax has them."""
    action = jax.random.normal(key, (LANES, 2), jnp.bfloat16)
    reached = position + action
    terminated = reached[:, 0] > 1.5
    truncated = reached[:, 1] < -1.5
    flags = terminated.astype(jnp.float32), truncated.astype(jnp.float32)
    step = container(position, action, reached[:, 0], reached, *flags)
    return jnp.where((terminated | truncated)[:, None], 0, reached), step


def write_scans(folder):
    jax.config.update("jax_platforms", "cpu")
    for container in (Transition, Record):
        position = jnp.zeros((LANES, 2), jnp.bfloat16)
        scans = []
        for keys in jax.random.split(jax.random.key(0), (3, 8)):
            position, scan = jax.lax.scan(functools.partial(walk, container), position, keys)
            scans.append(scan)
        dtypes = dict.fromkeys(Transition._fields, "f4") | {"terminated": "?", "truncated": "?"}
        expected = [
            {name: np.array(getattr(scan, name).tolist(), dtype) for name, dtype in dtypes.items()}
            for scan in scans
        ]
        assert len(episodes_in(expected)) > 2 * LANES
        check(folder / container.__name__, scans, expected, jnp.arange(LANES))


def as_tensors(rollout):
    """With a gradient, a bfloat16 and flags and a reward that have an axis of their own."""
    tensors = {name: torch.from_numpy(values) for name, values in rollout.items()}
    return tensors | {
        "obs": tensors["obs"] * torch.ones(1, requires_grad=True),
        "reward": tensors["reward"].bfloat16()[..., None],
        "terminated": tensors["terminated"][..., None],
        "truncated": tensors["truncated"].long()[..., None],
    }


def write_tensors(folder):
    expected = simulated(0, [6, 6], LANES)
    containers = {
        "dict": dict,
        "lists of steps": lambda tensors: {name: list(steps) for name, steps in tensors.items()},
        "TensorDict": lambda tensors: TensorDict(tensors, [6, LANES]),
        "tensorclass": lambda tensors: Tensors(**tensors, batch_size=[6, LANES]),
    }
    for name, container in containers.items():
        given = [container(as_tensors(rollout)) for rollout in expected]
        check(folder / name, given, expected, torch.arange(LANES))


def add_tensors_by_the_step():
    [rollout] = simulated(0, [6], 1)
    tensors = TensorDict(as_tensors(rollout), [6, 1])
    by_add = expstore.RingBuffer(10)
    by_step = expstore.RingBuffer(10)
    for row in range(6):
        by_add.add(tensors[row])
        by_step.add_step(dict(tensors[row, 0]))
    assert_has_episodes(by_add.all(), [rollout])
    assert_has_episodes(by_step.all(), [rollout])


def write_as_torchrl_collects(path):
    """TorchRL puts time last, and has a step's results under `next`."""
    [rollout] = simulated(0, [6], LANES)
    tensors = as_tensors(rollout)
    unset = torch.zeros(6, LANES, 1, dtype=torch.bool)
    collected = {"observation": tensors["obs"], "action": tensors["action"]}
    collected |= {"terminated": unset, "truncated": unset}
    collected["next"] = {name: tensors[name] for name in ("reward", "terminated", "truncated")}
    collected["next"]["observation"] = tensors["next_obs"]
    collected = TensorDict(collected, [6, LANES], names=["time", None]).transpose(0, 1)
    with pytest.raises(SchemaError, match=r"named 'time'.*transpose\(0, 1\)"):
        expstore.RingBuffer(100).add_rollout(collected)
    collected = collected.transpose(0, 1)
    with warns_once("what TorchRL has under 'next'"):
        expstore.RingBuffer(100).add_rollout(collected)

    renamed = collected["next"].clone().rename_key_("observation", "next_obs")
    renamed.update({"obs": collected["observation"], "action": collected["action"]})
    check(path, [renamed], [rollout], torch.arange(LANES))


def add_text_in_a_tensordict():
    words = [["a", "b"], ["c", "d"]]
    steps = [torch.stack([TensorDict({"task": word}) for word in step]) for step in words]
    ring = expstore.RingBuffer(10)
    ring.add_rollout(torch.stack(steps))
    assert ring.all()["task"].tolist() == ["a", "b", "c", "d"]
    assert_same(ring.all()["t"], np.array([0, 0, 1, 1]))


def tag_with_scalars(path):
    jax.config.update("jax_platforms", "cpu")
    store = expstore.open(path, "x")
    with store.writer(tags={"won": torch.tensor(True), "level": jnp.int32(3)}) as writer:
        writer.write({"terminated": [True]})
    store.tag(0, score=torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True))
    tags = store.episodes().collect().select("won", "level", "score").row(0)
    assert repr(tags) == "(True, 3, 0.5)"
    with pytest.raises(SchemaError, match="expected a bool"):
        store.tag(0, score=torch.ones(2))


def tag_lanes_with_a_tensordict(path):
    store = expstore.open(path, "x")
    tags = TensorDict({"level": torch.arange(3), "mass": torch.tensor([[0.5], [1], [2]])}, [3])
    with store.writer() as writer:
        writer.write_rollout({"terminated": torch.ones(1, 3, 1, dtype=torch.bool)}, tags=tags)
    assert store.episodes().collect().select("level", "mass").rows() == [(0, 0.5), (1, 1), (2, 2)]
