"""The card in imports and exports, and the README that is made from it."""

import json
import re
import shutil
from html import unescape

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import expstore
from expstore.convert.formats.store import readme
from expstore.errors import ArgumentError, TargetExistsError
from tests.support.batches import run_python, steps
from tests.support.commands import run
from tests.support.sources import imported, says
from tests.support.web import WebServer

CARD = {
    "description": "Two episodes.\n\nOf é and 日本.",
    "license": "CC-BY-4.0",
    "authors": ["Ada", "Alan"],
    "fps": 50,
    "names": {"reward": ["progress"]},
    "reference": {"CartPole-v1": [20, 500]},
    "mine": {"nested": [1, None]},
}
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def described(path, **card):
    store = expstore.open(path, "a")
    with store.writer() as writer:
        writer.write_episode(steps(3))
        writer.write_episode(steps(4))
    store.describe(**card)
    return store


@pytest.fixture
def source(tmp_path):
    return described(tmp_path / "source", **CARD)


def test_an_import_brings_the_card_in_its_one_commit(source, store):
    result = expstore.import_data(source.where(pl.col("episode_length") == 3), store)
    assert (store.card, result.notes) == (CARD, [])
    assert store.log()["operation"].to_list() == ["create", "define", "import"]
    assert expstore.open(store.uri, version=1).card == {}
    assert store.envs() == []


def test_a_later_import_brings_new_keys_alone_and_then_nothing(source, store):
    expstore.import_data(source, store)
    source.describe(paper="soon")
    result = expstore.import_data(source, store)
    assert store.card == CARD | {"paper": "soon"}
    assert says(result, "now has the source's 'paper'")
    assert expstore.import_data(source, store).version == result.version


def test_cards_that_differ_are_joined_and_what_is_left_is_noted(store, tmp_path):
    store.describe(license="mit", authors="Grace", reference={"A": [0, 1]})
    described(tmp_path / "many/1", license="gpl-3.0", fps=10, reference={"A": [0, 2], "B": [0, 3]})
    described(tmp_path / "many/2", license="odbl", fps=20, authors=["Ada", "Grace"])
    result = expstore.import_data(tmp_path / "many", store)
    assert store.card == {
        "license": "mit",
        "authors": ["Grace", "Ada"],
        "reference": {"A": [0, 1], "B": [0, 3]},
        "fps": 10,
    }
    assert says(result, "own 'license', where a source has 'gpl-3.0', 'odbl'")
    assert says(result, "own 'fps', where a source has '20'")
    assert says(result, "own 'reference', where a source has 'A: [0, 2]'")


def test_what_is_described_during_an_import_is_kept(source, store):
    def meanwhile(done, total):
        expstore.open(store.uri, "a").describe(license="mine", other=1)

    result = expstore.import_data(source, store, progress=meanwhile)
    assert store.card == CARD | {"license": "mine", "other": 1}
    assert says(result, "own 'license'")


def test_cards_that_are_too_large_together_do_not_stop_an_import(store, tmp_path):
    store.describe(ours="x" * 600_000)
    result = expstore.import_data(described(tmp_path / "large", theirs="x" * 600_000), store)
    assert (len(store), list(store.card)) == (7, ["ours"])
    assert says(result, "card was left out")


def test_an_overwriting_export_lays_the_card_over_the_targets(source, tmp_path):
    target = described(tmp_path / "target", license="old", paper="theirs")
    result = expstore.export_data(source, target.uri, format="expstore", overwrite=True)
    assert expstore.open(target.uri).card == CARD | {"paper": "theirs"}
    assert says(result, "keeps its 'paper'")
    assert says(result, "had another 'license'")


@pytest.mark.slow
def test_the_first_release_opens_a_published_store(release, source, tmp_path):
    expstore.export_data(source, tmp_path / "out", format="expstore", readme=True)
    code = """
        import sys, expstore
        from expstore.storage import checkpoints  # Only that release has this module.
        store = expstore.open(sys.argv[1], "a")
        for number in range(32):
            store.snapshot(f"v{number}")
        store.vacuum(0)
        store.verify()
        print(store.envs(), store.fingerprint())
    """
    assert run_python(code, tmp_path / "out", cwd=release).stdout == f"[] {source.fingerprint()}\n"
    assert expstore.open(tmp_path / "out").card == CARD


def test_a_folder_that_was_tagged_afterwards_imports(place):
    tagged = place.open("a")
    with tagged.writer() as writer:
        writer.write_episode(steps(3))
    tagged.tag("episode_length > 0", success=True)
    back, result = imported(place.uri, storage_options=place.options)
    assert (back.fingerprint(), result.notes) == (tagged.fingerprint(), [])


def test_a_published_folder_is_a_store_like_any_other(source, place):
    options = {"format": "expstore", "readme": True, "storage_options": place.options}
    expstore.export_data(source, place.uri, **options)
    expstore.export_data(source, place.uri, overwrite=True, **options)
    published = place.open("a")
    published.compact()
    published.vacuum(0)
    published.verify()
    text = published._state.log.folder.read("README.md", 0, 10**6).decode()
    assert source.fingerprint() in text
    back, result = imported(place.uri, storage_options=place.options)
    assert (back.card, back.fingerprint(), result.notes) == (CARD, source.fingerprint(), [])


