"""The columns of steps in which several agents act at once.

Such a step has `obs/<agent>`, `action/<agent>` and `reward/<agent>`, and those that are named here.
None of the names is reserved. Only `agent_active/<agent>` tells an agent's reward from a part of
one reward, such as `reward/total`, which it would be wrong to add to the others.
"""

from collections.abc import Collection

ACTIVE = "agent_active"
AGENT_FLAGS = ("agent_terminated", "agent_truncated")
# Users see an agent's return under the first prefix. It is stored under the second, which no tag
# can have, so that a tag named `return/<agent>` stays a tag.
RETURN = "return/"
STORED_RETURN = "_return/"


def agents_among(columns: Collection[str]) -> list[str]:
    """The agents that have a reward among these step columns."""
    prefix = f"{ACTIVE}/"
    agents = (name.removeprefix(prefix) for name in columns if name.startswith(prefix))
    return [agent for agent in agents if f"reward/{agent}" in columns]


def is_agent_flag(column: str) -> bool:
    root, _, agent = column.partition("/")
    return root in AGENT_FLAGS and bool(agent)


def stored_returns(columns: Collection[str]) -> list[str]:
    """Those columns of an episodes table that hold an agent's return."""
    return [name for name in columns if name.startswith(STORED_RETURN)]
