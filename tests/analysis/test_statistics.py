import datetime
import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import expstore
from expstore.errors import ArgumentError
from tests.support.sources import SAMPLES

SCORES = SAMPLES / "scores"
COLUMNS = {"score": "score", "task": "task", "run": "run"}


def table(tasks, **labels):
    return pl.DataFrame(
        {"task": task, "run": run, "score": float(score), **labels}
        for task, runs in enumerate(tasks)
        for run, score in enumerate(runs)
    )


def random_tasks(seed, counts=(3, 5, 8, 4, 6)):
    rng = np.random.default_rng(seed)
    return [rng.lognormal(task / 4 - 1, size=count).round(1) for task, count in enumerate(counts)]


def metrics(tasks):
    pooled = np.sort(np.concatenate(tasks))
    means = [runs.mean() for runs in tasks]
    middle = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
    return [np.mean(means), np.median(means), middle.mean(), np.maximum(1 - pooled, 0).mean()]


def assert_matches_a_plain_bootstrap(result, statistic, *groups):
    rng = np.random.default_rng(1)
    samples = [
        statistic(*([rng.choice(runs, len(runs)) for runs in tasks] for tasks in groups))
        for _ in range(3000)
    ]
    np.testing.assert_allclose(result["value"], statistic(*groups))
    # Each end must lie at about its percentile, allowing for statistics that take few values.
    for end, share in (("low", 0.025), ("high", 0.975)):
        assert ((samples < result[end].to_numpy() - 1e-9).mean(0) < share + 0.012).all()
        assert ((samples <= result[end].to_numpy() + 1e-9).mean(0) > share - 0.012).all()


@pytest.mark.slow
def test_aggregates_match_plain_numpy_with_uneven_runs():
    tasks = random_tasks(0)
    result = expstore.aggregate(table(tasks), **COLUMNS, reps=20_000)
    assert result.columns == ["metric", "value", "low", "high"]
    assert result["metric"].to_list() == ["mean", "median", "iqm", "optimality_gap"]
    assert_matches_a_plain_bootstrap(result, metrics, tasks)


@pytest.mark.slow
def test_profiles_match_plain_numpy():
    tasks = random_tasks(1)
    levels = [0, 0.5, 1, 2]
    result = expstore.performance_profile(table(tasks), **COLUMNS, thresholds=levels, reps=20_000)
    assert_matches_a_plain_bootstrap(
        result,
        lambda tasks: np.mean([(runs[:, None] > levels).mean(0) for runs in tasks], 0),
        tasks,
    )
    default = expstore.performance_profile(table(tasks), **COLUMNS)
    assert default["value"].is_sorted(descending=True)
    assert (default["threshold"][-1], default["value"][-1]) == (np.concatenate(tasks).max(), 0)


@pytest.mark.slow
def test_the_probability_of_improvement_matches_plain_numpy():
    def chance(ours, theirs):
        pairs = zip(ours, theirs, strict=True)
        return np.mean([(a[:, None] > b).mean() + (a[:, None] == b).mean() / 2 for a, b in pairs])

    a, b = random_tasks(2), random_tasks(3, (4, 4, 2, 7, 5))
    frame = pl.concat([table(b, method="b"), table(a, method="a")])
    result = expstore.probability_of_improvement(frame, **COLUMNS, by="method", reps=20_000)
    assert result.select("method", "over").rows() == [("a", "b"), ("b", "a")]
    assert_matches_a_plain_bootstrap(result, lambda a, b: [chance(a, b), chance(b, a)], a, b)


def test_a_result_depends_on_the_seed_and_not_on_order_episodes_or_other_groups():
    alone = table(random_tasks(0), method="a", size=1)
    episodes = pl.concat([alone.with_columns(pl.col("score") + shift) for shift in (-1, 1)])
    both = pl.concat([table(random_tasks(1), method="b", size=1), episodes]).sample(
        fraction=1, shuffle=True, seed=0
    )
    expected, other, together = (
        expstore.aggregate(frame, **COLUMNS, by=["method", "size"], seed=seed)
        for frame, seed in ((alone, 0), (alone, 1), (both.lazy(), 0))
    )
    assert_frame_equal(together.filter(method="a"), expected)
    assert (other["low"] != expected["low"]).any()


