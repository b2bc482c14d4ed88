"""Text tables that are easy to misread give the right values, or a message that names the cause."""

import warnings

import numpy as np
import polars as pl
import pytest

import expstore
from expstore.errors import ExpstoreError, SourceError
from tests.support.sources import episode_rows, imported, says, write_lines


@pytest.fixture
def table(tmp_path):
    return lambda *lines, **options: imported(write_lines(tmp_path / "t.csv", *lines), **options)


def contents(store):
    episodes = episode_rows(store, "partial_return")
    evals = store.evals().select("name", "episode_return").collect().rows()
    steps = store.read("reward")["reward"].tolist() if len(store) else []
    return episodes, evals, steps


@pytest.mark.parametrize(
    "whole",
    [
        "episode_length,episode_return\n10,100.5\n20,1250.5\n30,7\n",
        "task,score\na,100.5\nb,1250.5\nc,7\n",
        "obs,done,reward\n1,1,100.5\n2,0,1\n3,1,1250.5\n4,1,7\n",
        "t,l,r\n1,10,100.5\n2,20,1250.5\n3,30,7\n",
    ],
    ids=["episodes", "scores", "steps", "monitor"],
)
def test_a_file_that_was_cut_in_a_number_is_right_once_it_has_grown(store, tmp_path, whole):
    path = tmp_path / "live.csv"
    start = whole.index("1250.5")
    with warnings.catch_warnings(action="ignore", category=expstore.ExpstoreWarning):
        for end in (start, start + 2, start + 6, len(whole) - 1, len(whole)):
            path.write_text(whole[:end])
            result = expstore.import_data(path, store)
            assert says(result, "no line ending") == (end != len(whole))
    assert contents(store) == contents(imported(path)[0])
    assert "1250.5" in repr(contents(store))


def test_a_last_row_that_was_whole_keeps_its_episode(store, tmp_path):
    path = tmp_path / "live.csv"
    path.write_text("episode_length,episode_return\n10,1")
    expstore.import_data(path, store)
    [first] = store.episodes().collect()["episode"]
    path.write_text(path.read_text() + "\n20,2")
    assert expstore.import_data(path, store).episodes == 1
    assert store.episodes().collect()["episode"][0] == first


def test_a_metric_that_was_cut_is_added_again_with_a_note(store, tmp_path):
    for last in ("12", "1250.5\n"):
        (tmp_path / "m.csv").write_text(f"name,step,value\nloss,1,5\nloss,2,{last}")
        result = expstore.import_data(tmp_path / "m.csv", store)
    assert store.metrics().collect()["value"].to_list() == [5, 12, 1250.5]
    assert says(result, "'loss' at step 2 cut short")


@pytest.mark.parametrize(
    "summaries", [["Total,4,6,"], ["TOTAL:,4,6,1"], ["Mean,2,3,1", "Std,1,1,0"], ["average,2,3,"]]
)
def test_rows_that_sum_up_episodes_are_skipped(table, summaries):
    lines = ("policy,episode_return,episode_length,seed", "a,1,2,1", "b,3,4,1", *summaries)
    with pytest.warns(expstore.ExpstoreWarning, match="sums up the other rows"):
        store, _ = table(*lines)
    assert episode_rows(store, "policy") == [(2, "done", "a"), (4, "done", "b")]


def test_a_total_under_steps_leaves_its_column_numbers(table):
    with pytest.warns(expstore.ExpstoreWarning, match="line 4: skipped, as it sums up"):
        store, _ = table("obs,reward,done", "1,1,0", "2,2,1", "Sum,3,1")
    assert store.read()["obs"].tolist() == [1, 2]


@pytest.mark.parametrize("labels", [["max", "sum", "mean"], ["total", "part", "total"], ["total"]])
def test_a_setting_that_sounds_like_a_summary_stays(table, labels):
    store, _ = table("pooling,score", *(f"{label},1" for label in labels))
    assert store.evals().collect()["pooling"].to_list() == labels


@pytest.mark.parametrize(
    ("vector", "number", "flag"),
    [
        ("tensor([0.5, 1.0])", "tensor(2.5)", "tensor(True)"),
        ("tensor([0.5000, 1.], device='cuda:0')", "tensor([2.5], grad_fn=<A>)", "tensor([True])"),
        (
            "Array([0.5, 1. ], dtype=float32)",
            "Array(2.5, dtype=float32, weak_type=True)",
            "[ True]",
        ),
        ("tf.Tensor([0.5 1. ], shape=(2,), dtype=float32)", "np.float32(2.5e+00)", "np.True_"),
        ("[tensor(0.5000), tensor(1., device='cpu')]", "array(2.5)", "1"),
        ("(np.float64(0.5), np.int64(1))", "2.5", "1"),
    ],
)
def test_printed_tensors_are_their_values(table, vector, number, flag):
    steps = table("obs,reward,terminated", f'"{vector}","{number}","{flag}"')[0].read()
    found = [steps[name].tolist() for name in ("obs", "reward", "terminated")]
    assert found == [[[0.5, 1.0]], [2.5], [True]]


