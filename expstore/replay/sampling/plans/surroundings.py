"""Steps with their surroundings: columns at `offsets` from the anchor, and `goals`.

Both are windows. A window's *centre* is the anchor, the last of its n steps, or a goal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from expstore.errors import ArgumentError
from expstore.replay.kernels.windows import ROWS, SUCCESSORS
from expstore.replay.sampling.copying import Flat
from expstore.replay.sampling.goal_drawing import DrawnGoals, GoalDrawer, made_of
from expstore.replay.sampling.lookup import all_columns
from expstore.replay.sampling.outputs import check_indices_fit
from expstore.replay.sampling.plans.n_steps import one_or_more
from expstore.replay.sampling.plans.options import (
    GOAL_DISTANCE,
    OFFSET_PADDING,
    checked_goals,
    checked_offsets,
)
from expstore.replay.sampling.plans.plan import Plan, Request, Workspace, check_names_are_free
from expstore.replay.sampling.windows import Centres, Window, WindowCopier
from expstore.schema.agents import AGENT_FLAGS
from expstore.schema.columns import FLAGS, Column, has_next_obs, select
from expstore.schema.kinds.table import DTYPES
from expstore.schema.nesting import Batch, Path, is_under, name_of, root_of

_COLUMN_OF = attrgetter("column")


class Margins(NamedTuple):
    """How many steps before and after a centre its windows may need."""

    before: int
    after: int


class Surroundings(Plan):
    """Adds windows to a plan of one step or of n."""

    def __init__(
        self, n_step: object, gamma: object, offsets: object = None, goals: object = None
    ) -> None:
        self.steps = one_or_more(n_step, gamma)
        self.offsets = {} if offsets is None else checked_offsets(offsets)
        self.goals = {} if goals is None else checked_goals(goals)
        # A goal's shares are not in the key, so that annealing them costs no new workspace.
        goal_columns = map(_COLUMN_OF, self.goals.values())
        self.key = self.steps.key, *self.offsets.items(), *self.goals, *goal_columns

    @property
    def has_windows(self) -> bool:
        """Whether it fetches anything through the index of reaches. n steps alone do not."""
        return bool(self.offsets or self.goals)

    @property
    def is_single_steps(self) -> bool:
        return self.steps.n_step == 1 and not self.has_windows

    def prepare(self, request: Request) -> Workspace:
        check_indices_fit(request.size * sum(map(len, self.offsets.values())))
        # Each column goes to the longest name in `offsets` that it lies under, or else to its goal.
        groups: dict[str, dict[Path, Column]] = {name: {} for name in [*self.offsets, *self.goals]}
        plain = []
        for path, column in self._paths(request.columns, all_columns(request.rows)).items():
            names = [name for name in groups if is_under(name_of(path), name)]
            if names:
                groups[max(names, key=len)][path] = column
            else:
                plain.append(column)

        windows = {name: self._window(name, columns) for name, columns in groups.items()}
        needs_next = has_next_obs(request.columns) or bool(self.goals)
        rest = request._replace(columns=plain, windows=[*windows.values()], needs_next=needs_next)
        work = self.steps.prepare(rest.adding(*self._extra()))
        work.scratch.drawer = drawer = GoalDrawer(self.goals, request.size)
        work.scratch.distances = [
            (f"{GOAL_DISTANCE}/{name}", drawn.distances) for name, drawn in drawer.drawn.items()
        ]
        if windows:
            centred = [(window, self._centres(work, name)) for name, window in windows.items()]
            work.outputs.window_copier = WindowCopier(work.population, centred, work.outputs.starts)
        return work

    def fill(self, work: Workspace, out: Batch | None) -> Flat:
        if self.goals:
            work.scratch.drawer.draw(work.population, self.goals, work.anchors)
        return self._gather(work, out)

    def fill_with_goals(self, work: Workspace, goals: Mapping[str, DrawnGoals]) -> Flat:
        """As `fill`, with goals that are drawn already."""
        for name, given in goals.items():
            for own, values in zip(work.scratch.drawer.drawn[name], given, strict=True):
                own[:] = values
        return self._gather(work, None)

    def margins(self, goal: str | None = None) -> Margins:
        """The margins around the anchor, or around this goal."""
        steps = [0]
        for name, offsets in self.offsets.items():
            if (root_of(name) if root_of(name) in self.goals else None) == goal:
                steps += [min(offsets), max(offsets)]
        # The `next_obs` of the last step lies in the row after it.
        if goal is None:
            successors = self.steps.n_step
        else:
            successors = int(made_of(self.goals[goal]) == SUCCESSORS)
        return Margins(-min(steps), max(steps) + successors)

    def _gather(self, work: Workspace, out: Batch | None) -> Flat:
        flat = self.steps.fill(work, out)
        for name, distances in work.scratch.distances:
            flat[name][...] = distances
        return flat

    def _paths(
        self, chosen: Sequence[Column], available: Mapping[str, Column]
    ) -> dict[Path, Column]:
        """Check the options against the columns, and say what each path of a batch is made of."""
        check_names_are_free([*self.goals, *(column.path[0] for column in self._extra())], chosen)
        columns = {column.path: column for column in chosen}
        for name, goal in self.goals.items():
            depth = goal.column.count("/") + 1
            columns |= {(name, *c.path[depth:]): c for c in select(available, goal.column)}
        by_name = {name_of(path): column for path, column in columns.items()}
        for name in self.offsets:
            if not any(is_under(held, name) for held in by_name):
                select({**available, **by_name}, name)  # This raises if there is no such column.
                raise ArgumentError(f"offsets has {name!r}, which columns= leaves out")
            root = root_of(name)
            is_summed = root in ("reward", *FLAGS, *AGENT_FLAGS) and root not in self.goals
            if is_summed and self.steps.n_step > 1:
                raise ArgumentError(
                    f"{name!r} cannot have offsets, since n_step takes it from several steps"
                )
        return columns

    def _extra(self) -> list[Column]:
        paddings = [
            Column((OFFSET_PADDING, name), DTYPES["bool"], (len(steps),))
            for name, steps in self.offsets.items()
        ]
        return [*paddings, *(Column((GOAL_DISTANCE, name), DTYPES["int64"]) for name in self.goals)]

    def _window(self, name: str, columns: Mapping[Path, Column]) -> Window:
        root = root_of(name)
        if root in self.goals:
            kind = made_of(self.goals[root])
        else:
            kind = SUCCESSORS if root == "next_obs" else ROWS
        return Window(columns, self.offsets.get(name), kind, f"{OFFSET_PADDING}/{name}")

    def _centres(self, work: Workspace, name: str) -> Centres:
        root = root_of(name)
        if drawn := work.scratch.drawer.drawn.get(root):
            return Centres(drawn.rows, drawn.are_finals)
        rows = self.steps.lasts(work) if root == "next_obs" else work.anchors
        return Centres(rows, np.zeros_like(rows))
