"""Shifts are planted in real rollouts, and clean steps that resemble them must pass."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import expstore
from expstore.analysis.audit import shifts
from expstore.analysis.audit.alignment import Alignment
from tests.support.commands import run
from tests.support.sources import FIELD

NUMBERS = itertools.count()
LATE, EARLY = 1, -1


def written(batch, **options):
    store = expstore.open(f"memory://shifts-{next(NUMBERS)}", "x")
    with store.writer() as writer:
        writer.write(batch, **options)
    return store


def messages(dataset):
    return dict(expstore.audit(dataset).filter(check="shift").select("column", "message").rows())


def found(batch):
    said = messages(written(batch))
    return {column: LATE if "too late" in text else EARLY for column, text in said.items()}


def moved(batch, **lateness):
    return batch | {name: np.roll(batch[name], rows, axis=0) for name, rows in lateness.items()}


@functools.cache
def rollouts(id, policy=None, steps=600):
    env = gym.make(id, max_episode_steps=100)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    rows = []
    for _ in range(steps):
        action = policy(obs) if policy else env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = ("obs", "action", "reward", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def robot(*, actions, delay=0, gain=1.0, is_target=False, steps=600):
    """Joints that move by their commands, or towards them. A reward is for the first one's move."""
    rng = np.random.default_rng(0)
    commands = rng.normal(size=(steps, 3))
    positions = np.zeros((steps + 1, 3))
    for t in range(steps):
        commands[t] += 0.9 * commands[t - 1] * (actions == "smooth")
        applied = commands[t - delay] - positions[t] * is_target
        positions[t + 1] = positions[t] + gain * applied + 0.02 * rng.normal(size=3)
    return {
        "obs": positions[:-1],
        "action": commands,
        "reward": np.diff(positions[:, 0]),
        "truncated": np.arange(steps) % 100 == 99,
    }


def balance(obs):
    return int(obs[2] + 0.3 * obs[3] > 0)


def damp(obs):
    return np.float32([0.2 * obs[2] - obs[1]]).clip(-2, 2)


