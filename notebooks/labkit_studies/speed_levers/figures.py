"""The study's figures. Each function returns those that the run has rows for, by name.

With each figure comes its caption.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit import report
from labkit.equilibrium import LEVERS
from labkit.report import listed, paragraph, two_panels
from labkit.results import Run

from . import findings
from .configurations import PEERS
from .results import Results, scientific
from .words import EP, label, phrase, words

Captioned = dict[str, tuple[Figure, str]]

# For each curve, the configuration that was traced. `t80` is `base`, followed for twice as long.
_TRACED = {"base": "t80", "tuned": "tuned", "implicit": "implicit"}


def ablation(results: Results) -> Captioned:
    """`step_time`, `pareto` and `effects`."""
    rows = results.run.results.query("suite == 'step'")
    what = results.shown, PEERS, results.cosines, _words([*LEVERS, *results.shown])
    setting = paragraph(EP, results.setting, "The first batch is timed, with cold caches.")
    figures = report.ablation_figures(rows, "", *what)
    captions = report.ablation_captions(rows, setting, *what)
    return {name: (figure, captions[name]) for name, figure in figures.items()}


def convergence(results: Results, tolerance: float) -> Captioned:
    run, p = results.run, results.parameters
    if run.results.query("suite == 'convergence' and status == 'ok'").empty:
        return {}
    with two_panels(1.65, legend_height_in=0.45) as (figure, (free, nudged)):
        # `implicit` has the same free phase as plain steps.
        _draw_curves(free, run, "true_residual", ["base", "tuned"])
        _draw_curves(nudged, run, "adjoint_error", list(_TRACED))
        free.set(title="(a) Free phase", ylabel="residual |F| / |z|")
        nudged.set(title="(b) Nudged phase", ylabel="relative error of λ")
        guide = {"color": "0.4", "linewidth": 0.6}
        free.axhline(tolerance, linestyle="-.", label="threshold", **guide)
        for ax, budget in ((free, p.free_steps), (nudged, p.nudged_steps)):
            ax.axvline(budget, linestyle=":", label="plain budget", **guide)
            report.plain_log(ax.yaxis, report.log_steps(*ax.get_ylim()))
            if ax.get_ylim()[0] < 1e-4:  # where plain numbers would change their form
                ax.yaxis.set_major_formatter(lambda y, _: scientific(y))
        report.legend(figure)
    caption = paragraph(
        _final_residuals(run),
        "Curves follow the first batch, and end in a marker. The residual is computed in float64, "
        "and the error is against the exact adjoint λ.",
        f"The curves of {phrase('base')} run to twice its budget." if _shown(["base"]) else "",
        EP,
        results.setting,
    )
    return {"convergence": (figure, caption)}


def memory(results: Results) -> Captioned:
    names = [name for name, curve in results.memory_by_budget().items() if len(curve) > 1]
    if not names:
        return {}
    rows = results.run.rows("gradient_memory", variant=names).sort_values("budget")
    rows["budget"] = rows["budget"].map("{:.0f}".format)  # groups, in which equal values lie apart
    with report.new_figure(report.COLUMN_IN, 2.5) as (figure, ax):
        report.draw_points(ax, rows, ["budget"], names, scale=2**-20, log=True, words=_words(names))
        ax.set(xlabel="budget of free steps", ylabel="gradient's peak memory (MiB)")
        report.legend(figure)
    caption = paragraph(
        findings.memory_growth(results, _shown(names)),
        "Each marker is one measurement, without the penalties and the update.",
        EP,
        results.setting,
    )
    return {"memory": (figure, caption)}


def _words(names: Iterable[str]) -> dict[str, str]:
    return {name: words(name) for name in names}


def _shown(names: list[str]) -> list[str]:
    return report.shown_series(names, _words(names))


def _draw_curves(ax: Axes, run: Run, metric: str, names: list[str]) -> None:
    for name in _shown(names):
        curve = run.values(metric, "step", variant=_TRACED[name], suite="convergence").sort_index()
        if len(curve):
            color, marker = report.style_of(name)
            line = "--" if name in PEERS else "-"
            (drawn,) = ax.plot(curve.index, curve, line, color=color, label=label(name))
            drawn.set(marker=marker, markevery=[-1], markersize=3)  # on the last point only
    ax.set(xlabel="step", yscale="log", xlim=(0, None))
    ax.grid(axis="y")


def _final_residuals(run: Run) -> str:
    each = []
    for name in _shown(["tuned", "base"]):
        curve = run.values("true_residual", "step", variant=_TRACED[name], suite="convergence")
        if len(curve):
            last = curve.index.max()
            residual = np.format_float_positional(curve[last], 2, fractional=False, trim="-")
            each.append(f"{residual} after {last:,} steps of {phrase(name)}")
    return f"The free phase's residual is {listed(each)}." if each else ""