def test_a_tensor_that_was_abridged_is_refused(table):
    with pytest.raises(SourceError, match="in place of some of its values"):
        table("obs,reward", '"tensor([0., 1.,  ..., 8., 9.])",1')


def test_arrays_without_quotes(table):
    lines = ("episode,steps,action,reward,done", "0,1,[-30.0, 0.5],1,False", "0,2,[15, 1],2,True")
    with pytest.warns(expstore.ExpstoreWarning, match="line 4: skipped, as it has 7 fields"):
        steps = table(*lines, "1,1,[1, 2],3,4,True")[0].read()
    assert steps["action"].tolist() == [[-30, 0.5], [15, 1]]
    assert steps["reward"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("build", ["1.10", "1.1"], ["1.10", "1.1"]),
        ("python", ["3.9", "3.10"], ["3.9", "3.10"]),
        ("gamma", ["0.90", "0.99"], [0.9, 0.99]),
        ("version", ["1.0", "1.1"], [1.0, 1.1]),
    ],
)
def test_versions_are_not_numbers(table, name, cells, expected):
    store, _ = table(f"score,{name}", f"1.10,{cells[0]}", f"1.1,{cells[1]}")
    assert store.evals().collect()[name].to_list() == expected


def test_a_blank_reward_is_counted(table, tmp_path):
    assert says(table("obs,reward,done", "1,,0", "2,1.0,1")[1], "1 step has a blank reward")
    path = write_lines(tmp_path / "s.jsonl", {"obs": 1}, {"obs": 2, "reward": 1})
    assert says(imported(path)[1], "1 step has a blank reward")


def test_camel_case_finds_our_names_and_leaves_the_others(table):
    header = "State0,State1,NextState0,NextState1,IsDone,PoleAngle"
    store, _ = table(header, "0,0,1,1,False,5", "1,1,2,3,True,6")
    assert store.read()["next_obs"].tolist() == [[1, 1], [2, 3]]
    assert episode_rows(store) == [(2, "done")]
    assert "poleangle" in store.schema
    assert episode_rows(table("EpisodeReturn,EpisodeLength", "1,2")[0]) == [(2, "done")]


@pytest.mark.parametrize(
    "lines",
    [
        ["-21.0,792,63.4", "-20.0,819,96.5"],
        ['#{"t_start": 1.5}', "-21.0,792,63.4", "-20.0,819,96.5"],
        ['# {"t_start": 1.5, "env_id": "Pong"}', "r,l,t-21.0,792,63.4", "-20.0,819,96.5"],
        ['#{"t_start": 1.5}', "r,l,t,won-21.0,792,63.4,False", "-20.0,819,96.5,True"],
    ],
)
def test_a_monitor_whose_header_is_missing_or_glued_to_a_row(tmp_path, lines):
    store, _ = imported(write_lines(tmp_path / "0.monitor.csv", *lines))
    assert episode_rows(store, "episode_return") == [(792, "done", -21), (819, "done", -20)]


@pytest.mark.parametrize("choice", [None, "steps", "metrics"])
@pytest.mark.parametrize("row", ["0.5,1,True", "Pong;21,5", '"[1, 2]",1e-3', "3.5"])
def test_a_missing_header_is_named(table, row, choice):
    with pytest.raises(SourceError, match="it has no header"):
        table(row, row, table=choice)


@pytest.mark.parametrize("width", [1000, pytest.param(4 * 84 * 84, marks=pytest.mark.slow)])
def test_a_column_for_each_pixel(table, width):
    frames = np.random.default_rng(0).integers(256, size=(3, width))
    header = ",".join(f"obs_{at}" for at in range(width))
    store, _ = table(f"{header},done", *(",".join(map(str, [*frame, 0])) for frame in frames))
    np.testing.assert_array_equal(store.read()["obs"], frames)


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ("obs,x7", {}, "same name: 'x7'"),
        ("obs_0,obs_2", {}, "with a gap, at 1"),
        ("a,b", {}, "are not those of steps"),
        ("score,b", {"table": "episodes"}, "no episode_length"),
        ("score,b", {"table": "steps"}, "no obs, action or reward"),
        ("obs,gain", {"rename": {"gian": "reward"}}, "did you mean 'gain'"),
        ("obs,b", {"rename": {"b": "x7"}}, "mapped to the same name: 'x7'"),
    ],
)
def test_an_error_about_a_wide_table_is_short(table, extra, options, message):
    header = ",".join(f"x{2 * at + 1}" for at in range(500))
    with pytest.raises(SourceError, match=message) as caught:
        table(f"{header},{extra}", ",".join(["1"] * 502), **options)
    assert len(str(caught.value)) < 500


