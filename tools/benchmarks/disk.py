"""Bytes on disk for a lossless 4x84x84 Atari step."""

import gzip
import pickle
from pathlib import Path

import expstore
from benchmarks.measure import report, scratch
from benchmarks.rollouts import Transitions, atari_env, check_same, roll_out

GAMES = ("MsPacman", "Breakout", "Pong", "Seaquest")


def run(scale: float) -> None:
    steps, rows = int(10_000 * scale), []
    for game in GAMES:
        with scratch() as folder:
            with expstore.record(atari_env(game), folder) as env:
                data = roll_out(env, steps)
            check_same(expstore.open(folder).read(), data)
            ours = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())

        # The most a careful user could do: keep next_obs only where an episode ends.
        is_last = data["terminated"] | data["truncated"]
        is_last[-1] = True
        sizes = _gzipped(data), _gzipped(data | {"next_obs": data["next_obs"][is_last]})
        rows.append(
            (
                game,
                f"{ours / steps:.0f}",
                *(f"{size / steps:.0f} ({size / ours:.1f}x)" for size in sizes),
            )
        )
    header = ("", "expstore", "gzip+pickle", "gzip+pickle, each observation once")
    report(f"Bytes on disk per step, over {steps:,} steps", header, rows)


def _gzipped(data: Transitions) -> int:
    return len(gzip.compress(pickle.dumps(data, pickle.HIGHEST_PROTOCOL), compresslevel=9))
