"""`expstore tag`, and the sheets of labels that it reads."""

import csv
import json

import polars as pl
import pytest

import expstore
from expstore.schema.episodes import tags_among
from tests.support.commands import run

A, B, C = 1_000_000_000, 1_000_000_001, 1_000_000_002
CLEAN = (
    f"episode,success,score,grade,code,note\n{A},true,0.5,3,007,=1+1\n"
    f'{B},false,1250.25,-1,12,"déjà, vu"\n{C},,,,,none\n'
)
LABELS = {
    "code": ["007", "12", None],
    "grade": [3, -1, None],
    "note": ["=1+1", "déjà, vu", "none"],
    "score": [0.5, 1250.25, None],
    "success": [True, False, None],
}
SAVED_AS = {
    "clean": CLEAN.encode(),
    "a BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").replace("à\t", "à,").encode("utf-16"),
    "German": (
        "sep=;\nepisode;success;score;grade;code;note\n1.000.000.000;WAHR;0,5;3;007;=1+1\n"
        f"{B};FALSCH;1.250,25;-1;12;déjà, vu\n{C};;;;;none\n"
    ).encode(),
    "formatted": (
        "My labels,,,,,,\n,,,,,,\nEpisode ID,Success ,Score,Grade,Code,Note,\n"
        "1.000000000E+09,TRUE,5E-01,3,007,'=1+1,\n,,,,,,\n\n"
        f'"1,000,000,001",FALSE,"1,250.25",-1,12,"déjà, vu",\n{C}.0,#N/A, ,NA,,none,\n'
    ).encode(),
    "a row twice": (CLEAN + CLEAN.splitlines()[1]).encode(),
}


@pytest.fixture
def store(store):
    store.describe(description="This commit gives the episodes ids of ten digits.")
    with store.writer() as writer:
        writer.write({"reward": [0.0, 1.0, 2.0], "terminated": [True] * 3})
    assert store.episodes().collect()["episode"].to_list() == [A, B, C]
    return store


@pytest.fixture
def sheet(tmp_path):
    return tmp_path / "labels.csv"


def tags(store):
    """The tags as text, since `True == 1 == 1.0`."""
    store.refresh()
    table = store.episodes().collect()
    return repr(table.select(tags_among(table.columns)).to_dict(as_series=False))


def counts(*arguments):
    summary = json.loads(run("tag", *arguments, "--json").stdout)
    names = ("added", "replaced", "cleared", "unchanged")
    return {change["tag"]: [change[name] for name in names] for change in summary["tags"]}


def assert_refused(store, message, *arguments, code=1):
    store.refresh()
    before = store.version
    result = run("tag", store.uri, *arguments, code=code)
    [line] = result.stderr.splitlines()
    assert message in line
    store.refresh()
    assert (store.version, result.stdout) == (before, "")


def test_tags_are_set_and_cleared_by_ids_or_a_condition(store):
    assert counts(store.uri, A, B, A, "--tag=good=true", "--tag=v=1.10") == {
        "good": [2, 0, 0, 0],
        "v": [2, 0, 0, 0],
    }
    assert counts(store.uri, "--where=episode_return > 0", "--tag=good=false", "--clear=v") == {
        "good": [1, 1, 0, 0],
        "v": [0, 0, 1, 1],
    }
    assert tags(store) == repr({"good": [True, False, False], "v": ["1.10", None, None]})
    assert store.log()["operation"].to_list().count("tag") == 2


def test_a_bool_may_be_spelt_as_in_python_unless_its_tag_holds_text(store):
    store.tag([A], good=True, said="maybe")
    run("tag", store.uri, B, "--tag=good=False", "--tag=new=TRUE", "--tag=said=True")
    assert tags(store) == repr(
        {"good": [True, False, None], "new": [None, True, None], "said": ["maybe", "True", None]}
    )


