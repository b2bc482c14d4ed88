"""The table of plans."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypedDict

from expstore.errors import ArgumentError
from expstore.replay.sampling.plans import n_steps, sequences
from expstore.replay.sampling.plans.plan import Plan
from expstore.support.notices import did_you_mean

# A sampler's method and a further option select what makes the plan. The first line that a call
# matches wins, and None stands for a call that matches no other. The maker gets the method's own
# options by position, which are (n_step, gamma) or (length, pad), and the further ones by name.
PLANS: dict[tuple[str, str | None], Callable[..., Plan]] = {
    ("sample", None): n_steps.one_or_more,
    ("sample_sequences", None): sequences.Sequences,
}


class PlanOptions(TypedDict, total=False):
    """The further options and their types, for type checkers."""


def plan_for(method: str, own: tuple[Any, Any], further: Mapping[str, Any]) -> Plan:
    """The plan for a call. Raises `ArgumentError` for an unknown option or a bad value."""
    if not further:
        return PLANS[method, None](*own)
    matches = (key for key in PLANS if key[0] == method and key[1] in further)
    maker = PLANS[next(matches, (method, None))]
    for name in further.keys() - _parameters(maker)[2:]:
        hint = did_you_mean(name, option_names(method) - {name})
        raise ArgumentError(f"{method} has no option {name!r}{hint}")
    return maker(*own, **further)


def option_names(method: str) -> set[str]:
    """The options that any plan of this method accepts."""
    return {name for key, maker in PLANS.items() if key[0] == method for name in _parameters(maker)}


@cache
def _parameters(maker: Callable[..., Plan]) -> list[str]:
    return list(inspect.signature(maker).parameters)
