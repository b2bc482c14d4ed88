"""What a new process waits for."""

import os
import statistics
import subprocess
import sys

from benchmarks.measure import report, scratch

_SAMPLE = "r = expstore.RingBuffer(99); r.add({{'obs': np.zeros((9, {}), 'u1')}}); r.sample(1)"
_WORK = {
    "import expstore": "import expstore",
    "and open a store": "import expstore; expstore.open('memory://a', 'a')",
    "and sample vectors": "import expstore, numpy as np; " + _SAMPLE.format("4"),
    "and sample pixels": "import expstore, numpy as np; " + _SAMPLE.format("4, 84, 84"),
}


def run(scale: float) -> None:
    rows = []
    for name, code in _WORK.items():
        timed = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
        with scratch() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            command = [sys.executable, "-c", timed]
            first, *later = (
                float(subprocess.check_output(command, env=environment)) for _ in range(4)
            )
        rows.append((name, f"{first:.3f}", f"{statistics.median(later):.3f}"))
    report("Seconds in a new process", ("", "the first time ever", "later"), rows)
