"""The table of formats, and the names that repeat it for type checkers."""

import subprocess
import sys
from collections import Counter
from typing import get_args

from expstore.convert.formats import registry

FORMATS = registry.all_formats()


def test_the_names_for_importing_are_those_of_the_table():
    readable = [format for format in FORMATS if format.readers]
    assert sorted(get_args(registry.ImportFormat)) == sorted(format.name for format in readable)
    others = [name for format in readable for name in format.other_names]
    assert sorted(get_args(registry.OtherImportName)) == sorted(others)


def test_the_names_for_exporting_are_those_of_the_table():
    writable = [format for format in FORMATS if format.exporter]
    names = [format.name for format in writable]
    assert sorted(get_args(registry.ExportFormat)) == sorted(names)
    others = [name for format in writable for name in format.other_names if name not in names]
    assert sorted(get_args(registry.OtherExportName)) == sorted(others)


def test_no_two_formats_claim_a_suffix_or_the_general_reader_of_a_container():
    claims = Counter(r.container for f in FORMATS for r in f.readers if r.recognises is None)
    claims.update(suffix for f in FORMATS if f.exporter for suffix in f.exporter.suffixes)
    assert set(claims.values()) == {1}


def test_the_command_line_starts_without_the_formats():
    script = "import sys, expstore.cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "polars" not in loaded
    assert [name for name in loaded if ".formats." in name] == [registry.__name__]
