import csv
import io
import re
import warnings

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tex_support import compile_tex, needs_tex

from labkit.report import Latex, significant, styled
from labkit.report.latex import latex_label, latex_text, relabelled
from labkit.report.tables import markdown_paragraph, render_table


def test_latex_is_escaped_once_in_cells_headers_index_names_and_the_caption():
    table = pd.DataFrame({"util_%": [r"Q&A #$ {~^\}"]}, pd.Index(["flash_attn"], name="my_index"))
    tex = render_table(table, "50% of peak_bw")["tex"]
    assert r"my\_index & util\_\% \\" in tex
    assert r"flash\_attn & Q\&A \#\$ \{\textasciitilde{}\textasciicircum{}\textbackslash{}\}" in tex
    assert r"\caption{50\% of peak\_bw}" in tex


def test_a_leading_bracket_and_a_less_than_sign_print_as_typed():
    tex = render_table(pd.DataFrame({"a": ["[base]"], "b": ["<1 ms"]}))["tex"]
    assert r"{[}base{]} & \textless{}1 ms \\" in tex


def test_symbols_are_spelt_and_a_character_that_tex_lacks_is_named():
    assert latex_text("--fast λ≥2 Größe") == r"-{}-fast $\lambda$$\geq$2 Größe"
    with pytest.warns(UserWarning, match="may not set 速"):
        assert latex_text("a 速") == "a 速"


@needs_tex
def test_tex_sets_every_character_that_passes_without_a_warning(tmp_path):
    passed = []
    for character in map(chr, range(0x2300)):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            text = latex_text(character)
        passed += [text] * (not warned)
    assert len(passed) > 250
    body = " ".join(passed)
    source = rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "all.tex").write_text(source, "utf-8")
    faults = compile_tex(tmp_path / "all.tex", tmp_path)
    assert [fault for fault in faults if "Overfull" not in fault] == []


def test_mathematics_can_be_asked_for():
    table = pd.DataFrame({Latex("$t_{50}$"): [Latex(r"$\pm 1$")], "$x$": [1]})
    tex = render_table(table, Latex(r"\emph{a}"))["tex"]
    for part in (r"$t_{50}$ & \$x\$ \\", r"$\pm 1$ & 1 \\", r"\caption{\emph{a}}"):
        assert part in tex


def test_numbers_keep_their_significant_figures_and_integers_stay_whole():
    table = pd.DataFrame({"t": [4e-7, 93.1, None], "n": [1, None, 123456]})
    assert render_table(table)["md"].splitlines()[2:] == [
        "| 4e-07 | 1 |",
        "| 93.1 | – |",
        "| – | 123456 |",
    ]


@given(st.floats(-1e300, 1e300, allow_subnormal=False))
def test_a_printed_number_is_within_half_a_percent(value):
    assert float(significant(value)) == pytest.approx(value, rel=0.00501, abs=0)


def test_a_spreadsheet_sees_no_formula():
    labels = ["=1+1", "+fused", "-O3", "@jit", "\tx", "\rx"]
    text = render_table(pd.DataFrame({"=h": labels, "x": -1.5}))["csv"]
    rows = list(csv.reader(io.StringIO(text, newline="")))
    assert rows == [["'=h", "x"], *([f"'{label}", "-1.5"] for label in labels)]


def test_markdown_shows_markup_as_text():
    table = pd.DataFrame({"a": ["<b>x|y</b> *z* $1 [a](b) flash_attn"]})
    assert render_table(table)["md"].splitlines()[-1] == (
        r"| &lt;b&gt;x\|y&lt;/b&gt; \*z\* \$1 \[a\](b) flash_attn |"
    )


def test_a_table_wider_than_a_page_gets_headings_of_two_lines():
    narrow = pd.DataFrame({f"Median_{n} latency (ms)": [1] for n in range(2)})
    wide = pd.DataFrame({f"Median_{n} latency (ms)": [1] for n in range(8)})
    assert r"Median\_0 latency (ms) &" in render_table(narrow)["tex"]
    assert r"}Median\_0\\latency (ms)" in render_table(wide)["tex"]


