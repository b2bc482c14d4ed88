"""How release 0.1.0 (29a45cb) made `release-0.1.0-merged/`. It is never made again."""

import shutil
from pathlib import Path

import numpy as np

import expstore
from tests.support.batches import steps

FROZEN = Path(__file__).parent / "release-0.1.0-merged"


def log_losses(store, *losses):
    with store.run("ppo") as run:
        for loss in losses:
            run.log({"loss": loss}, step=loss)
            run.put_weights("latest", {"w": np.array([loss])})


def write(store, who, *batches):
    with store.writer(tags={"who": who}) as writer:
        for batch in batches:
            writer.write(batch)


grown = expstore.open(FROZEN / "grown", "x")
grown.add_evals({"episode_return": [1.0]}, name="final")
log_losses(grown, 0)
with grown.writer() as live:
    live.write(steps(2, 0, ends="terminated"))
    live.write(steps(2, 10))
    live.flush()
    shutil.copytree(FROZEN / "grown", FROZEN / "fork")

    first = [steps(2, 20, ends="terminated"), steps(2, 30, ends="terminated"), steps(2, 60)]
    write(grown, "first", *first)
    log_losses(grown, 1)
    shutil.copytree(FROZEN / "grown", FROZEN / "source")
    expstore.import_data(FROZEN / "source", FROZEN / "merged")

    live.write(steps(2, 12, ends="truncated"))
log_losses(grown, 2)

fork = expstore.open(FROZEN / "fork", "a")
with fork.writer(tags={"who": "first"}) as writer:
    writer.write_episode(steps(2, 20, ends="terminated"), tags={"who": "second"})
    writer.write(steps(2, 40, ends="terminated"))
    writer.write(steps(3, 50, ends="terminated"))
log_losses(fork, 3, 4)
