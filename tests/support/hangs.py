"""A pytest plugin that makes a test that hangs or crashes fail once.

`faulthandler_timeout` in pyproject.toml ends the worker of a test that hangs. xdist would then hand
that same test to each worker that replaces it.
"""

from xdist.scheduler import LoadFileScheduling


class _NoSecondTry(LoadFileScheduling):
    def remove_node(self, node):
        """Returns the test that the worker was running, which xdist reports as failed."""
        for is_done_by_test in self.assigned_work[node].values():
            for test, is_done in is_done_by_test.items():
                if not is_done:
                    is_done_by_test[test] = True
                    super().remove_node(node)
                    return test
        return super().remove_node(node)


def pytest_xdist_make_scheduler(config, log):
    return _NoSecondTry(config, log) if config.getoption("dist") == "loadfile" else None