@pytest.mark.parametrize(
    ("style", "columns", "kind"),
    [
        ("default", 3, "table"),
        ("default", 9, "table*"),
        ("ieee", 9, "table*"),
        ("neurips", 9, "table"),
    ],
)
def test_a_table_is_one_column_wide_where_it_fits(style, columns, kind):
    table = pd.DataFrame({f"Time {n}": [12345] for n in range(columns)})
    with styled(style):
        tex = render_table(table, "Times.", "tab:a:b")["tex"]
    assert re.findall(r"\\begin\{(table\*?)\}", tex) == [kind]
    assert "\\caption{Times.}\n\\label{tab:a:b}\n" in tex


def test_a_table_without_a_caption_is_one_tabular_for_a_float_of_the_users():
    tex = render_table(pd.DataFrame({f"c{n}": range(90) for n in range(50)}), label="tab:a:b")[
        "tex"
    ]
    assert re.findall(r"\\(?:begin|end|label)\{.*?\}", tex) == [
        r"\begin{tabular}",
        r"\end{tabular}",
    ]


def test_a_divided_table_has_each_value_once_beside_the_name_of_its_row():
    values = {f"c{n}": range(1000 * n, 1000 * n + 130) for n in range(1, 40)}
    table = pd.DataFrame(values, pd.Index([f"r{n}" for n in range(130)], name="row"))
    tex = render_table(table, "Large.", "tab:a:b")["tex"]
    found = []
    for row, cells in re.findall(r"^r(\d+) & (.*) \\\\$", tex, re.MULTILINE):
        found += [int(cell) for cell in cells.split(" & ") if int(cell) % 1000 == int(row)]
    assert sorted(found) == sorted(table.to_numpy().flat)
    assert tex.count(r"\caption") == tex.count(r"\label") == 1
    assert tex.count("continued") == tex.count(r"\begin{table*}") - 1 > 2


def test_latex_has_minus_signs_and_powers_of_ten_in_numbers_alone():
    tex = render_table(pd.DataFrame({"a": [-1.5], "b": [-4e-7], "c": ["-1e-3"]}))["tex"]
    assert r"$-$1.50 & $-4{\times}10^{-7}$ & -1e-3 \\" in tex


def test_a_label_is_safe_in_tex_and_can_name_a_run_in_place_of_its_study():
    label = latex_label("table", "kv", "50% {a}")
    files = {k: v.encode() for k, v in render_table(pd.DataFrame({"a": [1]}), "A.", label).items()}
    renamed = relabelled({"t.tex": files["tex"], "t.md": files["md"]}, "h100_kv")
    assert (
        re.search(rb"\\label.*", renamed["t.tex"])[0] == rb"\label{tab:h100_kv:50+25++20++7b+a+7d+}"
    )
    assert renamed["t.md"] == files["md"]


def test_an_empty_table_is_refused():
    with pytest.raises(ValueError, match="no rows"):
        render_table(pd.DataFrame({"a": []}))


@pytest.mark.parametrize("text", [" =2+2", "\xa0+A1", "\n@SUM(A1)", "\u200b=1", "\uff1d2+2"])
def test_no_blank_or_wide_sign_lets_a_formula_through(text):
    saved = render_table(pd.DataFrame({text: [text]}))["csv"]
    assert list(csv.reader(io.StringIO(saved))) == [[f"'{text}"]] * 2


@pytest.mark.parametrize("text", ["## Big", " - item", "+ a", "1. first", "2)", "---", "1.5 times"])
def test_a_paragraph_is_never_a_heading_a_list_or_a_rule(text):
    assert MarkdownIt().render(markdown_paragraph(text)) == f"<p>{text.strip()}</p>\n"


def test_a_scalar_of_torch_is_a_number():
    table = pd.DataFrame({"loss": [None]}, dtype=object)
    table.iat[0, 0] = torch.tensor(1.5)
    assert render_table(table)["csv"] == "loss\n1.5\n"
