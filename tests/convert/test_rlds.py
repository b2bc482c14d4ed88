"""RLDS datasets, in folders as TensorFlow Datasets writes them."""

import json
import shutil
import warnings
import zlib

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ExpstoreWarning, SchemaError, SourceError
from tests.support.records import field, mutated, varint, write_records
from tests.support.scenes import as_file
from tests.support.sources import FIELD, episode_rows, imported, says

BRIDGE = FIELD / "rlds-bridge"
TRAIN, VAL = "toy-train.tfrecord-00000-of-00002", "toy-val.tfrecord-00000-of-00001"
TRIES = 40


def tensor(dtype, *shape, encoding="none", kind="tensor"):
    dimensions = {"dimensions": list(map(str, shape))} if shape else {}
    return {kind: {"shape": dimensions, "dtype": dtype, "encoding": encoding}}


def members(**features):
    return {"featuresDict": {"features": features}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


STEP = members(
    observation=members(
        image=tensor("uint8", 8, 8, 3, kind="image"),
        mask=tensor("uint8", -1, -1, 1, kind="image"),
        depth=tensor("float32", 2, 3, 1, kind="image"),
        pose=tensor("float32", 2, 2, encoding="zlib"),
        precise=tensor("float64", 2, encoding="bytes"),
        points=tensor("int16", -1, 2, encoding="zlib"),
    ),
    action=members(move=tensor("float32", 2), grip=tensor("bool"), key=tensor("uint64")),
    tokens=sequence(tensor("int32")),
    pairs=sequence(tensor("uint8"), 2),
    words=sequence({"text": {}}),
    patch=tensor("int32", -1, -1, encoding="bytes"),
    language_instruction={"text": {}},
    reward=tensor("float32"),
    **{mark: tensor("bool") for mark in ("is_first", "is_last", "is_terminal")},
)
FEATURES = {
    "pythonClassName": "tensorflow_datasets.core.features.features_dict.FeaturesDict",
    **members(
        steps=sequence(STEP),
        episode_metadata=members(
            file_path={"text": {}},
            goal=sequence(tensor("int32")),
            preview=tensor("uint8", 8, 8, 3, kind="image"),
        ),
        success=tensor("bool"),
        episode_return=tensor("float32"),
    ),
}
INFO = {
    "description": "Toys.",
    "redistributionInfo": {"license": "CC-BY-4.0"},
    "splits": [
        {"name": "train", "shardLengths": ["2", "1"]},
        {"name": "val", "shardLengths": ["1"]},
    ],
}


def example(lists):
    def feature(values):
        if isinstance(values, list):
            return field(1, b"".join(field(1, value) for value in values))
        if values.dtype.kind == "f":
            return field(2, field(1, values.astype("<f4").tobytes()))
        return field(3, field(1, b"".join(varint(int(value)) for value in values.flat)))

    entries = (field(1, name) + field(2, feature(values)) for name, values in lists.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def marks(rows, *, is_terminal=True):
    t = np.arange(rows)
    return {
        "steps/is_first": t == 0,
        "steps/is_last": t == rows - 1,
        "steps/is_terminal": (t == rows - 1) & is_terminal,
    }


def episode(seed, rows=3):
    """The lists of a record whose last row is a step, and the arrays that they stand for."""
    rng = np.random.default_rng(seed)
    t = np.arange(rows)
    arrays = {
        "obs/mask": rng.integers(0, 255, (rows, 4, 4, 1), np.uint8),
        "obs/depth": rng.random((rows, 2, 3, 1), np.float32),
        "obs/pose": rng.random((rows, 2, 2), np.float32),
        "obs/precise": rng.random((rows, 2)),
        "action/move": rng.random((rows, 2), np.float32),
        "action/grip": t % 2 == 0,
        "action/key": t.astype(np.uint64) + 2**63,
        "pairs": rng.integers(0, 255, (rows, 2), np.uint8),
        "reward": (t == rows - 1).astype(np.float32),
    }
    steps = {
        "observation/image": [as_file(rng.integers(0, 255, (8, 8, 3), "u1"), "JPEG") for _ in t],
        "observation/mask": [as_file(row[..., 0], "PNG") for row in arrays["obs/mask"]],
        "observation/depth": [as_file(row.view(np.uint8), "PNG") for row in arrays["obs/depth"]],
        "observation/pose": [zlib.compress(row.tobytes()) for row in arrays["obs/pose"]],
        "observation/precise": [row.tobytes() for row in arrays["obs/precise"]],
        "observation/points": [zlib.compress(np.full((n, 2), n, "i2").tobytes()) for n in t],
        **{name: arrays[name] for name in ("action/move", "action/grip", "action/key", "reward")},
        "tokens/ragged_flat_values": np.repeat(t, t),
        "tokens/ragged_row_lengths_0": t,
        "pairs/ragged_flat_values": arrays["pairs"],
        "pairs/ragged_row_lengths_0": np.full(rows, 2),
        "words/ragged_flat_values": ["up"] * t.sum(),
        "words/ragged_row_lengths_0": t,
        "patch/value": [bytes(4)] * rows,
        "patch/shape": np.ones((rows, 2), int),
        "language_instruction": ["pick the crêpe"] * rows,
    }
    lists = {f"steps/{name}": values for name, values in steps.items()} | marks(rows)
    lists |= {
        "episode_metadata/file_path": [f"/data/{seed}"],
        "episode_metadata/goal": np.array([seed, 7]),
        "episode_metadata/preview": steps["observation/image"][:1],
        "success": np.array(True),
        "episode_return": np.array(2.5),
    }
    return lists, arrays


def shard(path, *episodes):
    return write_records(path, map(example, episodes))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "toy" / "1.0.0"
    shard(folder / TRAIN, episode(0)[0], episode(1, rows=4)[0])
    shard(folder / VAL, episode(2)[0])
    (folder / "features.json").write_text(json.dumps(FEATURES))
    (folder / "dataset_info.json").write_text(json.dumps(INFO))
    (folder / "dataset_statistics_0a.json").write_text('{"action": {"mean": [0.5, 0.5]}}')
    return folder


def test_every_feature_has_its_values_shape_and_dtype(folder):
    store, result = imported(folder)
    batch = store.read()
    expected = [episode(0)[1], episode(1, rows=4)[1], episode(2)[1]]
    for name in expected[0]:
        root, _, rest = name.partition("/")
        found = batch[root][rest] if rest else batch[root]
        whole = np.concatenate([arrays[name] for arrays in expected])
        np.testing.assert_array_equal(found, whole, strict=True)
    third = store.steps().collect().row(2, named=True)
    assert third["language_instruction"] == "pick the crêpe"
    assert (third["tokens"], third["obs/points"]) == ([2, 2], [[2, 2], [2, 2]])
    assert json.loads(third["words"]) == ["up", "up"]
    assert says(result, "'steps/patch' was left out")
    assert not says(result, "no known format")


def test_sequences_that_are_all_empty_are_no_nulls(folder):
    shard(folder / VAL, episode(2, rows=1)[0])
    store, _ = imported(folder / VAL, align="taken")
    assert store.steps().select("tokens", "words").collect().rows() == [([], "[]")]


def test_pictures_are_kept_byte_for_byte(folder, tmp_path):
    expstore.export_data(imported(folder / VAL)[0], tmp_path / "out", format="parquet")
    table = pl.read_parquet(tmp_path / "out")
    for name in ("image", "mask"):
        assert table[f"obs/{name}"].to_list() == episode(2)[0][f"steps/observation/{name}"]


def test_metadata_becomes_tags_and_the_card(folder):
    store, result = imported(folder)
    assert episode_rows(
        store, "split", "file_path", "goal", "success", "source_episode_return"
    ) == [
        (3, "terminated", "train", "/data/0", "[0, 7]", True, 2.5),
        (4, "terminated", "train", "/data/1", "[1, 7]", True, 2.5),
        (3, "terminated", "val", "/data/2", "[2, 7]", True, 2.5),
    ]
    assert store.card == {"description": "Toys.", "license": "CC-BY-4.0"}
    assert says(result, "'episode_metadata/preview' is too much for a tag")
    assert says(result, "the split 'train': it has 1, and dataset_info.json lists 2")
    assert not says(result, "split 'val'")


def test_a_folder_adds_only_the_shards_that_are_new(folder):
    store, _ = imported(folder / VAL)
    assert store.schema["obs/pose"].shape == (2, 2)
    assert expstore.import_data(folder, store).episodes == 2
    shard(folder / "toy-train.tfrecord-00001-of-00002", episode(3)[0])
    assert expstore.import_data(folder, store).episodes == 1


def test_a_shard_with_no_description_has_flat_arrays(folder, tmp_path):
    store, result = imported(shutil.copy(folder / VAL, tmp_path / "episodes"))
    assert says(result, "no features.json")
    assert episode_rows(store, "file_path") == [(3, "terminated", "/data/2")]
    assert store.schema["obs/image"].codec.name == "jpeg"
    batch = store.read()
    np.testing.assert_array_equal(batch["action"]["move"], episode(2)[1]["action/move"])
    assert batch["obs"]["pose"].tolist() == episode(2)[0]["steps/observation/pose"]


def walk(actions, rewards, **others):
    rows = len(actions)
    return {
        "steps/observation": np.arange(rows, dtype=float),
        "steps/action": np.array(actions, float),
        "steps/reward": np.array(rewards, float),
        **marks(rows, **others),
    }


@pytest.mark.parametrize(
    ("actions", "rewards", "stored_rewards"),
    [
        pytest.param([1, 2, 3, 0], [1, 2, 3, 0], [1, 2, 3], id="as-specified"),
        pytest.param([1, 2, 3, 4], [0, 0, 0, 1], [0, 0, 0, 1], id="last-row-is-a-step"),
        pytest.param([1, 2, 3, 0], [0, 0, 0, 1], [0, 0, 1], id="only-a-reward-in-the-last-row"),
        pytest.param([0, 2, 3, 4], [0, 0, 0, 1], [0, 0, 0, 1], id="first-action-is-zero"),
        pytest.param([0, 2, 3, 0], [0, 1, 1, 0], [0, 1, 1], id="first-and-last-are-zero"),
    ],
)
def test_no_step_is_false_and_no_reward_is_lost(tmp_path, actions, rewards, stored_rewards):
    records = [walk(actions, rewards), walk(actions, rewards, is_terminal=False)]
    store, _ = imported(shard(tmp_path / TRAIN, *records))
    steps = len(stored_rewards)
    assert episode_rows(store) == [(steps, "terminated"), (steps, "truncated")]
    batch = store.read()
    assert batch["reward"].tolist() == stored_rewards * 2
    assert batch["action"].tolist() == actions[:steps] * 2
    assert batch["next_obs"][:3].tolist() == [1, 2, 3]


def test_a_record_is_one_episode_whatever_its_marks_say(tmp_path):
    plain = walk([1, 2, 3, 4], [0, 0, 1, 1])
    twice = np.array([False, False, True, True])
    never = np.zeros(4, bool)
    records = [
        plain | {"steps/is_terminal": twice, "steps/is_last": twice},
        plain | dict.fromkeys(marks(4), never),
        plain | {"steps/is_first": ~never},
    ]
    store, result = imported(shard(tmp_path / TRAIN, *records))
    assert episode_rows(store) == [(4, "terminated"), (4, "unfinished"), (4, "terminated")]
    assert says(result, "1 record has is_last inside the episode")
    unmarked = {name: values for name, values in plain.items() if name not in marks(4)}
    store, _ = imported(shard(tmp_path / VAL, unmarked, unmarked))
    assert episode_rows(store) == [(4, "truncated")] * 2


def test_a_shard_that_is_cut_short_gives_its_whole_episodes_and_later_the_rest(folder):
    whole = (folder / TRAIN).read_bytes()
    (folder / TRAIN).write_bytes(whole[:-100])
    with pytest.warns(ExpstoreWarning, match="record 2: skipped, as it is cut short"):
        store, result = imported(folder / TRAIN)
    assert says(result, "1 episode that dataset_info.json lists was not found")
    (folder / TRAIN).write_bytes(whole)
    expstore.import_data(folder / TRAIN, store)
    assert episode_rows(store, "file_path") == [
        (3, "terminated", "/data/0"),
        (4, "terminated", "/data/1"),
    ]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("action/move", np.zeros(7), "7 values do not make 3 rows"),
        ("action/move", np.zeros(9), r"shape is \(2,\), but a row has 3"),
        ("action/grip", np.array([0, 1, 2]), "numbers that are no bool"),
        ("observation/pose", [zlib.compress(bytes(16))[:-3]] * 3, "cut short"),
        ("observation/pose", [b"plain"] * 3, "decompressing"),
        ("observation/points", [zlib.compress(bytes(40_000))] * 3, "max_unpacked"),
        ("observation/image", [b"GIF89a"] * 3, "neither PNG nor JPEG"),
        ("tokens/ragged_row_lengths_0", np.array([4, -1, 0]), "no length"),
        ("tokens/ragged_row_lengths_0", np.array([2**62] * 3), "do not make"),
    ],
)
def test_a_record_that_contradicts_its_features_is_refused(folder, name, values, reason):
    shard(folder / VAL, episode(2)[0] | {f"steps/{name}": values})
    with pytest.raises(SourceError, match=f"{VAL}, record 1: feature 'steps/.*{reason}"):
        imported(folder / VAL, max_unpacked=100_000)