def test_nothing_is_committed_for_a_dry_run_or_no_change(store):
    store.tag([A], grade=1.0)
    before = store.version
    assert counts(store.uri, A, B, "--tag=grade=2", "--dry-run") == {"grade": [1, 1, 0, 0]}
    for arguments in ([A, "--tag=grade=1"], [A, "--clear=x"], ["--where=grade > 5", "--tag=a=1"]):
        assert "nothing was changed" in run("tag", store.uri, *arguments).stdout
    store.refresh()
    assert store.version == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tag=a=1"], "in one way"),
        ([A, "--where=true", "--tag=a=1"], "in one way"),
        ([A], "--tag NAME=VALUE or --clear NAME"),
        ([A, "--tag=a=1", "--clear=a"], "both name 'a'"),
        ([A, "--tag=a=1", "--text=a"], "are for the sheet"),
        ([A, "--tag=outcome=won"], "'outcome' is reserved"),
        ([2**70, "--clear=a"], "episode ids"),
        ([A, 7, "--clear=a"], "no episode 7"),
        (["--where=nope > 1", "--tag=a=1"], "nope"),
        (["--csv=x.csv", "--tag=a=1"], "takes no --tag"),
        (["--csv=no such.csv"], "cannot read no such.csv"),
    ],
)
def test_a_wrong_command_is_refused(store, arguments, message):
    assert_refused(store, message, *arguments)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_sheet_gives_the_same_labels_however_it_was_saved(store, sheet, form):
    sheet.write_bytes(SAVED_AS[form])
    run("tag", store.uri, "--csv", sheet)
    assert tags(store) == repr(LABELS)
    version = store.version
    # Now the tags have types, and the sheet must fit those too.
    assert list(counts(store.uri, "--csv", sheet).values()) == [[0, 0, 0, 3]] * 5
    store.refresh()
    assert store.version == version


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"episode,a\n{B},1\n1E+09,2\n", "line 3: 'episode' is '1E+09', which a spreadsheet may"),
        ("episode,a\n1.00000000E+09,1\n", "may have rounded"),
        (f"episode,a\n{A}.5,1\n", "is no episode's id"),
        (f"episode,a\n{A},1\nTotal,1\n", "line 3: 'episode' is 'Total'"),
        (f"episode,a\n{A},1\n,1\n", "line 3: 'episode' is blank"),
        (f"episode,a\n{A},1\n12.0,1\n", "line 3: the store has no episode 12"),
        (f"episode,a\n{A},1\n{B},1\n\n{A},\n", f"lines 2 and 5 give episode {A} different labels"),
        ("episode,a\n1,000,000,002,1\n", "line 2: it has 5 fields, and the header 2"),
        (f'episode,a\n{A},"x\n{B},y\n', "a quote that is never closed"),
        (f'episode,a\n{A},"1,250"\n', "pass --decimal"),
        (f"episode,a\n{A},1\n{B},2\n{C},#DIV/0!\n", "line 4: 'a' is '#DIV/0!', which is not a num"),
        (f"episode,a\n{A},TRUE\n{B},TRUE\n{C},?\n", "or pass --text 'a'"),
        (f"episode,good\n{A},maybe\n", "is not true or false, as the tag's stored values are"),
        (f"episode,good\n{A},2\n", "is not true or false"),
        (f"episode,count\n{A},1.23457E+11\n", "may have rounded"),
        (f"episode,count\n{A},many\n", "is not a number"),
        (f"episode,count,Count\n{A},1,2\n", "two of its columns"),
        (f"id,a\n{A},1\n", "needs a header with the column 'episode'"),
        ("", "needs a header"),
        (f"episode,outcome\n{A},won\n", "add a column with another name"),
        (f"episode,a\n{A},déjà\n", "--encoding cp1252"),
        ("PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_doubtful_sheet_is_refused_with_the_cause(store, sheet, content, message):
    store.tag([C], good=True, count=1)
    sheet.write_bytes(content.encode("cp1252"))
    assert_refused(store, message, "--csv", sheet)


def test_the_options_settle_what_a_sheet_leaves_open(store, sheet):
    sheet.write_text(f'episode,a,b,c\n{A},"1,250",1.10,é\n{B},2,1.2,\n', "cp1252")
    options = ["--csv", sheet, "--decimal=,", "--encoding=cp1252"]
    assert_refused(store, "--text names 'd'", *options, "--text=d")
    run("tag", store.uri, *options, "--text=b")
    expected = {"a": [1.25, 2.0, None], "b": ["1.10", "1.2", None], "c": ["é", None, None]}
    assert tags(store) == repr(expected)


def test_a_stored_tag_keeps_its_name_and_its_type(store, sheet):
    store.tag([C], isGood=True, commit="abc", count=1, grade=1, gone="x")
    store.tag([C], gone=None)
    sheet.write_text(f"episode,ISGOOD,commit,count,grade,gone\n{A},yes,12,2.0,2.5,\n{B},0,NA,,,\n")
    run("tag", store.uri, "--csv", sheet)
    store.refresh()
    table = store.episodes().select("isGood", "commit", "count", "grade").collect()
    expected = [(True, "12", 2, 2.5), (False, "NA", None, None), (True, "abc", 1, 1.0)]
    assert repr(table.rows()) == repr(expected)


def test_a_blank_cell_clears_and_the_summary_says_so(store, sheet):
    store.tag([A, B, C], rater="ann")
    before = store.version
    sheet.write_text(f"episode,rater\n{A},bob\n{B},\n")
    header, _, row, last = run("tag", store.uri, "--csv", sheet).stdout.splitlines()
    assert dict(zip(header.split(), row.split(), strict=True))["cleared"] == "1"
    assert f"--version {before} shows the earlier values" in last
    assert tags(store) == repr({"rater": ["bob", None, "ann"]})


def test_a_sheet_made_by_a_query_changes_only_what_was_edited(store, sheet):
    stored = {"Rate": [1 / 3, 1 / 30000, 1.7e9], "code": ["007", "true", ""], "sum": "=1+1"}
    store.tag(pl.DataFrame({"episode": [A, B, C]} | stored))
    run("query", store.uri, "SELECT * FROM episodes", "-o", sheet)
    assert "nothing was changed" in run("tag", store.uri, "--csv", sheet).stdout

    with sheet.open(newline="") as file:
        rows = list(csv.DictReader(file))
    # The last rate is an edit, and the other differences come from saving the sheet.
    saved = [("0.333333333", "7"), ("3.33333E-05", "TRUE"), ("1700000005", "")]
    for row, (rate, code) in zip(rows, saved, strict=True):
        row |= {"Rate": rate, "code": code, "started_at": "1/5/2024 10:00", "Good": "TRUE"}
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    notes = run("tag", store.uri, "--csv", sheet).stderr
    assert "left out 'episode_length'" in notes
    assert "kept 3 of the values of 'code'" in notes
    stored["Rate"][2] += 5
    expected = {"Rate": stored["Rate"], "code": stored["code"], "good": [True] * 3}
    assert tags(store) == repr(expected | {"sum": ["=1+1"] * 3})


def test_a_sheet_does_not_hide_an_agents_return_by_rounding_it(tmp_path, sheet):
    store = expstore.open(tmp_path / "games", "a")
    with store.writer() as writer:
        writer.write({"reward/a": [1 / 3], "agent_active/a": [True], "terminated": [True]})
    sheet.write_text("episode,return/a,won\n0,0.33,true\n")
    assert "left out 'return/a'" in run("tag", store.uri, "--csv", sheet).stderr
    store.refresh()
    assert store.episodes().collect().select("return/a", "won").rows() == [(1 / 3, True)]
