"""Every Python that a test starts runs this first, since conftest.py puts it on PYTHONPATH."""

import gc

# At the default of 700, a tenth of the time that imports take is spent looking for garbage.
gc.set_threshold(10_000)
