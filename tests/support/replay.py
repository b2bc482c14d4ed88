"""A ring in a few lines of plain Python, and random traffic to hold the real one against it."""

import numpy as np

import expstore
from expstore.replay.kernels.links import BACK
from tests.support.batches import steps


class Model:
    """Every step ever added. `following[i]` is the step that continues step i without a jump."""

    def __init__(self, capacity):
        self.capacity, self.steps, self.following, self.tails = capacity, [], {}, {}
        self.newest = {}
        self.back_links = []

    def add(self, step, stream):
        tail = self.tails.pop(stream, None)
        if tail is not None:
            given = self.steps[tail].get("next_obs", step["obs"])
            if given.tobytes() == step["obs"].tobytes():
                self.following[tail] = len(self.steps)
        index = len(self.steps)
        distance = index - self.newest.get(stream, index)
        sign = 1 if self.following.get(tail) == index else -1
        self.back_links.append(sign * distance if distance < self.capacity else 0)
        self.newest[stream] = index
        if not (step["terminated"] or step["truncated"]):
            self.tails[stream] = len(self.steps)
        self.steps.append(step)

    @property
    def held(self):
        return range(max(0, len(self.steps) - self.capacity), len(self.steps))

    def next_obs(self, index):
        step = self.steps[index]
        if "next_obs" in step:
            return step["next_obs"]
        if index in self.following:
            return self.steps[self.following[index]]["obs"]
        return step["obs"] if step["terminated"] else None

    def path(self, index, length):
        """Up to `length` transitions from this one on."""
        path = []
        while index is not None and len(path) < length and self.next_obs(index) is not None:
            path.append(index)
            index = self.following.get(index)
        return path

    def windows(self, length, pad):
        paths = [path for index in self.held if (path := self.path(index, length))]
        if pad == "start":
            ends = {path[0]: path[:1] for path in paths}
            for path in reversed(paths):
                ends |= {index: path[: n + 1] for n, index in enumerate(path)}
            return {(None,) * (length - len(p)) + tuple(p) for p in ends.values()}
        return {tuple(p) + (None,) * (length - len(p)) for p in paths if pad or len(p) == length}


def traffic(seed, count, *, with_next_obs=True, streams=3, end_rate=0.15):
    """Pairs of step and stream, with both flags, jumps, and streams that take turns unevenly."""
    rng, counters = np.random.default_rng(seed), list(range(0, 1000 * streams, 1000))
    for stream in rng.integers(streams, size=count).tolist():
        step = {name: values[0] for name, values in steps(1, counters[stream]).items()}
        step |= {flag: rng.random() < end_rate / 2 for flag in ("terminated", "truncated")}
        counters[stream] += 5 if rng.random() < 0.08 else 1
        if not with_next_obs:
            del step["next_obs"]
        yield step, stream


def pictured(count, start=0):
    """Steps whose picture is their number, all over."""
    numbers = np.arange(start, start + count + 1, dtype="u2")
    pictures = np.broadcast_to(numbers[:, None, None], (count + 1, 32, 32))
    given = steps(count, start)
    return given | {
        "obs": {"x": given["obs"], "picture": pictures[:-1]},
        "next_obs": {"x": given["next_obs"], "picture": pictures[1:]},
    }


def stacked(rows):
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def filled(capacity, pairs, chunk=1, **options):
    """The ring and its model, given one step at a time or `chunk` at once."""
    ring, model, pairs = (
        expstore.RingBuffer(capacity, seed=0, **options),
        Model(capacity),
        list(pairs),
    )
    for start in range(0, len(pairs), chunk):
        add(ring, model, pairs[start : start + chunk])
    return ring, model


def add(ring, model, pairs):
    rows, streams = zip(*pairs, strict=True)
    if len(rows) == 1:
        ring.add_step(rows[0], stream=streams[0])
    else:
        ring.add(stacked(rows), stream=list(streams))
    for pair in pairs:
        model.add(*pair)


def back_links(ring):
    """The back link of each row that the ring holds, oldest first."""
    rows = ring._rows
    links = rows.filled()[0][:, BACK : BACK + 4].copy().view(np.int32)[:, 0]
    return links[np.arange(rows.start, rows.stop) % rows.capacity].tolist()


def windows_in(batch):
    padding = batch.get("is_padding", np.zeros(batch["t"].shape, bool))
    return list(map(tuple, np.where(padding, None, batch["ring_index"]).tolist()))


def assert_frequencies(counts, weights):
    counts, weights = np.asarray(counts, float), np.asarray(weights, float)
    expected = counts.sum() * weights / weights.sum()
    assert not counts[expected == 0].any()
    kept = expected > 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < kept.sum() + 5 * np.sqrt(2 * kept.sum()), (counts, expected)
