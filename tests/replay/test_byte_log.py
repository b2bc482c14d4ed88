import numpy as np
import pytest

from expstore.replay.memory.byte_log import ByteLog


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_log_keeps_what_held_rows_need_as_it_wraps_grows_and_is_restored(seed):
    random = np.random.default_rng(seed)
    log = ByteLog(None)
    held = {}
    for row in range(1500):
        start = max(0, row - 20)
        held.pop(start - 1, None)
        log.free(start)
        if held and random.random() < 0.3:
            held[row] = held[max(held)]
        else:
            # Sizes swell as it goes, so the file has to grow while its records wrap around.
            parts = [random.bytes(random.integers(row + 1)) for _ in range(random.integers(4))]
            held[row] = *log.append([parts]), parts
        log.note_need(row, held[row][0])
        if random.random() < 0.01:
            restored = ByteLog(None)
            restored.pages.adopt(log.pages.array[: log.pages_used()])
            restored.restore(log.describe())
            log = restored
        assert [log.read(position) for position, _ in held.values()] == [
            p for _, p in held.values()
        ]
    assert log.pages.array.nbytes < 80_000