def test_what_cannot_be_read_is_refused_by_its_name(folder):
    with pytest.raises(SourceError, match="its shards are not in the source"):
        imported(folder / "features.json")
    with pytest.raises(SourceError, match="TFRecord file, but neither"):
        imported(shard(folder.parent / "mnist", {"label": np.array([7])}))
    (folder / TRAIN).unlink()
    (folder / VAL).unlink()
    (folder / VAL.replace("tfrecord", "array_record")).write_bytes(
        b"\x83\xafp\xd1\r\x88J?" + bytes(56)
    )
    with pytest.raises(SourceError, match="RLDS episodes in ArrayRecord"):
        imported(folder)
    with pytest.raises(SourceError, match="it is an ArrayRecord file"):
        imported(folder / "*record*")


def scrambled(document, rng):
    """A JSON document with one value in the place of another."""
    if not isinstance(document, dict | list) or not document or rng.random() < 0.08:
        others = [None, -1, "-1", "0", "9" * 30, 1e400, "zlib", "string", "bool", [], {}, [[1]]]
        return others[rng.integers(len(others))]
    keys = list(document) if isinstance(document, dict) else range(len(document))
    key = (
        "steps" if "steps" in keys else keys[-1 if rng.random() < 0.3 else rng.integers(len(keys))]
    )
    changed = document.copy()
    changed[key] = scrambled(document[key], rng)
    return changed


