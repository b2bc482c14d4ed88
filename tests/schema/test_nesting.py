"""Whatever takes nested dicts apart must refuse one that holds itself, and not walk it."""

import pickle
from pathlib import Path

import pytest

import expstore


def imported(values, store):
    source = Path(store.uri).with_suffix(".pkl")
    source.write_bytes(pickle.dumps(values))
    expstore.import_data(source, store)


def written(values, store):
    with store.writer() as writer:
        writer.write(values)


def logged(values, store):
    with store.run("run") as run:
        run.log(values)


def added(values, store):
    expstore.RingBuffer(1).add_step(values)


def collected(values, store):
    def policy(observations):
        return expstore.Act([0, 0], extra=values)

    expstore.collect("CartPole-v1", store, policy=policy, steps=2, num_envs=2)


@pytest.mark.parametrize("call", [imported, written, logged, added, collected])
def test_a_dict_that_holds_itself_is_refused(store, call):
    loop = {}
    loop.update(a=loop, b=loop, c=loop)
    cause = "a dict that holds itself" if call is imported else "nested deeper than 16 levels"
    with pytest.raises(expstore.ExpstoreError, match=cause):
        call({"obs": loop}, store)
