import base64
import io
import re
import warnings
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import expstore
from expstore.analysis import charts, sample
from expstore.analysis.report import reporting
from expstore.storage.log.commit import Committer
from expstore.storage.records.entry import Entry
from tests.support.batches import steps, warns_once
from tests.support.commands import run
from tests.support.scenes import filmed
from tests.support.web import WebServer

TEXT = "<script>$\\x{{7*7}}$日"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            if name in ("src", "href"):
                kind, data = re.fullmatch(r"data:image/(.+);base64,(.*)", value).groups()
                self.images.append((kind, base64.b64decode(data)))

    def handle_data(self, data):
        self.text += data

    def strips(self):
        files = [io.BytesIO(data) for kind, data in self.images if kind == "png"]
        return [np.array(Image.open(file)) for file in files]

    def labels(self):
        drawings = [ElementTree.fromstring(data) for kind, data in self.images if kind != "png"]
        return {text for drawing in drawings for text in drawing.itertext()}


@pytest.fixture
def blank_images(monkeypatch):
    """For tests of the page's text. Figures are still built, but rendering them takes seconds."""
    monkeypatch.setattr(charts, "encoded", lambda *_: b"<svg/>")


@pytest.mark.slow
def test_a_report_has_every_part_and_keeps_text_as_text(store):
    for policy in (TEXT, "plain"):
        expstore.collect("CartPole-v1", store, episodes=5, seed=0, tags={"policy": policy, TEXT: 1})
        expstore.evaluate(None, "CartPole-v1", store, name=policy, episodes=3)
    with store.run("_run") as logged:
        for step, loss in enumerate([1, np.nan, 0.5]):
            logged.log({TEXT: loss}, step=step)
    page = Page(expstore.report(store))
    assert "script" not in page.tags
    assert TEXT in page.text
    assert "5 duplicate" in page.text
    expected = {f"{TEXT} (5)", TEXT, f"train/{TEXT}", "obs[3]", "interquartile mean", "_run"}
    assert expected <= page.labels()


@pytest.mark.slow
def test_odd_stores_have_reports(store):
    assert "Nothing was found" in expstore.report(store)
    with store.writer() as writer:
        writer.write(steps(2) | {"reward": [np.nan, np.inf], "truncated": [True, True]})
        writer.write({"word": ["only"]})
    store.add_evals({"episode_return": [1.0]}, name="one")
    assert "not_finite" in expstore.report(store)
    assert "Nothing" in expstore.report(store.where(pl.col("episode") == 2))


@pytest.mark.slow
def test_a_large_store_is_sampled_and_the_page_says_so(store, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_STEPS", 1000)
    with store.writer() as writer:
        writer.write(steps(100_000) | {"truncated": np.arange(100_000) % 2 == 1})
    html = expstore.report(store)
    assert re.search(r"From a sample of 1,0\d\d steps", html)
    assert "All 50,000 finished episodes" in html
    assert len(html) < 400_000


@pytest.mark.slow
def test_pixels_make_film_strips(store, blank_images):
    frames = np.arange(0, 250, 10, dtype=np.uint8)[:, None, None] + np.zeros((8, 8), np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], axis=1)
    with store.writer() as writer:
        for reward in (1.0, 2.0):
            writer.write(
                {"obs": stacks, "reward": np.full(24, reward), "truncated": np.arange(24) == 23}
            )
    best, _ = Page(expstore.report(store)).strips()
    assert (best[0, 0, 0], best[0, -5, 0]) == (10, 240)


@pytest.mark.slow
def test_the_command(store, tmp_path):
    with store.writer() as writer:
        writer.write(steps(5, ends="truncated"))
    run("report", store.uri, "-o", tmp_path / "a.html")
    assert "Best: episode 0" in (tmp_path / "a.html").read_text()
    assert "Not shown" not in (tmp_path / "a.html").read_text()
    assert "--overwrite" in run("report", store.uri, "-o", tmp_path / "a.html", code=1).stderr


