"""What is said of a race, from rows that are made up."""

import pandas as pd

from labkit.report import PaperStyle, styled
from labkit.report.race_answer import answer
from labkit.report.race_figures import race_figures
from labkit.report.race_findings import race_numbers, race_summary
from labkit.report.view import View
from labkit.results import Run
from labkit.results.races import MARK
from labkit.results.rows import COLUMNS

SIZES = (256, 512, 1024)


def race_of(times, extra=(), keywords=("size",), **record):
    """`times` has each function's latency or status at each size. `extra` has further rows."""
    rows = []

    def add(size, name, metric, value, note="", status="ok"):
        row = {"suite": "race"} | dict.fromkeys(keywords, size) | dict.fromkeys(COLUMNS, "")
        row |= {"variant": name, "metric": metric, "note": note, "status": status, "n": 6}
        row |= {"value": value, "low": 0.99 * value, "high": 1.01 * value}
        rows.append(row | {"label": "MEASURED", "clock": "wall", "cache": "warm"})

    first = next(iter(times))
    for index, size in enumerate(SIZES):
        here = {name: own[index] for name, own in times.items()}
        timed = {name: time for name, time in here.items() if not isinstance(time, str)}
        for name, time in here.items():
            if name not in timed:
                add(size, name, "latency", float("nan"), status=time)
                continue
            add(size, name, "latency", time)
            if name != first:
                add(size, name, "speedup", timed[first] / time, first)
            if peer := min(timed.keys() - {name}, key=timed.get, default=None):
                add(size, name, "speedup_over_best", timed[peer] / time, peer)
    for row in extra:
        add(*row)
    record |= MARK | {"study": "toy", "device": "cpu", "preset": "none"}
    return Run(None, record | {"parameters": {"functions": list(times)}}, pd.DataFrame(rows))


def test_the_answer_says_who_leads_where_and_who_was_wrong():
    run = race_of({"torch": [10, 10, 10], "other": [12, 12, 12], "mine": [1, 1, "wrong"]})
    assert answer(run) == (
        "mine runs at 10.0× the speed of the fastest of the others (torch) at the 2 of 3 points "
        "where it ran: it is faster at both points. torch leads at size = 1024. "
        "mine gives a wrong result at size = 1024."
    )


def test_nobody_is_blamed_for_the_reference():
    run = race_of({"naive": [4, 4, "out_of_memory"], "mine": [1, 1, "unsupported"]})
    assert "naive runs out of memory at size = 1024" in answer(run)
    assert "unsupported" not in answer(run)


def test_a_tolerance_that_was_set_comes_with_its_error():
    times = {"torch": [2, 2, 2], "mine": [1, 1, 1]}
    run = race_of(times, [(256, "mine", "error", 0.31)], tolerances={"mine": 0.5})
    assert "error of up to 0.31, with its tolerance set to 0.5" in answer(run)


def test_a_caption_is_of_what_is_drawn_and_equal_sizes_are_one_axis():
    times = {"torch": [8, 8, 8], "mine": [4, 4, 4], "in_place": [1, 1, "wrong"]}
    with styled(PaperStyle(drop=("in_place",))):
        ((_, figure, caption),) = race_figures(race_of(times, keywords="MNK"))
    assert caption.startswith("mine runs at 2.00× the speed of torch: it is faster at all 3")
    assert "in_place" not in caption
    assert figure.axes[0].get_xlabel() == "M = N = K"
    assert tuple(figure.axes[0].lines[0].get_xdata()) == SIZES


def test_a_share_above_the_roof_has_a_warning_and_no_macro():
    for share in (0.9, 1.38):
        run = race_of({"torch": [1, 1, 1]}, [(256, "torch", "share_of_roof", share)])
        assert ("above 100%" in " ".join(race_summary(run))) == (share > 1)
        assert ("torch_roof_percent_max" in race_numbers(run)) == (share < 1)


def test_a_plot_of_a_speed_up_names_the_peer():
    caption = View(race_of({"torch": [2, 2, 2], "mine": [1, 1, 1]}), "speedup").caption()
    assert caption.startswith("Speed-up over torch against size.") and "preset" not in caption
