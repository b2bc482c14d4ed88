"""Learning curves, as loggers write them and dashboards export them."""

import csv
import json

import polars as pl
import pytest

import expstore
from expstore.convert.containers.text_tables import delimited
from expstore.errors import SourceError
from tests.support.sources import FIELD, imported, says, write_lines

TABLES = FIELD / "tables"
CHART = [
    '"Step","a - b - Loss","a - b - Loss__MIN","a - b - Loss__MAX",'
    '"Group: ppo, v2 - eval/return","Group: ppo, v2 - eval/return__MIN",'
    '"Group: ppo, v2 - eval/return__MAX"',
    '"0","0.5","0.5","0.5","","",""',
    '"10","","","","2","1","3"',
]


def metrics(store, *columns):
    return store.metrics().select(columns or ("run", "name", "step", "value")).collect().rows()


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        (
            "ppo/progress.csv",
            ["time/fps,time/total_timesteps,train/Loss,algo", '9,64,,"a"', '8,128,0.5,"a"'],
            [
                ("ppo", "time/fps", 64, 9),
                ("ppo", "time/fps", 128, 8),
                ("ppo", "train/Loss", 128, 0.5),
            ],
        ),
        (
            "ppo/progress.json",
            [{"time/total_timesteps": 64, "reward": 1}, {"time/total_timesteps": 128, "a": 2}],
            [("ppo", "reward", 64, 1), ("ppo", "a", 128, 2)],
        ),
        (
            "vpg/progress.txt",
            ["Epoch\tAverageEpRet\tTotalEnvInteracts\tTime", "0\t21.5\t4000\t3.5"],
            [
                ("vpg", "Epoch", 4000, 0),
                ("vpg", "AverageEpRet", 4000, 21.5),
                ("vpg", "Time", 4000, 3.5),
            ],
        ),
        (
            "version_0/metrics.csv",
            ["step,train_loss,val_loss", "49,0.5,", "49,,0.25"],
            [("version_0", "train_loss", 49, 0.5), ("version_0", "val_loss", 49, 0.25)],
        ),
        (
            "x/cleanrl.csv",
            [",global_step,charts/episodic_return", "0,500.0,12", "1,900.0,NA"],
            [("cleanrl", "charts/episodic_return", 500, 12)],
        ),
        (
            "x/wandb.csv",
            [",_step,action/mean,score,_timestamp", "0,3,0.5,7,1700000000.5"],
            [("wandb", "action/mean", 3, 0.5), ("wandb", "score", 3, 7)],
        ),
        (
            "x/wandb_export.csv",
            CHART,
            [
                ("a - b", "Loss", 0, 0.5),
                ("Group: ppo, v2", "eval/return", 10, 2),
                ("Group: ppo, v2", "eval/return__MIN", 10, 1),
                ("Group: ppo, v2", "eval/return__MAX", 10, 3),
            ],
        ),
        (
            "x/by_time.csv",
            ["Relative Time (Wall),a - _step,a - x,b - _step,b - x", "0.5,3,1,,", "1.5,,,4,2"],
            [
                ("a", "Relative Time (Wall)", 3, 0.5),
                ("a", "x", 3, 1),
                ("b", "Relative Time (Wall)", 4, 1.5),
                ("b", "x", 4, 2),
            ],
        ),
        (
            "x/seeds.csv",
            ["Run,Epoch,Accuracy", "1,0,0.5", "2,0,0.75"],
            [("seeds/1", "Accuracy", 0, 0.5), ("seeds/2", "Accuracy", 0, 0.75)],
        ),
        ("x/keys.csv", [",_step,reward", "0,5,1"], [("keys", "reward", 5, 1)]),
        ("x/long.csv", ["run,tag,step,value", "a,loss,1,2"], [("a", "loss", 1, 2)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_curve_needs_no_option(tmp_path, monkeypatch, rows, name, lines, expected):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", rows)
    store, _ = imported(write_lines(tmp_path / name, *lines))
    assert metrics(store) == expected


def test_a_history_in_json_has_its_times_arrays_and_nans(tmp_path):
    first = {"_step": 0, "_timestamp": 1.7e9, "train": {"loss": "NaN"}, "q": [1, 2.5], "env": "a"}
    second = {"_step": 1, "_timestamp": 1.7e9 + 1, "x": 2**70, "film": {"_type": "v", "size": 9}}
    store, result = imported(write_lines(tmp_path / "h.jsonl", first, second))
    found = metrics(store, "name", "value", "values")
    assert repr(found) == repr(
        [("train/loss", float("nan"), None), ("q", None, [1.0, 2.5]), ("x", 2.0**70, None)]
    )
    assert [time.timestamp() - 1.7e9 for (time,) in metrics(store, "time")] == [0, 0, 1]
    assert says(result, "no number in 'env', 'film' was left out")


def test_downloads_from_tensorboard_are_named_by_their_files(store, tmp_path):
    lines = ("Wall time,Step,Value", "1700000000.5,100,2.5")
    for name in ("run-PPO_1-tag-train_loss.csv", "run_PPO_1,tag_fps (1).csv"):
        write_lines(tmp_path / "all" / name, *lines)
        lines = (lines[0], "1700000000.5,100,3.5")
    expstore.import_data(tmp_path / "all", store)
    assert metrics(store) == [("PPO_1", "train_loss", 100, 2.5), ("PPO_1", "fps", 100, 3.5)]
    assert metrics(store, "time")[0][0].timestamp() == 1700000000.5
    later = write_lines(tmp_path / "run-PPO_1-tag-x.csv", lines[0], "1,2,3")
    assert says(expstore.import_data(later, store), "join the stored run 'PPO_1'")
    assert metrics(imported(later, name="old")[0], "run")[0] == ("old/PPO_1",)
    bare = write_lines(tmp_path / "PPO_2.csv", *lines)
    assert metrics(imported(bare)[0]) == [("PPO_2", "value", 100, 3.5)]
    assert metrics(imported(bare, name="return")[0], "name") == [("return",)]


def test_our_own_metrics_are_never_taken_for_a_summary(store, tmp_path):
    for name in ("ppo", "total"):
        with store.run(name) as run:
            run.log({"tensor(1)": 0.5}, step=1)
    expstore.export_data(store, tmp_path / "m.csv", format="csv", table="metrics")
    assert metrics(imported(tmp_path / "m.csv")[0]) == metrics(store)


def test_any_wide_table_is_taken_on_request(tmp_path):
    path = write_lines(tmp_path / "t.csv", ",Alpha,Games", "0,0.5,10", "1,1.5,20")
    with pytest.raises(SourceError, match="--table metrics"):
        imported(path)
    store, result = imported(path, table="metrics", rename={"games": ""})
    assert metrics(store) == [("t", "Alpha", 0, 0.5), ("t", "Alpha", 1, 1.5)]
    assert says(result, "the rows' numbers")
    store, _ = imported(tmp_path, table="metrics", rename={"games": "step"}, name="mine")
    assert metrics(store) == [("mine", "Alpha", 10, 0.5), ("mine", "Alpha", 20, 1.5)]
    pl.read_csv(path).drop("").write_parquet(tmp_path / "t.parquet")
    store, _ = imported(tmp_path / "t.parquet", table="metrics", rename={"games": "step"})
    assert metrics(store, "step", "value") == [(10, 0.5), (20, 1.5)]


@pytest.mark.parametrize("header", ["step,position,gain", "epoch,position,done"])
def test_what_may_be_steps_is_not_taken_for_a_curve(tmp_path, header):
    with pytest.raises(SourceError, match="--map THEIRS=OURS"):
        imported(write_lines(tmp_path / "t.csv", header, "0,1,1"))


def test_settings_beside_a_log_are_no_metrics(tmp_path):
    write_lines(tmp_path / "progress.csv", "time/total_timesteps,loss", "1,2")
    (tmp_path / "args.json").write_text(json.dumps({"total_timesteps": 9, "lr": 0.1}, indent=1))
    store, result = imported(tmp_path)
    assert metrics(store, "name") == [("loss",)]
    assert says(result, "ignored: args.json")


def test_a_row_that_is_unsound_is_skipped_by_its_line(tmp_path):
    path = write_lines(tmp_path / "t.csv", "epoch,loss", "1,1", "1.5,2", "2,oops", "3,4")
    with pytest.warns(expstore.ExpstoreWarning, match="line (3.*step 1.5|4.*'oops')") as caught:
        assert metrics(imported(path)[0], "step", "value") == [(1, 1), (3, 4)]
    assert len(caught) == 2


@pytest.mark.parametrize("step", ["epoch", "Training Iteration"])
def test_a_stray_cell_costs_no_other_value(tmp_path, monkeypatch, step):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 2)
    lines = (f"{step},loss,fps,trial_id", "1,0.5,9,007", "2,#DIV/0!,8,007", "3,2,7,007")
    with pytest.warns(expstore.ExpstoreWarning, match="line 3, one cell: skipped, as 'loss'"):
        store, _ = imported(write_lines(tmp_path / "t.csv", *lines))
    found = [row for row in metrics(store, "name", "value") if row[0] != "training_iteration"]
    assert found == [("loss", 0.5), ("fps", 9), ("fps", 8), ("loss", 2), ("fps", 7)]


def test_runs_that_follow_one_another_are_told_their_option(tmp_path):
    path = write_lines(tmp_path / "t.csv", "seed,epoch,loss", "1,0,5", "1,1,4", "2,0,3")
    assert says(imported(path)[1], "1 time the step goes back")
    store, result = imported(path, rename={"seed": "run"})
    assert metrics(store, "run", "step") == [("t/1", 0), ("t/1", 1), ("t/2", 0)]
    assert not says(result, "goes back")


@pytest.mark.parametrize("time", ["1700000000", "1700000000000", "2023-11-14T22:13:20Z"])
def test_a_download_that_was_edited(tmp_path, time):
    path = write_lines(tmp_path / "run-a-tag-b.csv", "Wall time,Step,Value,Note", f"{time},1,2,ok")
    [(name, found)] = metrics(imported(path)[0], "name", "time")
    assert (name, found.timestamp()) == ("b", 1.7e9)


def test_a_log_that_is_mapped_to_scores_gives_scores(tmp_path):
    path = write_lines(tmp_path / "progress.csv", "time/total_timesteps,eval/mean_reward", "1,2")
    assert imported(path, rename={"eval/mean_reward": "score"})[1].evals == 1


def test_a_live_log_waits_for_its_last_line(store, tmp_path):
    whole = "time/total_timesteps,loss\n1,0.5\n2,1250.5\n3,7\n"
    path = tmp_path / "progress.csv"
    path.write_text(whole[: whole.index("50.5")])
    with pytest.warns(expstore.ExpstoreWarning, match="line 3.*no line ending"):
        expstore.import_data(path, store)
    path.write_text(whole)
    expstore.import_data(path, store)
    assert store.metrics().filter(name="loss").collect()["value"].to_list() == [0.5, 1250.5, 7]


@pytest.mark.parametrize(
    ("rows", "are_returns"),
    [
        ([(12, 1600), (25, 3200), (37, 4800)], True),
        ([(0, 0), (9, 800), (20, 1600)], True),
        ([(1, 200), (2, 200), (3, 13)], True),
        ([(1, 800), (9, 1600), (1, 800), (8, 1600)], True),
        ([(12, 1600)], True),
        ([(0, 0), (0, 1), (1, 0)], False),
        ([(0, 7), (1, 7), (0, 8), (1, 8)], False),
        ([(0, 4), (0, 8), (0, 12), (1, 4)], False),
        ([(0, 0), (1, 0), (2, 0)], False),
        ([(0, 5), (1, 6), (2, 7)], False),
    ],
)
def test_logged_returns_are_told_from_steps(tmp_path, rows, are_returns):
    lines = (f"{episode},{t},{number}.5" for number, (episode, t) in enumerate(rows))
    path = write_lines(tmp_path / "log.csv", "episode,timestep,reward", *lines)
    store, result = imported(path)
    assert (result.evals, result.steps) == ((len(rows), 0) if are_returns else (0, len(rows)))
    if are_returns:
        found = store.evals().select("source_episode", "timestep", "episode_return").collect()
        assert found.rows() == [(*row, number + 0.5) for number, row in enumerate(rows)]
        assert imported(path, table="steps")[1].steps == len(rows)


@pytest.mark.slow
def test_what_stable_baselines3_logs(tmp_path):
    from stable_baselines3 import A2C
    from stable_baselines3.common.logger import configure

    model = A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    model.set_logger(configure(str(tmp_path), ["csv", "json"]))
    model.learn(100, log_interval=2)
    model.logger.close()
    with (tmp_path / "progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    steps = [int(row.pop("time/total_timesteps")) for row in rows]
    expected = {
        (name, step): float(cell)
        for step, row in zip(steps, rows, strict=True)
        for name, cell in row.items()
        if cell
    }
    assert len(expected) > 50
    assert imported(tmp_path)[1].metrics == len(expected)
    for file in ("progress.csv", "progress.json"):
        found = metrics(imported(tmp_path / file)[0], "name", "step", "value")
        assert {(name, step): value for name, step, value in found} == pytest.approx(expected)


@pytest.mark.skipif(not TABLES.exists(), reason="the real samples are not here")
def test_real_curves():
    store, result = imported(TABLES / "PPO_CartPole-v1_log_0.csv")
    assert (result.evals, result.steps) == (125, 0)
    assert store.evals().collect()["episode_return"].sum() == pytest.approx(40_798.996, abs=1e-3)
    store, result = imported(TABLES / "run-RecurrentPPO_4-tag-rollout_ep_rew_mean.csv")
    assert metrics(store, "run", "name") == [("RecurrentPPO_4", "rollout_ep_rew_mean")] * 20
    assert store.metrics().collect()["value"].sum() == pytest.approx(46.619, abs=1e-3)
