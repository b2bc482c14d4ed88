"""Tables as people save them, and the logs of monitors and of Tune."""

import json
import re
import warnings

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.convert.containers.text_tables import delimited
from expstore.errors import SourceError
from tests.support.sources import episode_rows, imported, says, write_lines

CLEAN = """episode,t,obs_0,obs_1,action,reward,terminated,truncated,note
7,0,0.5,-1.25,1,1,false,false,é
7,1,1500.5,NaN,0,2,true,false,b
8,0,0.25,2,1,0.5,false,true,c
"""
HEADER, BODY = CLEAN.split("\n", 1)


def with_vectors(form):
    body = re.sub(
        r"(?m)^(\d,\d),([^,]+),([^,]+)", lambda m: f'{m[1]},"{form % m.group(2, 3)}"', BODY
    )
    return HEADER.replace("obs_0,obs_1", "obs") + "\n" + body


SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
    "headers": HEADER.upper().replace("_", " ").replace(",", " , ") + "\n" + BODY,
    "aliases": CLEAN.replace("obs_", "state").replace("episode", "Episode ID"),
    "title": f"Rewards, by episode\nsep=,\n\n{CLEAN}",
    "empty rows": CLEAN.replace("\n", "\n,,,,,,,,\n\n"),
    "empty column": CLEAN.replace("\n", ",\n"),
    "header again": CLEAN.replace("8,0", f"{HEADER}\n8,0"),
    "flags": CLEAN.replace("true", "1.0").replace("false", "FALSE"),
    "empty NaN": CLEAN.replace("NaN", ""),
    "sorted": "\n".join([HEADER, *BODY.split()[1::-1], BODY.split()[2]]),
    "JSON vectors": with_vectors("[%s, %s]"),
    "NumPy vectors": with_vectors("[ %s\n  %s]").replace("NaN", "nan"),
    "tuples": with_vectors("(%s, %s)"),
    "a space before a quote": with_vectors("[%s,\n %s]").replace(',"', ', "'),
    "empty cells past the header's": CLEAN.replace("b\n", "b,,\n"),
}