@pytest.mark.parametrize("id", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0"])
def test_actions_a_row_off(id):
    batch = rollouts(id)
    assert found(batch) == {}
    assert found(moved(batch, action=LATE)) == {"action": LATE}
    assert found(moved(batch, action=EARLY)) == {"action": EARLY}


@pytest.mark.slow
@pytest.mark.parametrize("id", ["HalfCheetah-v5", "Reacher-v5"])
def test_actions_and_rewards_a_row_off_in_mujoco(id):
    batch = rollouts(id, steps=2000)
    assert found(batch) == {}
    for lateness in ({"reward": LATE}, *({"action": n, "reward": n} for n in (LATE, EARLY))):
        assert found(moved(batch, **lateness)) == lateness


def test_a_policy_that_gives_the_next_observation_away():
    assert found(rollouts("Pendulum-v1", damp)) == {}
    assert found(rollouts("CartPole-v1", balance)) == {}
    assert found(moved(rollouts("CartPole-v1", balance), action=LATE)) == {"action": LATE}


def test_a_policy_that_acts_on_the_previous_observation():
    obs = np.random.default_rng(0).normal(size=(600, 2))
    assert found({"obs": obs, "action": np.roll(obs, 1, axis=0)}) == {}


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize(
    ("actions", "is_target"), [("smooth", True), ("smooth", False), ("random", True)]
)
def test_a_robot_may_answer_late(actions, is_target, delay):
    assert found(robot(actions=actions, is_target=is_target, delay=delay, gain=0.6)) == {}


@pytest.mark.parametrize("state", [0, 1], ids=["before", "after"])
def test_a_reward_may_be_for_the_state_before_or_after(state):
    batch = robot(actions="random", is_target=True)
    assert found(batch | {"reward": -(np.roll(batch["obs"][:, 0], -state) ** 2)}) == {}


@pytest.mark.parametrize(
    ("lateness", "advice"),
    [
        ({"action": LATE, "reward": LATE}, "Import it again with --align led"),
        ({"reward": LATE}, "import it again with --align reward-led"),
        ({"action": LATE}, "not late, so move it with with_columns(pl.col('action').shift(-1))"),
        ({"action": EARLY}, "move it with with_columns(pl.col('action').shift(1))"),
        ({"reward": EARLY}, "that, move it with with_columns(pl.col('reward').shift(1))"),
    ],
)
def test_the_advice_fits_what_is_shifted(lateness, advice):
    store = written(moved(robot(actions="random"), **lateness))
    said = messages(store)
    assert said.keys() == lateness.keys()
    assert all(text.endswith(advice) and "10 of 10" in text for text in said.values())
    mended = store.with_columns(*(pl.col(name).shift(-rows) for name, rows in lateness.items()))
    assert messages(mended) == {}


def test_rewards_are_not_blamed_alone_if_the_actions_do_not_tell():
    batch = moved(robot(actions="random"), reward=LATE)
    batch["action"] = np.random.default_rng(1).normal(size=600)
    assert messages(written(batch))["reward"].endswith("or --align led if actions are late too")


def test_dicts_streams_and_values_that_are_not_finite():
    batch = robot(actions="random")
    batch["obs"][[50, 250], 0] = np.nan, np.inf
    columns = {
        "obs/arm": batch["obs"][:, :2],
        "obs/hand": batch["obs"][:, 2],
        "obs/task": np.full(600, "reach"),
        "obs/camera": np.zeros((600, 8, 8), np.uint8),
        "action/arm": batch["action"][:, :2],
        "action/hand": np.roll(batch["action"][:, 2], LATE),
        "action/unused": np.zeros(600),
    }
    interleaved = np.arange(600).reshape(2, -1).T.ravel()
    columns = {name: values[interleaved] for name, values in columns.items()}
    assert list(messages(written(columns, stream=interleaved // 300))) == ["action/hand"]


def test_a_model_that_fails_in_one_part_gives_no_lead():
    misses = {0: np.array([5] + [0.01] * 9), 1: np.full(10, 0.01)}
    assert Alignment(np.arange(100), misses).lead(1, 0, floor=0.003) == 1


@pytest.mark.parametrize("steps", [1, 5, 60])
def test_too_few_steps_say_nothing(steps):
    assert found(moved(robot(actions="random", steps=steps), action=LATE)) == {}


@pytest.mark.slow
def test_a_large_store_is_judged_by_a_sample_of_all_its_parts():
    batch = robot(actions="random", steps=20_000)
    late = moved(batch, action=LATE)
    store = written(late)
    finding = expstore.audit(store).filter(check="shift")
    assert 4000 < finding["steps"].item() <= shifts._STRETCHES * shifts._STRETCH_STEPS
    assert finding.equals(expstore.audit(store).filter(check="shift"))
    late["action"][6000:] = batch["action"][6000:]
    assert found(late) == {}


def test_the_command_reports_a_shift_unless_it_is_skipped(store):
    with store.writer() as writer:
        writer.write(moved(rollouts("CartPole-v1"), action=LATE))
    assert "found 1 shift" in run("audit", store.uri, code=1).stdout
    run("audit", store.uri, "--skip", "shift")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("align", "lateness"),
    [("led", {"action": LATE, "reward": LATE}), ("reward-led", {"reward": LATE})],
)
def test_importing_as_advised_mends_it(align, lateness, tmp_path):
    np.savez(tmp_path / "steps.npz", **moved(robot(actions="random"), **lateness))
    run("import", tmp_path / "steps.npz", tmp_path / "first")
    assert f"--align {align}" in run("audit", tmp_path / "first", code=1).stdout
    run("import", tmp_path / "steps.npz", tmp_path / "second", "--align", align)
    run("audit", tmp_path / "second")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lerobot-v21-partial", "lerobot-v3-video"])
def test_recordings_of_robots_pass(name):
    files = sorted((FIELD / name).glob("data/*/*.parquet"))
    if not files:
        pytest.skip("the recordings are absent")
    table = pl.read_parquet(files)
    ends = table["episode_index"].is_last_distinct()
    columns = {"obs": table["observation.state"], "action": table["action"], "truncated": ends}
    assert found({name: values.to_numpy() for name, values in columns.items()}) == {}
