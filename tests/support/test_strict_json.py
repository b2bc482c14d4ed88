import json

import numpy as np
import polars as pl

import expstore


def test_a_class_becomes_its_text_although_its_instances_are_converted():
    settings = {"dtype": np.float32, "frame": pl.DataFrame, "rate": np.float32(0.5)}
    assert json.loads(expstore.to_json(settings)) == {
        "dtype": "<class 'numpy.float32'>",
        "frame": str(pl.DataFrame),
        "rate": 0.5,
    }
