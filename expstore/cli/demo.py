"""`expstore demo`: the main job from end to end."""

import shlex
import time
from typing import Annotated, Any

import typer

import expstore
from expstore.cli.info import print_info
from expstore.cli.output import print_frame, print_table, progress_bar, say, size_text

_STEPS_EACH = 30_000
_SHARD_ROWS = 10_000
_BATCHES = 5_000
_RETURNS = (
    "SELECT policy, count(*) AS episodes, avg(episode_return) AS mean_return, "
    "max(episode_return) AS best FROM episodes GROUP BY policy ORDER BY policy"
)


def _balance(obs: Any) -> int:
    """Push the cart towards where the pole is falling."""
    return int(obs[2] + 0.5 * obs[3] > 0)


def demo(
    store: Annotated[
        str, typer.Argument(metavar="[STORE]", help="Created, or appended to.")
    ] = "demo-store",
) -> None:
    """Collect, query and sample CartPole episodes."""
    import polars as pl

    collect = expstore.collect  # This import is tried before a store is made.
    opened = expstore.open(store, "a")
    say(f"1. Collect CartPole-v1 with two policies, into shards of {_SHARD_ROWS:,} steps", "bold")
    for name, policy in (("random", None), ("balance", _balance)):
        with progress_bar(name, _STEPS_EACH) as advance:
            collect(
                "CartPole-v1",
                opened,
                policy=policy,
                steps=_STEPS_EACH,
                seed=opened.version,
                progress=advance,
                tags={"policy": name},
                max_rows=_SHARD_ROWS,
            )
    print_info(opened.info())

    say()
    say("2. Query the episodes with Polars", "bold")
    print_frame(opened.sql(_RETURNS))

    say()
    say("3. Sample the episodes with a return above 100, from a memory-mapped ring", "bold")
    with progress_bar("filling the ring, and compiling its kernels if this is the first time"):
        ring = opened.where(pl.col("episode_return") > 100).ring(seed=0)
        batch = ring.sample(256)
    started = time.perf_counter()
    for _ in range(_BATCHES):
        ring.sample(256)
    microseconds = (time.perf_counter() - started) / _BATCHES * 1e6
    forms = [(name, str(array.dtype), str(array.shape)) for name, array in batch.items()]
    print_table(["batch", "dtype", "shape"], forms)
    say(f"{len(ring):,} steps in {size_text(ring.nbytes)}; {microseconds:.1f} microseconds a batch")

    say()
    say("Explore the store:", "bold")
    say(f"  expstore info {shlex.quote(store)}")
    say(f'  expstore query {shlex.quote(store)} "SELECT * FROM steps LIMIT 5"')