@pytest.mark.slow
def test_the_readme_says_what_the_store_is_and_its_code_runs(source, tmp_path, capsys):
    run("export", source.uri, tmp_path / "www/mine", "--format", "expstore", "--readme")
    text = (tmp_path / "www/mine/README.md").read_text("utf-8")
    for expected in ("# mine\n", "Of é and 日本.", "| steps | 7 |", "| authors | Ada, Alan |"):
        assert expected in text
    assert f"| reward | {source.schema['reward'].dtype} |" in text
    with WebServer(tmp_path / "www") as server:
        address = f"{server.endpoint}/mine"
        capsys.readouterr()
        variables = {"ADDRESS": address}
        exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], variables)
        assert sum(len(batch["t"]) for batch in variables["batches"]) == len(source)
        assert f"| fingerprint | {capsys.readouterr().out.split()[-1]} |" in text
        expstore.open(address).verify()
        expstore.export_data(address, tmp_path / "again/mine", format="expstore", readme=True)
    again = (tmp_path / "again/mine/README.md").read_text("utf-8")
    assert again.partition("<!--")[2] == text.partition("<!--")[2]
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "www")
    assert imported(archive)[1].notes == []


def test_only_a_readme_of_ours_is_replaced(source, tmp_path):
    target = tmp_path / "out"
    options = {"format": "expstore", "overwrite": True}
    expstore.export_data(source, target, readme=True, **options)
    assert says(expstore.export_data(source, target, **options), "still describes the earlier")
    (target / "README.md").write_text("By hand")
    version = expstore.open(target).version
    with pytest.raises(TargetExistsError, match="that no export wrote"):
        expstore.export_data(source, target, readme=True, **options)
    assert expstore.open(target).version == version
    assert not says(expstore.export_data(source, target, **options), "README")
    assert (target / "README.md").read_text() == "By hand"
    with pytest.raises(ArgumentError, match="to npz has no README"):
        expstore.export_data(source, tmp_path / "a.npz", format="npz", readme=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("license", "known_as"),
    [("CC-BY-4.0", "cc-by-4.0"), ("ask: us\n---\nx: [", "other"), ("", None)],
)
def test_the_hub_reads_the_front_matter(source, tmp_path, license, known_as):
    from huggingface_hub import DatasetCard

    source.describe(license=license, description="---\nlicense: mit\n---")
    target = tmp_path / "out"
    for _ in range(2):
        expstore.export_data(source, target, format="expstore", readme=True, overwrite=True)
    data = DatasetCard((target / "README.md").read_text("utf-8")).data
    assert (data.license, data.task_categories) == (known_as, ["reinforcement-learning"])
    # The first export's shard is still in the folder.
    [config] = data["configs"]
    assert len(pl.read_parquet([target / path for path in config["data_files"]])) == len(source)


def test_users_text_is_no_markup_in_the_readme(store, tmp_path):
    text = "<script>x</script> ![a](b) | `c`\n# *d*\n```\n1. e\udcff"
    with store.writer(tags={"<i>|": 1}) as writer:
        writer.write_episode(steps(2) | {"<img src=x>": [1, 2]})
    store.describe(description=text, license=text, **{"<b>": text})
    expstore.export_data(store, tmp_path / "<u>", format="expstore", readme=True)
    page = MARKDOWN.render((tmp_path / "<u>/README.md").read_text("utf-8").partition("-->")[2])
    ours = {"h1", "h2", "p", "table", "thead", "tbody", "tr", "th", "td", "pre", "code"}
    assert set(re.findall(r"<(\w+)", page)) == ours
    assert unescape(page).count("<script>x</script> ![a](b) | `c`") == 3


@pytest.mark.slow
@given(st.lists(st.text("a1 \t.)\\`*_[]()<>&;|~#$!-+=:", min_size=1).filter(str.strip), min_size=1))
def test_any_lines_are_one_paragraph_of_the_same_text(lines):
    page = MARKDOWN.render("\n".join(map(readme._line, lines)))
    expected = "\n".join(line.replace("\t", " ").strip() for line in lines)
    assert re.findall("<(.*?)>", page) == ["p", "/p"]
    assert unescape(page) == f"<p>{expected}</p>\n"


def test_a_format_with_no_place_for_the_card_says_so(source, tmp_path):
    assert says(expstore.export_data(source, tmp_path / "out", format="parquet"), "for the card")


def through_minari(store, tmp_path):
    """The export's metadata and notes, and the card that importing it gives."""
    result = expstore.export_data(store, tmp_path / "mine-v0", format="minari")
    metadata = json.loads((tmp_path / "mine-v0/data/metadata.json").read_text())
    return metadata, result, imported(tmp_path / "mine-v0")[0].card


def test_a_card_comes_back_from_minari(source, tmp_path):
    source.describe(total_steps=1)
    metadata, result, card = through_minari(source, tmp_path)
    assert card == CARD
    assert (metadata["ref_max_score"], metadata["total_steps"]) == (500, 7)
    assert says(result, "'total_steps' means something else")
    assert not says(result, "no place")


def test_minari_gets_no_scores_of_another_env(store, tmp_path):
    expstore.collect("MountainCar-v0", store, episodes=1, seed=0)
    store.describe(**CARD)
    metadata, result, card = through_minari(store, tmp_path)
    assert "ref_max_score" not in metadata
    assert card == CARD
    assert says(result, "one pair of scores")


@pytest.mark.parametrize(
    ("theirs", "ours", "note"),
    [
        ({"ref_min_score": 0, "ref_max_score": 9}, None, "names no env"),
        ({"ref_min_score": 0, "ref_max_score": float("nan")}, {"ref_min_score": 0}, "not JSON"),
    ],
)
def test_scores_that_are_no_reference_are_noted(tmp_path, theirs, ours, note):
    metadata, _, _ = through_minari(described(tmp_path / "plain"), tmp_path)
    (tmp_path / "mine-v0/data/metadata.json").write_text(json.dumps(metadata | theirs))
    back, result = imported(tmp_path / "mine-v0")
    assert back.card == (ours or theirs)
    assert says(result, note)
