"""Sharing weights through a run."""

import sys
import threading
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from expstore.storage.records.files import File
from tests.support.batches import assert_same, run_python
from tests.support.calls import count_calls


def test_weights_are_downloaded_once_and_two_are_kept(place, monkeypatch):
    reads = count_calls(monkeypatch, File, "read")
    with place.open("a").run("r") as trainer, place.open().run("r") as actor:
        trainer.put_weights("self-play", {})
        for version in range(4):
            trainer.put_weights("latest", {"w": np.full(3, version)})
            for _ in range(2):
                weights = actor.get_weights("latest")
                assert weights["w"].tolist() == [version] * 3
                weights["w"][:] = -1
        assert len(reads) == 4
        with pytest.raises(KeyError, match=r"'best'; its slots are \['latest', 'self-play'\]"):
            actor.get_weights("best")
    files = [place.read(path) for path in place.paths("runs") if path.endswith(".safetensors")]
    assert sorted(safetensors.numpy.load(data).get("w", [-1])[0] for data in files) == [-1, 2, 3]


def test_a_reader_never_sees_half_an_update(store):
    with store.run("r") as trainer, store.run("r") as actor:

        def publish(versions):
            for version in versions:
                trainer.put_weights("w", {name: np.full(20_000, version) for name in "ab"})

        publish([0])
        thread = threading.Thread(target=publish, args=[range(1, 40)])
        seen = []
        thread.start()
        while thread.is_alive():
            weights = actor.get_weights("w")
            [version] = np.unique([weights["a"], weights["b"]])
            seen.append(version)
    assert seen == sorted(seen)
    assert len(set(seen)) > 3


@pytest.mark.slow
def test_torch_scalars_and_state_dicts(store):
    code = """
        import sys, torch, expstore
        run = expstore.open(sys.argv[1], "a").run("r")
        from torch import nn
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        model[1].weight = model[0].weight
        run.log({"loss": model[0].weight.sum() * 0 + 2, "td": torch.ones(2, dtype=torch.bfloat16)})
        run.increment("n", torch.tensor(3))
        run.put_weights("w", model.state_dict())
        assert (run.get_weights("w")["1.weight"] == model[0].weight.detach().numpy()).all()
        model.load_state_dict(run.get_weights("w", framework="torch"))
        run.put_weights("w", {"x": torch.eye(2, 3, dtype=torch.bfloat16).T})
        assert torch.equal(run.get_weights("w", framework="torch")["x"], torch.eye(3, 2).bfloat16())
        assert run.get_weights("w")["x"].astype(float).tolist() == torch.eye(3, 2).tolist()
        print(run.drain(), run.counter("n"))
    """
    expected = "{'train': {'loss': 2.0, 'td': array([1., 1.])}} 3\n"
    assert run_python(code, store.uri).stdout == expected


def test_weights_of_every_numpy_dtype_come_back(store):
    codes = ["?", "c8", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    weights = {code: np.arange(6).reshape(2, 3).astype(code) for code in codes}
    with store.run("r") as run:
        run.put_weights("w", weights | {"empty": np.zeros((0, 2))})
        assert_same(run.get_weights("w"), weights | {"empty": np.zeros((0, 2))})


@pytest.mark.slow
def test_jax_weights_come_back_as_numpy_in_a_process_without_jax(store):
    code = """
        import sys, jax.numpy as jnp, expstore
        values = jnp.array([[1.5, -2], [0.25, 96]])
        dtypes = "bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"
        expstore.open(sys.argv[1], "a").run("r").put_weights(
            "w", {"params": {dtype: values.astype(dtype) for dtype in dtypes}}
        )
    """
    run_python(code, store.uri)
    with store.run("r") as run:
        weights = run.get_weights("w")
        assert len(weights) == 4
        for name, values in weights.items():
            assert name == f"params/{values.dtype}"
            assert values.astype(float).tolist() == [[1.5, -2], [0.25, 96]]
        with (
            mock.patch.dict(sys.modules, ml_dtypes=None),
            pytest.raises(NotImplementedError, match="install ml_dtypes, or pass framework="),
        ):
            run.get_weights("w")