@pytest.mark.slow
def test_tags_named_like_patterns(store, blank_images):
    for value in (1, 2):
        expstore.collect("CartPole-v1", store, episodes=2, tags={"*": value, "^a.*$": value})
    assert expstore.report(store).count("Quartiles") == 2


@pytest.mark.slow
def test_a_report_lists_what_it_does_not_show(store, blank_images):
    with store.writer() as writer:
        for number in range(17):
            batch = steps(2, number, ends="terminated") | {"mission": ["go", "on"]}
            batch["reward"][0] = number or np.nan
            writer.write_episode(batch, tags={"seed": number})
        writer.write_episode(steps(2))
    store.add_evals({"episode_return": [1.0, None]}, name="partial")
    for number in range(9):
        with store.run(str(number)) as logged:
            logged.log({"loss": 1, "errors": [1, 2]})
    shown, left_out = Page(expstore.report(store)).text.split("Not shown")
    assert "At most 8 of the 9 runs" in shown
    for part in (
        "Unfinished episodes, 1 of 18",
        "NaN or infinite, 1 of 17",
        "Returns by 'seed'",
        "The distribution of 'mission'",
        "no finite return, 1 of 2, in 'partial'",
        "NaN or infinite, 9 of 18, in 'errors'",
    ):
        assert part in left_out


@pytest.mark.slow
def test_a_report_says_once_that_a_web_server_does_not_list_runs(store, tmp_path):
    with store.run("live") as logged:
        logged.log({"loss": 1})
    (tmp_path / "metrics.csv").write_text("run,name,step,value\nold,score,0,1\nold,score,1,2\n")
    expstore.import_data(tmp_path / "metrics.csv", store)
    with WebServer(store.uri, listings=False) as server, warns_once("runs are left out"):
        page = Page(expstore.report(server.endpoint))
    assert page.text.count("Any runs and their metrics") == 1
    assert "old" in page.labels()
    assert "live" not in page.labels()


@pytest.fixture
def figures(monkeypatch):
    """Every figure that a report builds. None is rendered for the page."""
    built = []
    monkeypatch.setattr(charts, "encoded", lambda figure, _: built.append(figure) or b"<svg/>")
    return built


def titles(figures):
    return [axes.get_title("left") for figure in figures for axes in figure.axes]


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"reward": np.zeros(8)}, {"truncated": np.zeros(8, bool)}])
def test_film_strips_need_no_reward_and_show_each_camera(store, blank_images, more):
    with store.writer() as writer:
        for number in range(5):
            shades = (40 * number + np.arange(8)).astype(np.uint8)[:, None, None]
            obs = {"grey": shades + np.zeros((40, 40), np.uint8), TEXT: filmed(8)}
            writer.write_episode({"obs": obs, "truncated": np.arange(8) == 7} | more)
    page = Page(expstore.report(store))
    greys = [strip[0, ::127, 0].tolist() for strip in page.strips()[::2]]
    assert greys == [list(range(first, first + 8)) for first in (0, 80, 160)]
    assert len(page.strips()) == 6
    assert "Episode 2 (8 steps). 'obs/grey' at t = 0, 1, 2, 3, 4, 5, 6, 7." in page.text
    assert "script" not in page.tags


@pytest.mark.slow
def test_charts_with_nothing_to_draw_are_left_out(store, figures):
    with store.writer() as writer:
        for number in range(3):
            obs = {"lost": np.full(4, np.nan), "half": [[np.inf, t] for t in range(4)]}
            batch = {"obs": obs, "truncated": np.arange(4) == 3}
            writer.write_episode(batch, tags={"robot": number})
    text = Page(expstore.report(store)).text
    assert titles(figures) == ["length", *["obs/half"] * 3, "obs/half[1]"]
    assert "The distribution of 'obs/lost'" in text
    assert "Returns that are missing" not in text

    figures.clear()
    words = expstore.open(f"{store.uri} of words", "x")
    with words.writer() as writer:
        writer.write({"obs": ["only", "words"]})
    assert "<img" not in expstore.report(words)
    assert not figures


@pytest.mark.slow
def test_steps_that_are_whole_episodes_get_no_plot(store, figures):
    with store.writer() as writer:
        writer.write({"reward": [0.0, 1.0], "terminated": [True, True]})
    assert "Best" not in expstore.report(store)