def test_our_own_csv_comes_back_with_any_text_in_its_tags(store, tmp_path):
    tags = {"bell": "a\ab", "build": "1.10", "printed": "tensor(1)"}
    with store.writer(tags=tags) as writer:
        writer.write({"reward": [1.0], "terminated": [True]})
    expstore.export_data(store, tmp_path / "e.csv", format="csv")
    copy, _ = imported(tmp_path / "e.csv")
    assert copy.episodes().select(*tags).collect().to_dicts() == [tags]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"obs": 2**70}, "does not fit 64 bits"),
        ({"obs_0": 1, "obs_1": 2**70}, "'obs_1' has integers"),
        ({"obs_0": 1, "obs_1": 2**200}, "'obs_1' has integers"),
        ({"name": "a", "value": 1, "step": 2**70}, "line 1: the step .* does not fit 64 bits"),
        ({"name": "a", "value": 10**400}, "line 1: int too large"),
        ({"training_iteration": 2**70}, "line 1: the step .* does not fit 64 bits"),
    ],
)
def test_a_huge_integer_is_refused_by_name(tmp_path, record, message):
    with pytest.raises(ExpstoreError, match=message):
        imported(write_lines(tmp_path / "t.jsonl", record))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["```json", {"Pong": [1, 2]}, "```"], "JSON with other text above it"),
        ([{"Pong": ["n/a", 2]}], "expected a number, received 'n/a'"),
        ([{"t_start": "noon"}, {"r": 1, "l": 2, "t": 3}], "'t_start' is 'noon'"),
        ([{"t_start": 1.6e12}, {"r": 1, "l": 2, "t": 3}], "no number of seconds since 1970"),
        ([{"t_start": 1.6e9}, {"r": "1", "l": "2", "t": "3"}], "line 2.*lacks a number"),
    ],
)
def test_json_that_was_edited_names_its_fault(table, lines, message):
    with pytest.raises(ExpstoreError, match=message):
        table(*lines, strict=True)


def test_a_spreadsheets_number_for_a_date_is_noted(table):
    assert says(table("score,started_at", "1,45365.4")[1], "'started_at' was taken as seconds")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sound",
    [
        'obs0,obs1,act,reward,done\n1,2,[1, 2],"tensor(0.5)",0\n3,4,[3, 4],1,1\nTotal,6,,1.5,\n',
        '"Step","a - x","a - x__MIN","b - _step"\n"0","0.5","0.25",""\n"1","","","3"\n',
        '{"_step": 0, "_timestamp": 1700000000, "a": {"b": [1, 2]}}\n{"_step": 1, "run": 2}\n',
        '#{"t_start": 1.5}\nr,l,t-21.0,792,63.4\n-20.0,819,96.5\n',
        "episode,timestep,reward,ver\n12,1600,-2.5,1.10\n25,3200,1,1.1\n",
    ],
    ids=["steps", "chart", "history", "monitor", "returns"],
)
def test_a_mangled_table_is_imported_or_refused_in_our_words(tmp_path, sound):
    generator = np.random.default_rng(0)
    insertions = [*',;"[]()\n -.09e_/', "nan", "inf", "9" * 30, "Total", "null", ""]
    refusals = []
    for _ in range(40):
        text = sound
        for at in generator.integers(len(sound), size=2):
            text = text[:at] + generator.choice(insertions) + text[at + generator.integers(3) :]
        (tmp_path / "t.csv").write_text(text)
        try:
            with warnings.catch_warnings(action="ignore", category=expstore.ExpstoreWarning):
                imported(tmp_path / "t.csv")
        except ExpstoreError as error:
            refusals.append(error)
    assert len(refusals) < 40
    accidents = (TypeError, KeyError, IndexError, AttributeError)
    assert not [error for error in refusals if type(error.__cause__) in accidents]


@pytest.mark.parametrize(("dtype", "name"), [(pl.Int16, "int16"), (pl.Float32, "float32")])
def test_the_hint_for_a_list_has_the_files_dtype(tmp_path, dtype, name):
    tokens = pl.Series([[1, 2], [3]]).cast(pl.List(dtype))
    pl.DataFrame({"tokens": tokens, "obs": [1, 2]}).write_parquet(tmp_path / "t.parquet")
    assert says(imported(tmp_path / "t.parquet")[1], f"--dtype 'tokens={name}[*]'")