def test_scores_are_normalised_by_a_dict_or_a_frame():
    frame = table([[10, 30], [-1, -3]])
    ranges = {0: (10, 20), 1: (0, -4)}
    for reference in (
        ranges,
        pl.DataFrame([(t, *pair) for t, pair in ranges.items()], orient="row"),
    ):
        result = expstore.aggregate(frame, **COLUMNS, reference=reference)
        assert result["value"].to_list() == metrics([np.array([0, 2]), np.array([0.25, 0.75])])


def test_one_run_of_each_task_has_no_interval_and_says_so():
    with pytest.warns(expstore.ExpstoreWarning, match="nothing to resample"):
        result = expstore.aggregate(table([[1], [2]]), **COLUMNS)
    assert result.row(0) == ("mean", 1.5, 1.5, 1.5)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (table([[1, np.nan]]), {}, "1 of 2 rows.*'run': 1"),
        (table([[1, np.inf]]), {}, "infinite"),
        (table([[1, 2]]).with_columns(score=None), {}, "2 of 2 rows have a missing"),
        (table([[1, 2]]).with_columns(run=None), {}, "missing"),
        (table([[1, 2]]).with_columns(score=pl.lit("x")), {}, "numeric"),
        (table([[1, 2]]).clear(), {}, "no scores"),
        (table([[1, 2]]), {"by": "method"}, "no column 'method'"),
        (table([[1, 2]]), {"by": "run"}, "different columns"),
        (table([[1, 2]], value=0), {"by": "value"}, "own column 'value'"),
        (
            pl.concat([table([[1], [2]], m=0), table([[1]], m=1)]),
            {"by": "m"},
            r"'m': 1.*task \[1\]",
        ),
        (table([[1, 2]]), {"reference": {1: (0, 1)}}, r"no scores for task \[0\]"),
        (table([[1, 2]]), {"reference": {0: (1, 1)}}, "two different numbers"),
        (table([[1, 2]]), {"reps": 0}, "reps"),
        ({"score": [1]}, {}, "Polars frame"),
    ],
)
def test_what_is_missing_or_wrong_is_reported(frame, options, message):
    with pytest.raises(expstore.ExpstoreError, match=message):
        expstore.aggregate(frame, **COLUMNS, **options)


@pytest.mark.parametrize("thresholds", [[[0, 1], [2]], [0, [1]], [[0, 1]], [], ["0"], [np.nan]])
def test_thresholds_must_be_a_list_of_numbers(thresholds):
    with pytest.raises(ArgumentError, match="thresholds must be a list of numbers"):
        expstore.performance_profile(table([[1, 2]]), **COLUMNS, thresholds=thresholds)


@pytest.mark.skipif(not SCORES.exists(), reason="needs the published scores")
def test_published_atari_aggregates_are_reproduced(store):
    games = json.loads((SCORES / "diamond/DIAMOND.json").read_text())
    rows = [
        {"game": game, "seed": seed, "episode_return": score}
        for game, scores in games.items()
        for seed, score in enumerate(scores)
    ]
    store.add_evals(rows, name="diamond")
    reference = pl.read_csv(SCORES / "atari100k-reference.csv")
    result = expstore.aggregate(
        store.evals(), score="episode_return", task="game", run="seed", reference=reference
    )
    assert result["value"].round(3).gather([0, 2]).to_list() == [1.459, 0.641]


def test_any_summary_is_strict_json():
    summary = {
        np.int64(1): [np.float32(0.5), np.bool_(True), np.uint64(2**64 - 1), np.longdouble(2)],
        "odd": np.array([[np.nan, np.inf], [-np.inf, 0]], "f2"),
        "when": (np.datetime64("2020-01-02T03:04:05.000000000"), datetime.date(2020, 1, 2)),
        "frame": pl.DataFrame({"x": [float("nan")], "y": [np.str_("é")]}),
        "complex": np.complex64(1j),
    }
    assert json.loads(expstore.to_json(summary), parse_constant=pytest.fail) == {
        "1": [0.5, True, 2**64 - 1, 2],
        "odd": [["NaN", "Infinity"], ["-Infinity", 0]],
        "when": ["2020-01-02T03:04:05.000000000", "2020-01-02"],
        "frame": [{"x": "NaN", "y": "é"}],
        "complex": "1j",
    }