@pytest.fixture
def table(tmp_path):
    def load(content, **options):
        path = tmp_path / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return imported(path, **options)

    return load


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The steps and the episodes that `CLEAN` gives."""
    store, _ = imported(write_lines(tmp_path_factory.mktemp("clean") / "table", CLEAN.strip()))
    assert episode_rows(store, "episode_return") == [(2, "terminated", 3), (1, "truncated", 0.5)]
    np.testing.assert_array_equal(store.read()["obs"], [[0.5, -1.25], [1500.5, np.nan], [0.25, 2]])
    return store.steps().collect(), store.episodes().collect()


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.slow), 1000])
@pytest.mark.parametrize("way", SAVED)
def test_a_saved_table_gives_what_the_clean_one_does(table, clean, way, rows, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 2 if way == "sorted" else rows)
    saved, _ = table(SAVED[way])
    assert_frame_equal(saved.steps().collect(), clean[0])
    assert_frame_equal(saved.episodes().collect(), clean[1])


@pytest.mark.parametrize("suffix", ["parquet", "ndjson", "json"])
def test_other_containers_give_the_same(clean, tmp_path, suffix):
    path = tmp_path / "other"
    frame = pl.read_csv(CLEAN.replace("NaN", "0").encode())
    getattr(frame, f"write_{suffix}")(path)
    steps = imported(path)[0].steps().collect()
    assert_frame_equal(steps.drop("obs"), clean[0].drop("obs"))
    assert steps["obs"].to_list() == [[0.5, -1.25], [1500.5, 0], [0.25, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('task,score\na,"1,234"\n', "'1,234' in line 2 may have a decimal mark.*--decimal"),
        ("task;score\na;1.234\n", "'1.234' in line 2 may have a decimal mark"),
        ("task;score\na;1.5\nb;1,5\n", "decimal points, as '1.5' in line 2, and decimal commas"),
        ("task,score\na,1\nb,high\n", "line 3: 'score' is 'high', which is not a number"),
        ("obs,done\n1,maybe\n", "line 2: 'done' is 'maybe', which is not true or false"),
        ("obs,done\n1,2\n", "'done' must be true or false, and has 2"),
        ("episode,reward\n1,2\n", "may be a step's or a whole episode's"),
        ('task,score,note\na,1,"oops\nb,2,x\n', "line 2 opens a quote"),
        ("name,value,step\nloss,1,1.5\n", "line 2: a metric's step must be a whole number"),
        ('{"obs": 1, "done": {"a": true}}', "'done' has parts"),
        ("obs,Obs\n1,2\n", "same name"),
        ("obs_0,obs_2\n1,2\n", "with a gap"),
        ("episode,obs\n4.4E+17,1\n", "rounded to floats"),
        ("task,score\né,1\n".encode("cp1252"), "not text in utf-8.*--encoding"),
    ],
)
def test_what_is_ambiguous_is_named(table, content, message):
    with pytest.raises(SourceError, match=message):
        table(content)


def test_options_settle_what_is_ambiguous(table):
    content = 'Spiel,Punkte,Extra\né,"1,234",x\n'.encode("cp1252")
    rename = {"Spiel": "task", "score": "Punkte", "extra": ""}
    for decimal, score in ((",", 1.234), (".", 1234)):
        store, _ = table(content, decimal=decimal, encoding="cp1252", rename=rename, name="mine")
        evals = store.evals().collect()
        assert evals.select("name", "env_id", "episode_return").rows() == [("mine", "é", score)]
        assert "extra" not in evals.columns
    assert len(table("episode,reward\n1,2\n1,3\n", table="steps")[0]) == 2


def test_a_torn_row_never_makes_strangers_neighbours(table):
    with pytest.warns(expstore.ExpstoreWarning, match="table, line 4: skipped, as it has 1 fields"):
        store, _ = table("obs,reward,done\n0,1,0\n1,1,0\n2\n3,1,0\n4,1,1\n")
    steps = store.read()
    assert steps["next_obs"][steps["has_next"]].tolist() == [1, 4, 4]
    assert episode_rows(store, "is_fragment") == [(2, "unfinished", None), (2, "done", True)]


def test_a_t_that_is_no_counter_is_kept_and_splits_nothing(table):
    store, result = table("t,obs\n0,1\n4,2\n8,3\n")
    assert store.read()["source_t"].tolist() == [0, 4, 8]
    assert episode_rows(store) == [(3, "unfinished")]
    assert says(result, "source_t")


def test_a_map_that_matches_nothing_is_a_mistake(table):
    with pytest.raises(SourceError, match="no column 'gian' to map"):
        table("obs,gain\n1,2\n", rename={"gian": "reward"})


@pytest.mark.parametrize(
    "content",
    [
        '{"obs": {"0": [1, null], "1": [3, 4]}, "reward": {"0": 1, "1": 2}}',
        '{"obs": [[1, null], [3, 4]], "reward": [1, 2]}',
        '{"obs": [[1, NaN], [3, 4], [5, 6]], "reward": [1, 2], "episode": 7}',
        '{"obs": [1, null], "reward": 1}\n{"obs": [3, 4], "reward": 2}',
    ],
)
def test_json_by_columns_or_by_rows(table, content):
    steps = table(content)[0].read()
    np.testing.assert_array_equal(steps["obs"], [[1, np.nan], [3, 4]])
    assert steps["reward"].tolist() == [1, 2]


@pytest.mark.parametrize("last", ["4,Fa", '4,"Fa'])
def test_a_last_row_that_is_cut_short(table, last):
    with pytest.warns(expstore.ExpstoreWarning, match="line 3: skipped"):
        assert len(table(f"obs,done\n1,False\n{last}")[0]) == 1


def test_the_plainest_synonym_wins_and_the_summary_says_so(table):
    store, result = table("score,steps,return,length,truncated\n1,2,3,4,true\n", table="episodes")
    assert episode_rows(store, "episode_return", "score") == [(4, "truncated", 3, 1)]
    assert says(result, "'return' was taken as 'episode_return', and not ['score']")


def test_scores_of_one_name_stay_apart_unless_one_has_grown(store, tmp_path):
    for folder, rows in (("a", ["A,21"]), ("b", ["B,21"]), ("a", ["A,21", "C,3", "Mean,12"])):
        with warnings.catch_warnings(action="ignore", category=expstore.ExpstoreWarning):
            expstore.import_data(
                write_lines(tmp_path / folder / "s.csv", "task,score", *rows), store
            )
    assert store.evals().select("name", "env_id").collect().rows() == [
        ("s", "A"),
        ("s", "C"),
        ("s-2", "B"),
    ]


def test_partitioned_parquet(tmp_path):
    for game in ("Pong", "Ms%20P"):
        (tmp_path / f"all/game={game}").mkdir(parents=True)
        pl.DataFrame({"score": [1]}).write_parquet(tmp_path / f"all/game={game}/x.parquet")
    evals = imported(tmp_path / "all")[0].evals().select("name", "env_id").collect()
    assert evals.rows() == [("all", "Ms P"), ("all", "Pong")]


def test_monitors_that_were_joined_beside_their_settings(tmp_path):
    lines = [
        line
        for env in "AB"
        for line in (f'#{{"t_start": 1.5, "env_id": "{env}"}}', "r,l,t", "1,2,3")
    ]
    write_lines(tmp_path / "all.csv", *lines)
    write_lines(tmp_path / "config.json", {"net": [64]})
    store, result = imported(tmp_path)
    assert episode_rows(store, "env_id") == [(2, "done", "A"), (2, "done", "B")]
    assert result.evals == 0


def test_a_table_of_episodes(table):
    store, _ = table("Episode,Reward,Length,code,won\n3,1.5,10,007,TRUE\n4,-2,20.0,12,false\n")
    rows = episode_rows(store, "episode_return", "source_episode", "code", "won")
    assert rows == [(10, "done", 1.5, 3, "007", True), (20, "done", -2, 4, "12", False)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n", "\r"])
def test_monitor_csv(table, ending):
    rows = [
        "r,l,t,is_success",
        "1.5,3,10,True",
        "26.07",
        "2,x,11,True",
        "2,4,12,False",
        "3,5,1,False",
    ]
    header = '# {"t_start": 1600000000.5, "env_id": "None"} \n'
    with pytest.warns(expstore.ExpstoreWarning) as caught:
        store, result = table(header + ending.join(rows) + ending)
    assert len(caught) == result.skipped == 2
    found = store.episodes().collect()
    assert found.select("episode_return", "info/is_success", "env_id").rows() == [
        (1.5, True, None),
        (2, False, None),
        (3, False, None),
    ]
    assert [t and t.timestamp() % 100 for t in found["ended_at"]] == [10.5, 12.5, None]


def test_the_older_monitor_json(tmp_path):
    header = {"t_start": 1.5e9, "env_id": "A-v0"}
    row = {"r": 1.0, "l": 2, "t": 3.0}
    store, _ = imported(write_lines(tmp_path / "0.monitor.json", header, row, row))
    assert episode_rows(store, "env_id") == [(2, "done", "A-v0")] * 2


@pytest.mark.parametrize(
    ("types", "expected"),
    [("tet", ["train", "eval"]), ("tttt", ["train", "train"]), ("tete", None)],
)
def test_gym_monitor(tmp_path, types, expected):
    stats = {"episode_lengths": [5, 9], "episode_rewards": [1, 2.5], "episode_types": list(types)}
    stats |= {"initial_reset_timestamp": 1.0, "timestamps": [3.0, 7.0]}
    manifest = {"stats": "", "env_info": {"env_id": "A-v0"}, "seeds": [2**64 - 1]}
    write_lines(tmp_path / "openaigym.episode_batch.0.1.stats.json", stats)
    write_lines(tmp_path / "openaigym.manifest.0.1.manifest.json", manifest)
    for source in (tmp_path, tmp_path / "openaigym.episode_batch.0.1.stats.json"):
        found = imported(source, time_limit=9)[0].episodes().collect().to_dict(as_series=False)
        assert found.get("episode_type") == expected
        assert (found["outcome"], found["seconds"]) == (["terminated", "truncated"], [2, 4])
        assert (found["env_id"][0], found["env_seed"][0]) == ("A-v0", str(2**64 - 1))


def tune_results(new_come_first, counts=(0, 2, 3, 0, 2, 1)):
    window = []
    total = 0
    evaluation = {"hist_stats": {"episode_reward": [-1, -2], "episode_lengths": [1, 1]}}
    for iteration, count in enumerate(counts, start=1):
        new = list(range(total, total + count))
        total += count
        old = sorted(window)[max(0, len(window) + count - 4) :]
        window = new + old if new_come_first else old + new
        yield {
            "training_iteration": iteration,
            "timesteps_total": 10 * iteration,
            "episodes_this_iter": count,
            "episode_reward_mean": float(np.mean(window)) if window else float("nan"),
            "hist_stats": {"episode_reward": window, "episode_lengths": [1] * len(window)},
            "info": {"loss": "null"},
            "evaluation": evaluation,
            "config": {"env": "A-v0", "lr": 0.1},
        }


@pytest.mark.parametrize("new_come_first", [True, False])
def test_tune_counts_no_episode_twice_even_as_its_file_grows(store, tmp_path, new_come_first):
    results = list(tune_results(new_come_first))
    for machine, lines in (("a", results[:3]), ("b", results[:4] + results[2:])):
        expstore.import_data(write_lines(tmp_path / machine / "trial/result.json", *lines), store)
    train = store.evals().filter(name="trial/train").collect()
    assert train["episode_return"].to_list() == list(range(8))
    assert train["step"].to_list() == [20, 20, 30, 30, 30, 50, 50, 60]
    assert len(store.evals().filter(name="trial/evaluation").collect()) == 2
    losses = store.metrics().filter(name="info/loss").collect()
    assert losses["step"].to_list() == [10, 20, 30, 40, 50, 60]
    assert losses["value"].is_nan().all()
    assert store.info()["runs"] == ["trial"]


def test_progress_csv_is_read_only_where_there_is_no_result_json(tmp_path):
    write_lines(tmp_path / "progress.csv", "training_iteration,info/loss", "1,0.5", "2,nan")
    assert imported(tmp_path)[1].metrics == 4
    write_lines(tmp_path / "result.json", json.dumps({"training_iteration": 1}))
    assert imported(tmp_path)[1].metrics == 1


def test_evaluations_that_were_rewritten_replace_and_others_get_a_new_name(store, tmp_path):
    (tmp_path / "logs").mkdir()
    for returns in ([[1, 2]], [[1, 2], [3, 4]], [[5, 6]]):
        arrays = {"results": returns, "ep_lengths": returns, "timesteps": range(len(returns))}
        np.savez(tmp_path / "logs/evaluations.npz", **arrays)
        expstore.import_data(tmp_path / "logs", store)
    evals = store.evals().collect()
    assert evals["episode_return"].to_list() == [1, 2, 3, 4, 5, 6]
    assert evals["name"].to_list() == ["logs"] * 4 + ["logs-2"] * 2
    means = store.metrics().filter(name="episode_return_mean").collect()
    assert means.select("run", "value").rows() == [("logs", 1.5), ("logs", 3.5), ("logs-2", 5.5)]


def test_json_numbers_are_exact(tmp_path, store):
    numbers = np.random.default_rng(0).integers(2**64, size=2000, dtype=np.uint64).view(float)
    numbers = np.append(numbers[np.isfinite(numbers)], [np.nan, -np.inf, -0.0, 5e-324])
    lines = (json.dumps({"obs": number, "seen": 2**63 - 1}) for number in numbers.tolist())
    (tmp_path / "steps.jsonl").write_text("\n".join(lines))
    expstore.import_data(tmp_path / "steps.jsonl", store)
    batch = store.read()
    assert batch["obs"].tobytes() == numbers.tobytes()
    assert set(batch["seen"]) == {2**63 - 1}


def test_rewards_in_quotes_are_said_to_give_no_return(tmp_path):
    path = write_lines(tmp_path / "steps.jsonl", {"obs": 1, "reward": "1.5", "terminated": True})
    store, result = imported(path)
    assert episode_rows(store, "episode_return") == [(1, "terminated", None)]
    assert says(result, "the rewards are text")


@pytest.mark.parametrize(
    ("cells", "vector"),
    [("0.5,1", [0.5, 1.0]), ("1,0.5", [1.0, 0.5]), ("true,2", [1, 2]), ("false,0.5", [0.0, 0.5])],
)
def test_a_vectors_columns_may_differ_in_type(tmp_path, store, cells, vector):
    (tmp_path / "a.csv").write_text(f"obs_0,obs_1,done\n{cells},true\n")
    expstore.import_data(tmp_path / "a.csv", store)
    assert repr(store.read()["obs"].tolist()) == repr([vector])


def test_a_vector_does_not_round_its_integers(tmp_path, store):
    (tmp_path / "a.csv").write_text(f"obs_0,obs_1,done\n0.5,{2**53 + 1},true\n")
    with pytest.raises(SourceError, match=r"'obs_1' has integers .* would round"):
        expstore.import_data(tmp_path / "a.csv", store)


SUMMARY = {"episode_return": 1.5, "episode_length": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(SUMMARY | {"terminated": "False"}), "'terminated' must be .* has 'False'"),
        (json.dumps(SUMMARY | {"truncated": np.nan}), "'truncated' must be .* has nan"),
        ("episode_return,episode_length,terminated\n1,3,2\n", "'terminated' must be .* has 2"),
        (json.dumps({"obs": 1, "terminated": "False"}), "'terminated' must be .* has 'False'"),
        (json.dumps(SUMMARY | {"started_at": 1.7e12}), "'started_at' has 1700000000000.0"),
        (json.dumps(SUMMARY | {"ended_at": "noon"}), "'ended_at' has 'noon'"),
        (json.dumps(SUMMARY | {"ended_at": [1]}), r"'ended_at' has \[1\]"),
        (f'obs,reward\n"{np.arange(2000.0)}",1\n', "line 2: 'obs' was saved with '...'"),
        (f'obs,reward\n"{np.zeros((50, 50))!r}",1\n', "'obs' was saved with '...'"),
    ],
    ids=range(9),
)
def test_a_cell_that_would_be_misread_is_refused(table, content, message):
    with pytest.raises(SourceError, match=message):
        table(content)


def test_the_flags_of_episodes_give_their_outcomes(table):
    header = "episode_return,episode_length,terminated,truncated,done\n"
    store, _ = table(header + "1,3,yes,yes,True\n1,4,0,1,True\n1,5,,no,False\n")
    expected = [(3, "terminated", True), (4, "truncated", True), (5, "done", False)]
    assert episode_rows(store, "done") == expected
    assert store.episodes().collect_schema()["done"] == pl.Boolean


def test_an_error_in_a_row_names_its_file_once(table):
    with pytest.raises(expstore.ExpstoreError, match=r"^[^:]*table, line 1: .* received 'high'"):
        table('{"task": "a", "score": "high"}')
