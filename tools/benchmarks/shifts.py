"""How often the audit's check `shift` speaks on clean rollouts, and on shifted ones."""

import itertools
from collections import Counter
from collections.abc import Callable

import gymnasium as gym
import numpy as np

import expstore
from expstore.analysis.audit.findings import CHECKS

ENVS = (
    *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *("Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Swimmer-v5", "Ant-v5", "Humanoid-v5"),
    *("Reacher-v5", "Pusher-v5", "InvertedDoublePendulum-v5"),
)
POLICIES = ("random", "noisy network", "network", "smooth", "repeated")
SIZES = (300, 3000)
# Each fault is how many rows late the actions and the rewards are.
FAULTS = {"both late": (1, 1), "both early": (-1, -1), "rewards late": (0, 1)}
Steps = dict[str, np.ndarray]


def policy_of(kind: str, env: gym.Env, rng: np.random.Generator) -> Callable:
    space = env.action_space
    is_discrete = isinstance(space, gym.spaces.Discrete)
    width = space.n if is_discrete else space.shape[0]
    inputs = env.observation_space.shape[0]
    hidden = rng.normal(size=(inputs, 32)) / inputs**0.5
    output = rng.normal(size=(32, width)) / 3
    calls = itertools.count()
    drive = np.zeros(width)

    def act(obs: np.ndarray) -> object:
        noise = rng.normal(size=width)
        wanted = np.tanh(obs @ hidden) @ output
        drive[:] = {
            "random": noise,
            "noisy network": wanted + 0.3 * noise,
            "network": wanted,
            "smooth": 0.9 * drive + 0.3 * noise,
            "repeated": drive if next(calls) % 4 else noise,
        }[kind]
        return drive.argmax() if is_discrete else np.float32(np.tanh(drive) * space.high)

    return act


def roll_out(id: str, kind: str, steps: int, seed: int) -> Steps:
    env = gym.make(id, max_episode_steps=min(200, gym.spec(id).max_episode_steps))
    act = policy_of(kind, env, np.random.default_rng(seed))
    obs, _ = env.reset(seed=seed)
    rows = []
    for _ in range(steps):
        action = act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, float(reward), terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    names = ("obs", "action", "reward", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def found_in(steps: Steps, rows: int, lateness: tuple[int, int], uri: str) -> dict[str, int]:
    """How late the audit takes each column to be, once these are moved by so many rows."""
    batch = {name: values[:rows] for name, values in steps.items()}
    for name, late in zip(("action", "reward"), lateness, strict=True):
        batch[name] = np.roll(batch[name], late, axis=0)
    store = expstore.open(uri, "x")
    with store.writer() as writer:
        writer.write(batch)
    found = expstore.audit(store, skip=set(CHECKS) - {"shift"}).select("column", "message")
    return {column: 1 if "too late" in message else -1 for column, message in found.rows()}


def run(scale: float) -> None:
    envs = ENVS[: max(1, round(len(ENVS) * scale))]
    uris = (f"memory://shifts-{number}" for number in itertools.count())
    counts = Counter()
    for seed, (id, kind) in enumerate(itertools.product(envs, POLICIES), start=1000):
        steps = roll_out(id, kind, max(SIZES), seed)
        for rows in SIZES:
            counts[kind, rows, "clean"] += bool(found_in(steps, rows, (0, 0), next(uris)))
            for fault, lateness in FAULTS.items():
                planted = dict(zip(("action", "reward"), lateness, strict=True))
                found = found_in(steps, rows, lateness, next(uris))
                counts[kind, rows, fault] += bool(found) and found.items() <= planted.items()
    print(f"envs of {len(envs)} with a finding, which in shifted steps must be right")
    for kind, rows in itertools.product(POLICIES, SIZES):
        cells = ", ".join(f"{case} {counts[kind, rows, case]}" for case in ("clean", *FAULTS))
        print(f"  {kind}, {rows:,} steps: {cells}")
