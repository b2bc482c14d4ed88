"""What every sampler provides, and the one path from a plan to a batch."""

from __future__ import annotations

from collections.abc import Callable

from expstore.errors import UsageError
from expstore.replay.sampling.plans.plan import Plan, Workspace
from expstore.replay.sampling.population import Population
from expstore.replay.sampling.workspaces import Workspaces
from expstore.schema.arrays import Array
from expstore.schema.columns import Column, Columns
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Batch

IMPORTANCE_WEIGHT = Column(("importance_weight",), DTYPES["float32"])

# How a sampler chooses rows. Given a workspace, a random state and `beta`, it fills the anchors,
# and returns their importance weights if it has any.
Choose = Callable[[Workspace, Array, float], Array | None]


class Sampler:
    """A `RingBuffer`, a `Prioritized` or a `Mixture`. Each draws a batch of any plan."""

    sample: Callable[..., Batch]
    sample_sequences: Callable[..., Batch]
    sample_episodes: Callable[..., Batch]
    # Whether those methods have the option `beta`, for importance weights.
    _takes_beta: bool


class Batcher:
    """Makes the batches of one sampler of one ring."""

    def __init__(self, population: Population, *, has_weights: bool = False) -> None:
        self._population = population
        self._workspaces = Workspaces(population, [IMPORTANCE_WEIGHT] if has_weights else [])

    def draw(
        self,
        choose: Choose,
        size: int,
        plan: Plan,
        columns: Columns,
        beta: float = 0.0,
        out: Batch | None = None,
    ) -> Batch:
        """Let the sampler choose `size` rows, and the plan fetch the batch around them."""
        population = self._population
        with population.lock:
            work = self._workspaces.get(plan, size, columns)
            weights = choose(work, population.random, beta)
            flat = plan.fill(work, out)
            if weights is not None:
                flat[IMPORTANCE_WEIGHT.name][...] = weights
            if work.span > 1 and not work.crosses:
                population.coverage.review(work.span, work.needs_next)
        return work.outputs.nest(flat) if out is None else out


def nothing_to_draw(work: Workspace, condition: str = "") -> UsageError:
    """The error for a ring with no valid anchor. `condition` is what else an anchor must meet."""
    if work.list_anchors:
        return UsageError(
            f"cannot sample: the ring holds no whole finished episode{condition}, from t=0 to a "
            "terminated or truncated step; give it a larger capacity, or use sample_sequences()"
        )
    if work.span > 1:
        whole = "stream" if work.crosses else "episode"
        return UsageError(
            f"cannot sample: the ring has no {work.span} consecutive steps of one {whole}"
            f"{condition}; use a shorter length, or pad='end'"
        )
    return UsageError(
        f"cannot sample: no step in the ring{condition} has a next_obs yet; "
        "write next_obs, or leave it out with columns=[...]"
    )
