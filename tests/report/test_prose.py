"""The pieces that findings and captions are put together with, and a figure of two panels."""

import pytest

from labkit.report import listed, paragraph, styled, two_panels


def test_a_list_reads_as_in_a_sentence():
    assert [listed("abc"[:count]) for count in range(4)] == ["", "a", "a and b", "a, b and c"]
    assert listed("abc", "or") == "a, b or c"


def test_a_paragraph_skips_what_is_empty():
    assert paragraph("", "One.", "", "Two.") == "One. Two."


@pytest.mark.parametrize(("style", "grid"), [("icml", (2, 1)), ("neurips", (1, 2))])
def test_two_panels_are_side_by_side_only_in_a_wide_column(style, grid):
    with styled(style), two_panels(2) as (_, axes):
        assert axes[0].get_gridspec().get_geometry() == grid