@pytest.mark.slow
def test_pictures_do_not_shrink_the_sample_of_small_columns(store, figures, monkeypatch):
    monkeypatch.setattr(reporting, "_AUDITED_BYTES", 2**20)
    black = np.zeros((50, 256, 256, 3), np.uint8)
    with store.writer() as writer:
        for number in range(20):
            batch = {"obs": {"camera": black, "state": np.full(50, number)}}
            batch["reward"] = np.full(50, np.nan if number == 13 else 1)
            writer.write_episode(batch | {"truncated": np.arange(50) == 49})
    text = Page(expstore.report(store)).text
    [state] = [axes for f in figures for axes in f.axes if axes.get_title("left") == "obs/state"]
    assert [bar.get_height() for bar in state.patches] == [50] * 20
    assert "In all steps: 1 camera, 1 constant, 1 not_finite." in text
    assert "were checked only in a sample of 50 steps" in text


def boxes_of_labels(figure):
    """Where each text is that is drawn, and each legend's text."""
    with charts._styled(), warnings.catch_warnings(action="ignore"):
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        texts = [text for legend in figure.legends for text in legend.get_texts()]
        for axes in figure.axes:
            texts.append(axes._left_title)
            for axis in (axes.xaxis, axes.yaxis):
                texts += [axis.label, axis.get_offset_text()]
                texts += [tick.label1 for tick in axis._update_ticks()]
        shown = [text for text in texts if text.get_visible() and text.get_text()]
        return [(text.get_text(), text.get_window_extent(canvas.get_renderer())) for text in shown]


@pytest.mark.slow
def test_labels_do_not_overlap_or_leave_their_figure(store, figures):
    rng = np.random.default_rng(0)
    scales = {"W" * 90: 9e4, "observation.state.left_arm_joints": 3e-3, "i" * 300: 1e-9, "a": 9e9}
    with store.writer() as writer:
        for number in range(6):
            obs = {name: rng.normal(size=(30, 3)) * scale for name, scale in scales.items()}
            batch = {"obs": obs, "action": rng.integers(-99999, -99950, 30)}
            batch |= {"reward": rng.normal(size=30) * 3e3, "truncated": np.arange(30) == 29}
            writer.write_episode(batch, tags={"W" * 80: "W" * 80 + str(number % 2)})
    for number in range(4):
        name = "W" * 50 + str(number)
        store.add_evals({"episode_return": rng.normal(size=5) * 1e4 - 5e4}, name=name)
        with store.run(name) as logged:
            for step in range(3):
                logged.log({name: rng.normal() * 1e4}, step=step * 45_000)
                logged.log({"timed": step})
    expstore.report(store)
    assert len(figures) == 9
    for figure in figures:
        boxes = boxes_of_labels(figure)
        assert [(a, b) for (a, one), (b, two) in combinations(boxes, 2) if one.overlaps(two)] == []
        page = figure.bbox.padded(1)
        assert all(page.contains(*box.min) and page.contains(*box.max) for _, box in boxes)
    assert len(set(titles(figures[-3:-2]))) == 12


@pytest.mark.slow
def test_the_card_is_text_and_its_names_label_the_elements(store):
    store.describe(names={"reward": ["too", "many"]})
    expstore.collect("CartPole-v1", store, episodes=2, seed=0)
    names = store.card["names"] | {"obs": ["x", "_v", "$\\a$ <b>", "x"]}
    described = {"description": f"{TEXT}\udcff", "authors": [TEXT], TEXT: {"key": 1}}
    store.describe(**described)
    # `describe` refuses too many names once the store has their column.
    Committer(store._state.log).append(Entry.describing(store.card | {"names": names}))
    page = Page(expstore.report(store).encode().decode())
    assert "script" not in page.tags
    assert page.text.count(TEXT) == 3
    assert {"obs[0]: x", "obs[3]: x", "reward", "_v", "$\\a$ <b>"} <= page.labels()
    assert not {"too", "element 0"} & page.labels()
