"""The time, as the tables of episodes and metrics hold it."""

import time


def now() -> int:
    """The microseconds since 1970, in UTC."""
    return time.time_ns() // 1000
