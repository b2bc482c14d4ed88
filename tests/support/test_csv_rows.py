"""The rows that pyarrow's and Polars' readers get wrong, and that we must get right."""

import pytest

from expstore.support.csv_rows import csv_rows


def rows_of(text):
    return list(csv_rows(text.splitlines(keepends=True), ","))


def test_quotes_count_after_a_space():
    assert rows_of('1, "a, b"\n') == [(1, ["1", "a, b"], False)]


def test_a_torn_row_is_not_padded():
    assert [cells for _, cells, _ in rows_of("1,2,\n1,2\n")] == [["1", "2", ""], ["1", "2"]]


def test_a_row_is_known_by_its_first_line():
    assert [line for line, _, _ in rows_of('"[1\n 2]",a\n\n3,b\n')] == [1, 3, 4]


def test_a_text_that_ends_inside_quotes_says_so():
    assert rows_of('1,"a"\n2,"[1, ') == [(1, ["1", "a"], False), (2, ["2", "[1, "], True)]


def test_a_quote_that_swallows_later_rows_is_refused():
    with pytest.raises(ValueError, match="line 2 opens a quote that is never closed"):
        rows_of('1,a\n2,"b\n3,c\n')
