"""Real output against schemas/, read with no help from expstore."""

import base64
import functools
import hashlib
import json
import re
from pathlib import Path

import gymnasium as gym
import jsonschema
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from referencing import Registry, Resource

import expstore
from expstore.schema import limits
from tests.support import by_the_spec, format_2
from tests.support.batches import ROOT, flat, steps
from tests.support.envs import Sampling
from tests.support.plain_lists import listed, mean_errors
from tests.support.row_groups import vectors

SCHEMAS = {path.name: json.loads(path.read_text()) for path in (ROOT / "schemas").glob("*.json")}
PIXELS = np.arange(5 * 6, dtype=np.uint8).reshape(5, 2, 3)


@functools.cache
def validator_of(name):
    # Readers ignore unknown keys, but what we write must all be in the schema.
    schema = SCHEMAS[f"{name}.schema.json"] | {"unevaluatedProperties": False}
    registry = Registry().with_resources(
        (key, Resource.from_contents(contents)) for key, contents in SCHEMAS.items()
    )
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema, registry=registry)


def validate(text, name):
    document = json.loads(text, parse_constant=pytest.fail)
    validator_of(name).validate(document)
    return document


def spec_table(heading):
    """The column names and types in the first table after a heading of the spec."""
    section = (ROOT / "schemas/README.md").read_text().partition(f"\n## {heading}\n")[2]
    table = re.search(r"(\|.*\n)+", section)[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", table, re.MULTILINE))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("format")
    store = expstore.open(root, "a")
    for format in ("parquet", "jsonl"):
        with store.writer(format=format, compress=["action"], tags={"format": format}) as writer:
            odd = np.float32([np.nan, -np.nan, np.inf, -0.0, 0.1])
            for _ in range(17):
                writer.write(steps(5, ends="truncated") | {"pixels": PIXELS, "odd": odd})
                writer.flush()
    spaces = gym.spaces.Dict(
        a=gym.spaces.Text(3), b=gym.spaces.Tuple([gym.spaces.MultiDiscrete([2, 3])])
    )
    for env in (lambda: Sampling(spaces), "CartPole-v1"):
        expstore.collect(env, store, episodes=1, keep_steps=False)
    expstore.evaluate(None, "CartPole-v1", store, name="random", episodes=2)
    with store.run("A b") as run:
        run.log({"loss": 1, "errors": [1, 2]})
        run.increment("steps")
        run.offer_score(np.inf)
        run.signal("start")
        run.put_weights("latest", {"w": PIXELS})
    return Path(root)


@pytest.mark.slow
def test_entries_and_checkpoints_match_their_schemas_and_their_files(root):
    entries = [validate(path.read_text(), "entry") for path in sorted(root.glob("_log/*"))]
    [checkpoint_path] = root.glob("_checkpoints/*-*.json")
    assert checkpoint_path.stem.endswith(
        hashlib.sha256(checkpoint_path.read_bytes()).hexdigest()[:16]
    )
    checkpoint = validate(checkpoint_path.read_text(), "entry")
    manifest = validate((root / checkpoint["manifest"]["path"]).read_text(), "manifest")
    assert [shard["path"] for change in manifest["changes"] for shard in change["steps"]] == [
        shard["path"] for entry in entries[:32] for shard in entry.get("steps", [])
    ]
    for entry in [*entries, checkpoint]:
        for file in (file for key in ("steps", "episodes", "evals") for file in entry.get(key, [])):
            data = (root / file["path"]).read_bytes()
            assert (len(data), hashlib.sha256(data).hexdigest()) == (file["bytes"], file["sha256"])


@pytest.mark.slow
def test_the_entries_of_upkeep_match_their_schema(store, tmp_path):
    with store.writer(max_rows=1) as writer:
        for _ in range(4):
            writer.write_episode(steps(1))
    store.add_evals([{"episode_return": 1}], name="a")
    (tmp_path / "metrics.csv").write_text("name,value\nloss,1\n")
    expstore.import_data(tmp_path / "metrics.csv", store)
    store.describe(fps=30)
    store.tag(1, success=True)
    store.snapshot("before")
    store.drop_snapshot("before")
    store.delete(pl.col("episode") == 0)
    Path(store.files()[0]).write_bytes(b"")
    store.repair()
    store.compact()
    store.vacuum(0)
    entries = [validate(path.read_text(), "entry") for path in Path(store.uri).glob("_log/*")]
    operations = SCHEMAS["entry.schema.json"]["properties"]["operation"]["enum"]
    assert {entry["operation"] for entry in entries} == set(operations) - {"checkpoint"}


def test_tables_have_the_columns_in_the_spec(root):
    for heading, pattern in (("Steps", "steps/*.parquet"), ("Episodes", "episodes/*")):
        expected = spec_table(heading)
        assert len(expected) >= 4
        for path in root.glob(pattern):
            types = {field.name: str(field.type) for field in pq.read_schema(path)}
            assert {name: types[name] for name in expected} == expected
            assert heading == "Steps" or types.keys() - expected.keys() <= {"format"}


def test_evals_and_runs_are_as_in_the_spec(root):
    for heading, pattern in (("Evals", "evals/*"), ("Runs", "runs/%41%20b/*.parquet")):
        expected = spec_table(heading) | (spec_table("Episodes") if heading == "Evals" else {})
        schema = pq.read_schema(next(root.glob(pattern)))
        assert {field.name: str(field.type) for field in schema} == expected
    state = validate(max(root.glob("runs/*/*.json")).read_text(), "run")
    assert (state["counters"], state["best_score"]) == ({"steps": 1}, "Infinity")
    weights = safetensors.numpy.load_file(root / state["weights"]["latest"][0]["path"])
    assert (weights["w"] == PIXELS).all()


def test_the_state_of_an_imported_run_matches_its_schema(tmp_path):
    with expstore.open(tmp_path / "source", "a").run("r") as run:
        run.log({"loss": 1})
    expstore.import_data(tmp_path / "source", tmp_path / "copy")
    assert "copied_state" in validate(max(tmp_path.glob("copy/runs/r/*.json")).read_text(), "run")


def test_a_parquet_shard_is_plain_parquet(root):
    path = next(root.glob("steps/*.parquet"))
    footer = validate(pq.read_metadata(path).metadata[b"expstore"], "footer")
    assert {"path": ["pixels"], "dtype": "uint8", "shape": [2, 3]} in footer["columns"]
    schema = pq.read_schema(path)
    assert (schema.field("obs").type, schema.field("pixels").type) == (
        pa.list_(pa.float32(), 2),
        pa.binary(6),
    )
    assert schema.field("final_obs").type == pa.list_(pa.float32())
    obs = pq.read_metadata(path).row_group(0).column(2)
    assert (obs.compression, "BYTE_STREAM_SPLIT" in obs.encodings, obs.statistics) == (
        "ZSTD",
        True,
        None,
    )

    last = ([4, -4], [5, -5], PIXELS[4].tobytes())
    assert pl.read_parquet(path).select("obs", "final_obs", "pixels").row(4) == last


@pytest.mark.slow
def test_duckdb_reads_shards_and_metrics(root):
    import duckdb

    shard = next(root.glob("steps/*.parquet"))
    last = duckdb.sql(f"SELECT obs, final_obs, pixels FROM '{shard}' WHERE t = 4")
    assert last.fetchall() == [([4, -4], [5, -5], PIXELS[4].tobytes())]
    state = json.loads(max(root.glob("runs/*/*.json")).read_text())
    metrics = root / state["metrics"][0]["path"]
    assert duckdb.sql(f"SELECT count(*) FROM '{metrics}'").fetchall() == [(2,)]


def test_an_indexed_shard_and_its_record_are_as_the_schemas_say(tmp_path):
    store = expstore.open(tmp_path, "a")
    with store.writer() as writer:
        writer.write(vectors(1000))
    [record] = validate((tmp_path / "_log/000000000002.json").read_text(), "entry")["steps"]
    path = tmp_path / record["path"]
    footer = path.read_bytes()[-record["footer"]["bytes"] :]
    assert hashlib.sha256(footer).hexdigest() == record["footer"]["sha256"]
    [group] = validate(pq.read_metadata(path).metadata[b"expstore.index"], "index")
    assert group.keys() == {"episodes", "crc32", "seams"}


def test_a_jsonl_shard_is_strict_json(root):
    path = next(root.glob("steps/*.jsonl"))
    lines = [validate(line, "step") for line in path.read_text().splitlines()]
    assert [line["odd"] for line in lines] == [
        "NaN",
        "NaN:ffc00000",
        "Infinity",
        -0.0,
        float(np.float32(0.1)),
    ]
    assert [line.get("final_obs") for line in lines] == [None] * 4 + [[5, -5]]
    for name, expected in (("pixels", PIXELS[4].tobytes()), ("action", np.int64(1).tobytes())):
        assert pa.decompress(base64.b64decode(lines[4][name]), len(expected), "zstd") == expected


VIDEOS = ("obs/wrist", "obs/grey")


def write_cells(root, format, **options):
    """Two streams of 30 steps in turns, with flushes that fall inside their episodes."""
    store = expstore.open(root, "a")
    with store.writer(format=format, **format_2.OPTIONS, **options) as writer:
        for number in range(30):
            writer.write(format_2.steps_with_cells([number, 100 + number]), stream=[0, 1])
            if number in (2, 15, 22):
                writer.flush()
    return store


@pytest.mark.slow
def test_entries_footers_and_lines_with_cells_match_their_schemas(tmp_path):
    store = expstore.open(tmp_path, "a")
    with store.writer() as writer:
        writer.write({"reward": [1.0]})
    plain_entries = store.version + 1
    for format in ("parquet", "jsonl"):
        write_cells(tmp_path, format)
    item = gym.spaces.Discrete(2)
    space = gym.spaces.Tuple([gym.spaces.Sequence(item), gym.spaces.Graph(item, None)])
    expstore.collect(lambda: Sampling(space), store, episodes=1, keep_steps=False)
    while store.version < 32:
        store.snapshot(f"v{store.version}")

    entries = [validate(path.read_text(), "entry") for path in sorted(tmp_path.glob("_log/*"))]
    formats = [(entry["min_reader"], entry["min_writer"]) for entry in entries]
    assert formats[: plain_entries + 1] == [(1, 1)] * plain_entries + [(2, 2)]
    checkpoint = validate(next(tmp_path.glob("_checkpoints/*-*.json")).read_text(), "entry")
    assert (checkpoint["min_reader"], checkpoint["min_writer"]) == (2, 2)
    wrist = {"name": "h264", "crf": 24, "gop": 4}
    for column in (
        {"path": ["obs", "wrist"], "dtype": "uint8", "shape": [21, 27, 3], "codec": wrist},
        {"path": ["obs", "entities"], "dtype": "float32", "shape": [None, 2]},
        {"path": ["blob"], "dtype": "bytes", "shape": []},
    ):
        assert column in checkpoint["columns"]

    footers = []
    for shard in by_the_spec.columns_and_shards(tmp_path)[1]:
        path = tmp_path / shard["path"]
        if shard["format"] == "parquet":
            footers.append(validate(pq.read_metadata(path).metadata[b"expstore"], "footer"))
        else:
            assert all(validate(line, "step") for line in path.read_text().splitlines())
    assert [footer["format"] for footer in footers] == [1, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "column",
    [
        {"dtype": "int32", "shape": [2, None]},
        {"dtype": "string", "shape": [None]},
        {"dtype": "bytes", "shape": [2]},
        {"dtype": "float32", "shape": [4, 4], "codec": {"name": "png"}},
        {"dtype": "uint8", "shape": [None, 4], "codec": {"name": "png"}},
        {"dtype": "uint8", "shape": [4, 4], "codec": {"name": "gif"}},
        {"dtype": "uint8", "shape": [4, 4], "codec": {"name": "h264", "crf": 52, "gop": 2}},
    ],
)
def test_the_schema_and_the_reader_refuse_the_same_columns(tmp_path, column):
    expstore.open(tmp_path, "a")
    first = json.loads((tmp_path / "_log/000000000000.json").read_text())
    del first["sha256"]
    entry = first | {"operation": "define", "columns": [{"path": ["x"], **column}], "envs": {}}
    (tmp_path / "_log/000000000001.json").write_text(json.dumps(entry))
    [error] = validator_of("entry").iter_errors(entry)
    assert error.absolute_path[0] == "columns"
    with pytest.raises(expstore.errors.DamageError, match="000000000001"):
        expstore.open(tmp_path)


def test_cells_have_the_arrow_types_in_the_spec(tmp_path):
    schema = pq.read_schema(write_cells(tmp_path, "parquet").files()[0])
    assert schema.field("tokens").type == pa.list_(pa.int32())
    for root in ("obs", "final_obs"):
        assert schema.field(f"{root}/entities").type == pa.list_(pa.list_(pa.float32(), 2))
    binary = ["blob", "top", "depth", *VIDEOS, "final_obs/wrist"]
    assert {schema.field(name).type for name in binary} == {pa.binary()}


def assert_follows_the_rules_of_key_frames(root):
    """Returns how many steps had a final though their episodes went on without a jump."""
    columns, _ = by_the_spec.columns_and_shards(root)
    groups = list(by_the_spec.groups_of_rows(root))
    steps = {(row["episode"], row["t"]): row for rows in groups for row in rows}
    for name in VIDEOS:
        is_key = functools.partial(by_the_spec.is_key_frame, columns[name])
        continued = seamless = 0
        for rows in groups:
            for before, row in zip([None, *rows], rows, strict=False):
                if not is_key(row[name]):
                    continued += 1
                    assert (before["episode"], before["t"] + 1) == (row["episode"], row["t"])
                    assert f"final_{name}" not in before
        for (episode, t), row in steps.items():
            final = row.get(f"final_{name}")
            jumps = row["reward"] % 10 == 5
            assert is_key(final) if final else not (jumps or row["terminated"])
            if final and not row["terminated"]:
                following = steps[episode, t + 1][name]
                assert is_key(following)
                assert (following != final) == jumps
                seamless += not jumps
        assert continued >= len(steps) / 3
    return seamless


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_row_groups")
def test_key_frames_are_where_the_spec_says_also_after_compaction(tmp_path, format):
    def packets():
        rows = (row for rows in by_the_spec.groups_of_rows(tmp_path) for row in rows)
        return [[row[name] for name in ("reward", "top", "depth", *VIDEOS)] for row in rows]

    store = write_cells(tmp_path, format, max_rows=11)
    assert assert_follows_the_rules_of_key_frames(tmp_path) >= 4
    before = packets()
    assert store.compact(max_rows=25).shards_added > 1
    assert_follows_the_rules_of_key_frames(tmp_path)
    assert packets() == before
    assert len(list(by_the_spec.groups_of_rows(tmp_path))) > 2 * len(store.files())


@pytest.mark.slow
def test_a_reader_that_follows_the_spec_gets_what_was_written(tmp_path, format):
    ours = write_cells(tmp_path, format).read()
    row_of = {reward: row for row, reward in enumerate(ours["reward"])}
    columns, _ = by_the_spec.columns_and_shards(tmp_path)
    for rows in by_the_spec.groups_of_rows(tmp_path):
        for position, row in enumerate(rows):
            written = flat(format_2.steps_with_cells([int(row["reward"])]))
            our_row = row_of.pop(row["reward"])
            assert row["blob"] == written["blob"][0]
            for name in ("tokens", "obs/entities"):
                assert row[name] == written[name][0].tolist()
            for name in (name for name in row if "codec" in columns.get(name, ())):
                picture = by_the_spec.picture_at(rows, position, name, columns[name])
                read_as = name.replace("final_", "next_")
                tolerance = format_2.TOLERANCES[read_as]
                assert mean_errors([picture], written[read_as]) <= tolerance, name
                # Only JPEG goes through another library here.
                error = mean_errors([picture], [flat(ours)[read_as][our_row]])
                assert error <= (tolerance if name == "top" else 0), name
    assert not row_of


def test_video_has_the_padding_and_the_colours_in_the_spec(tmp_path):
    import av

    write_cells(tmp_path, "parquet")
    row = next(by_the_spec.groups_of_rows(tmp_path))[0]
    bt601, limited, full = 6, 1, 2
    for name, decoder, expected in (
        ("obs/wrist", "h264", (22, 28, bt601, limited)),
        ("obs/grey", "libdav1d", (64, 64, bt601, full)),
    ):
        context = av.CodecContext.create(decoder, "r")
        [frame] = context.decode(av.Packet(row[name])) + context.decode(None)
        assert frame.format.name == "yuv420p"
        assert (frame.height, frame.width, frame.colorspace, frame.color_range) == expected


def test_a_compressed_variable_length_array_is_its_bytes(tmp_path):
    path = Path(write_cells(tmp_path, "jsonl", compress=["tokens", "blob", "top"]).files()[0])
    assert by_the_spec.columns_and_shards(tmp_path)[1][0]["compressed"] == ["tokens"]
    line = json.loads(path.read_text().splitlines()[2])
    assert pa.decompress(base64.b64decode(line["tokens"]), 8, "zstd") == np.int32([2, 3]).tobytes()


@pytest.mark.usefixtures("tiny_row_groups")
def test_seams_have_the_digests_of_cells_that_the_spec_gives(tmp_path):
    def digest(cell):
        data = cell if isinstance(cell, bytes) else np.float32(cell).tobytes()
        return hashlib.sha256(len(data).to_bytes(8, "little") + data).digest()[:8]

    path = Path(write_cells(tmp_path, "parquet").files()[1])
    file = pq.ParquetFile(path)
    parts = [name for name in file.schema_arrow.names if name.startswith("obs/")]
    digest_count = 0
    for number, group in enumerate(json.loads(file.metadata.metadata[b"expstore.index"])):
        rows = file.read_row_group(number).to_pylist()
        start, size, *_ = group["seams"]
        frame = pa.BufferReader(path.read_bytes()[start : start + size])
        seams = pa.CompressedInputStream(frame, "zstd").read()
        expected = [
            digest(row[column])
            for part in parts
            for column, wanted in ((part, 4), (f"final_{part}", 8))
            for row, mark in zip(rows, seams, strict=False)
            if mark & wanted
        ]
        assert seams[len(rows) :] == b"".join(expected)
        digest_count += len(expected)
    assert digest_count >= 12


@pytest.mark.parametrize("reader", ["polars", pytest.param("duckdb", marks=pytest.mark.slow)])
def test_other_programs_open_shards_with_cells(tmp_path, format, reader):
    store = write_cells(tmp_path, format)
    names = ["reward", "tokens", "obs/entities", "blob", "obs/wrist"]
    expected = store.steps().select(names).sort("reward").collect().rows()
    rows = []
    for path in store.files():
        if reader == "duckdb":
            import duckdb

            rows += duckdb.sql(f"FROM '{path}'").select(*(f'"{n}"' for n in names)).fetchall()
        else:
            read = pl.read_parquet if format == "parquet" else pl.read_ndjson
            rows += read(path).select(names).rows()
    if format == "jsonl":
        rows = [(*row[:3], *map(base64.b64decode, row[3:])) for row in rows]
    assert sorted(rows) == expected
    assert sorted(row[1] for row in rows) == sorted(listed(store.read(), "tokens"))


def test_the_limits_of_cells_are_those_in_the_spec():
    text = (ROOT / "schemas/README.md").read_text()
    assert f"a cell of bytes | {limits.MAX_CELL_BYTES // 2**20} MiB |" in text
    assert f"| a clip | {limits.MAX_CLIP_PACKETS:,} packets |" in text
