"""Loading and running code that a command names."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from expstore.errors import ArgumentError, ExpstoreError, WorkerError, require
from expstore.support.notices import advice_on


@contextmanager
def running_users_code() -> Iterator[None]:
    """Turn a failure of the user's policy or env into a `WorkerError`, which prints as one line."""
    try:
        yield
    except ExpstoreError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        failure = (
            f"the policy or the env failed with {type(error).__name__}: {error} "
            f"(in {place.filename}, line {place.lineno})"
        )
        raise WorkerError("; ".join([failure, *advice_on(error)])) from error


def load_attribute(kind: str, name: str | None) -> Any:
    """Import "module:attribute", perhaps from the working directory. `kind` is for the error."""
    if name is None:
        return None
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ArgumentError(
            f"cannot load the {kind} {name!r} ({error}); give it as module:attribute"
        ) from error


def names_attribute(env: str) -> bool:
    """Whether this is "module:attribute". An id such as "ale_py:ALE/Pong-v5" is not."""
    return env.partition(":")[2].replace(".", "_").isidentifier()


def load_env(env: str) -> Any:
    """The function that "module:attribute" names, or else the Gymnasium id as it is."""
    if not names_attribute(env):
        return env
    module, _, name = env.partition(":")
    load_attribute("env", module)
    # The module may have registered an id that looks like an attribute, as it has no version.
    is_id = any(spec.name == name for spec in require("gymnasium", extra="gym").registry.values())
    return env if is_id else load_attribute("env", env)
