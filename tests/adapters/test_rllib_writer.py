"""The RLlib writer, with stand-ins for what RLlib hands it. `with_ray.py` has the real ones."""

import copy
import pickle
from types import FunctionType, SimpleNamespace

import numpy as np

import expstore
from expstore.adapters.rllib import output_writer
from tests.support.batches import assert_holds, steps
from tests.support.scenes import filmed


def test_batches_are_saved_when_the_worker_stops(tmp_path):
    stopped = []
    worker = SimpleNamespace(stop=lambda: stopped.append(len(expstore.open(tmp_path))))
    writer = output_writer(SimpleNamespace(output_config={"path": tmp_path}, worker=worker))
    for start in (0, 2):
        ours = steps(2, start)
        batch = {"obs": ours["obs"], "new_obs": ours["next_obs"], "eps_id": np.full(2, 7)}
        writer.write(batch | {"actions": ours["action"], "rewards": ours["reward"]})
    worker.stop()
    store = expstore.open(tmp_path)
    assert (stopped, store.episodes().collect()["source_episode"].to_list()) == ([4], [7])
    assert_holds(store.read(), steps(4))


def test_it_takes_codecs_and_variable_lengths(tmp_path):
    config = {"path": tmp_path, "codecs": {"obs": "png"}, "dtypes": {"info/hits": "int8[*]"}}
    writer = output_writer(SimpleNamespace(output_config=config))
    frames = filmed(5)
    for t in np.arange(4).reshape(2, 2):
        batch = {"obs": frames[t], "new_obs": frames[t + 1], "eps_id": np.full(2, 7), "t": t}
        writer.write(batch | {"infos": np.array([{"hits": [1] * step} for step in t])})
        batch["obs"][:] = 0
    writer.close()
    store = expstore.open(tmp_path)
    assert store.schema["obs"].codec.name == "png"
    assert_holds(store.read(), {"obs": frames[:-1], "next_obs": frames[1:]})
    assert store.steps().collect()["info/hits"].to_list() == [[], [1], [1, 1], [1, 1, 1]]


def test_it_passes_for_a_function_in_a_config_that_is_copied_or_pickled():
    assert isinstance(output_writer, FunctionType)
    assert pickle.loads(pickle.dumps(output_writer)) is output_writer
    assert copy.deepcopy(output_writer) is output_writer