@pytest.mark.slow
@pytest.mark.parametrize("part", ["record", "features", "info"])
def test_mutated_datasets_are_read_or_refused(folder, part):
    rng = np.random.default_rng(0)
    whole = example(episode(2)[0])
    messages = []
    for _ in range(TRIES):
        if part == "record":
            write_records(folder / VAL, [whole, mutated(whole, rng)])
        elif part == "features":
            (folder / "features.json").write_text(json.dumps(scrambled(FEATURES, rng)))
        else:
            (folder / "dataset_info.json").write_text(json.dumps(scrambled(INFO, rng)))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ExpstoreWarning)
                imported(folder / VAL, max_unpacked=2**20)
        except (SourceError, SchemaError) as error:
            # Such a cause would be a slip of ours, with a message that helps nobody.
            is_slip = type(error.__cause__) in (TypeError, AttributeError, KeyError, IndexError)
            messages.append(repr(error.__cause__) if is_slip else str(error))
    assert 0 < len(messages) < TRIES
    assert [message for message in messages if str(folder) not in message] == []


@pytest.mark.slow
@pytest.mark.skipif(not BRIDGE.exists(), reason="the real samples are not here")
def test_a_sample_of_bridge():
    store, result = imported(BRIDGE)
    assert episode_rows(store, "split") == [(10, "unfinished", "train")] * 25
    cameras = [store.schema[f"obs/image_{number}"] for number in range(4)]
    assert {(camera.codec.name, camera.shape) for camera in cameras} == {("jpeg", (64, 64, 3))}
    assert says(result, "the split 'val': it has 0, and dataset_info.json lists 1")
