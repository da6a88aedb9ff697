"""What the split-KV study says of contestants, and in a style. No kernel is timed here."""

import re
from dataclasses import replace

import pandas as pd
import pytest
from matplotlib.text import Text
from support import ROOT

from labkit.report import styled
from labkit.results import read_run
from labkit_studies.split_kv import figures
from labkit_studies.split_kv.findings import findings
from labkit_studies.split_kv.macros import headline_numbers
from labkit_studies.split_kv.tables import tables
from labkit_studies.split_kv.words import older_rule_note

DRAW = ("peers", "splits", "heuristics", "speedup", "bandwidth", "ragged", "paged")
STYLE = "rename: {labkit: Ours}\ndrop: [copy, fa3_heuristic, sdpa_cudnn, pages_256]\n"


@pytest.fixture(scope="module")
def run():
    """Rows of every suite, with two copies of labkit. `nomask` is wrong at 4 query tokens.

    They were measured on an H100, when FlashAttention-3's rule had an older form.
    """
    run = read_run(ROOT / "figures" / "h100" / "split_kv")
    rows = pd.read_csv(ROOT / "tests" / "studies" / "split_kv_rows.csv.gz")
    rows = rows.astype(run.results.dtypes.to_dict())
    ours = rows[rows["variant"].isin(["labkit", "even", "pages_16"])]
    ours = ours[~ours["metric"].isin(["bytes", "splits"])]
    case = ("+" + ours["variant"].astype(str)).replace("+labkit", "")
    copy, nomask = ours.assign(variant="copy" + case), ours.assign(variant="nomask" + case)
    is_masked = nomask["query_len"].isin([4])
    wrong = nomask[is_masked & (nomask["metric"] == "latency")].assign(
        value=float("nan"), status="wrong", note="relative error 0.17 against float32, above 0.016"
    )
    rows = pd.concat([rows, copy, nomask[~is_masked], wrong], ignore_index=True)
    return replace(run, results=rows)


@pytest.fixture(scope="module")
def in_style(run, tmp_path_factory):
    """The figures and the tables, each as a name, itself and its caption, and the findings."""
    style = tmp_path_factory.mktemp("style") / "ours.yaml"
    style.write_text(STYLE)
    with styled(style):
        drawn = [each for name in DRAW for each in getattr(figures, name)(run)]
        return drawn, list(tables(run)), findings(run)


def test_a_wrong_contestant_is_called_wrong_wherever_it_appears(run, in_style):
    drawn, tabled, paragraphs = in_style
    failures = f"wrong at {(run.results['status'] == 'wrong').sum()} of"
    captions = [caption for _, _, caption in drawn + tabled if "nomask" in caption]
    assert len(captions) == len(drawn + tabled) - 1  # it has no line in splits_q4
    assert all(f"error 0.17, {failures}" in caption for caption in captions)
    assert all(failures in text for text in paragraphs if "nomask" in text)
    grid = next(table for name, table, _ in tabled if name == "grid")
    assert set(grid.query("Kernel == 'nomask'")["Error"]) == {0.17}
    numbers = {key: x for key, x in headline_numbers(run).items() if key.endswith("nomask")}
    assert numbers.pop("failures_of_nomask").startswith(failures)
    assert numbers == {"error_of_nomask": 0.17}


def test_a_copy_of_labkit_scores_as_labkit_does(run):
    assert run.rows("efficiency", suite="held_out", variant="copy")["value"].max() > 1
    numbers = headline_numbers(run)
    assert numbers["held_out_percent_of_copy"] == numbers["held_out_labkit_percent"]


def test_a_new_name_for_labkit_leaves_the_old_one_nowhere(in_style):
    drawn, tabled, paragraphs = in_style
    texts = [text.get_text() for _, figure, _ in drawn for text in figure.findobj(Text)]
    assert "Ours, even batch" in texts
    texts += [table.to_csv() for _, table, _ in tabled]
    texts += [caption for _, _, caption in drawn + tabled]
    assert [text for text in texts + paragraphs if "labkit" in text] == []


def test_a_caption_is_short_and_names_no_dropped_series(in_style):
    for _, _, caption in in_style[0]:
        assert not re.search("copy|FlashAttention-3|cuDNN|256", caption)
        assert len(caption.partition("Contestants")[0].split()) <= 90


def test_measured_points_are_filled_and_an_even_batch_has_its_kernels_colour(in_style):
    drawn = {name: figure for name, figure, _ in in_style[0]}
    lines = [line for figure in drawn.values() for axes in figure.axes for line in axes.lines]
    assert all(line.get_markerfacecolor() != "none" for line in lines)
    colors = {line.get_label(): line.get_color() for line in drawn["ragged"].axes[0].lines}
    assert colors["nomask, even batch"] == colors["nomask"] != colors["Ours"]
    assert colors["Ours, even batch"] == colors["Ours"]


def test_the_findings_write_small_numbers_out(in_style):
    assert not re.search(r"\de-\d", " ".join(in_style[2]))


def test_a_run_with_an_older_rule_says_so_if_its_gpu_is_known(run):
    note = older_rule_note(run)
    assert "today's gives another count at" in note
    assert note in " ".join(findings(run))
    ((_, _, figure_caption),) = figures.heuristics(run)
    assert note in figure_caption
    table_captions = {name: caption for name, _, caption in tables(run)}
    assert older_rule_note(run, suite="held_out") in table_captions["held_out"]
    assert "another count at" in table_captions["held_out"]
    assert older_rule_note(run, suite="splits", query_len=4) == ""  # its counts are today's
    unknown = replace(run, record=run.record | {"device": "A card of tomorrow"})
    assert older_rule_note(unknown) == ""


def test_without_drawn_shapes_no_speed_up_over_a_rival_passes_for_held_out(run):
    text = " ".join(findings(run))
    assert "no speed-up over them is held out" in text
    assert text.index("not tuned on") < text.index("as fast as the best peer")


@pytest.mark.parametrize("name", ["labkit", "fa3_heuristic"])
def test_the_held_out_efficiencies_leave_out_tuned_layouts(run, name):
    rows = run.rows("efficiency", suite="held_out", variant=name)
    held_out = rows[rows["heads"] != 71]["value"].clip(upper=1)  # Falcon-7B's was tuned on
    numbers = headline_numbers(run)
    assert len(held_out) < len(rows) and numbers["held_out_layouts"] == 7
    assert numbers[f"held_out_{name}_percent"] == pytest.approx(100 * held_out.mean())
