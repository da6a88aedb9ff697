"""A profile as a terminal and a notebook show it."""

from __future__ import annotations

import base64
import html
import io
import textwrap
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from ...report import significant
from ...report.theme import themed
from .figures import operator_roofline, operator_times
from .findings import duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .result import TimeProfile

_MOST_ROWS = 15
_PIXELS_PER_INCH = 130
_LONGEST_NAME = 48  # in a terminal


def as_text(found: TimeProfile) -> str:
    parts = [textwrap.fill(_summary(found), 100)]
    for rank, finding in enumerate(found.findings(), 1):
        parts.append(textwrap.fill(f"{rank}. {finding}", 100, subsequent_indent="   "))
    table = _table(found).drop(columns=["subsystem", "GFLOP", "MB"])
    table = table.map(_shortened)
    for name in ("module", "operator", "shapes"):
        table[name] = table[name].str.ljust(max(len(name), table[name].str.len().max()))
    parts.append(table.to_string(index=False, justify="left"))
    return "\n\n".join(parts)


def as_html(found: TimeProfile) -> str:
    """Every name is escaped, and the classes keep Jupyter from reading `$` as mathematics."""
    findings = "".join(f"<li>{html.escape(finding.text)}</li>" for finding in found.findings())
    with pd.option_context("display.max_colwidth", None):
        table = _table(found).to_html(index=False, escape=True, border=0)
    images = "".join(map(_image, _figures(found)))
    body = f"<p>{html.escape(_summary(found))}</p><ol>{findings}</ol>{table}{images}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _summary(found: TimeProfile) -> str:
    device = "GPU" if found.on_gpu else "CPU"
    sentences = [
        f"The {device} is busy for {duration(found.busy_us)}, "
        f"and idle for {duration(found.idle_us)} in between."
    ]
    if found.copy_us > 0.1 * found.idle_us:
        sentences.append(f"For {duration(found.copy_us)} of that, it copies or fills memory.")
    if found.unprofiled_us is not None:
        sentences.append(f"Without the profiler, the work takes {duration(found.unprofiled_us)}.")
    if len(found.earlier):
        calls, time_us = found.earlier["calls"].sum(), found.earlier["time_us"].sum()
        sentences.append(
            f"Kernels that were launched before the trace began are left out: "
            f"{calls:,}, of {duration(time_us)}."
        )
    sentences.append(f"{found.attributed_share:.1%} of the time lands on a module.")
    if found.hardware is None:
        sentences.append("The device is not known, so there are no floors.")
    else:
        rows = found.operators
        known = rows["time_us"][rows["floor_us"].notna()].sum() / max(rows["time_us"].sum(), 1e-9)
        source = f"{found.hardware.key} ({found.hardware.label.lower()})"
        sentences.append(f"{known:.1%} of it has a floor, by the ceilings of {source}.")
    if not found.findings():
        sentences.append("Nothing in what is known would save a hundredth of the time.")
    return " ".join(sentences)


def _table(found: TimeProfile) -> pd.DataFrame:
    """The first rows, and any other that takes more time than they do but has no floor."""
    rows = found.operators.head(_MOST_ROWS)
    others = found.operators.iloc[_MOST_ROWS:]
    hidden = others["floor_us"].isna() & (others["time_us"] > rows["time_us"].median())
    rows = pd.concat([rows, others[hidden].head(_MOST_ROWS)])
    table = rows[["module", "operator", "shapes", "phase", "subsystem"]].astype(object).fillna("")
    numbers = {
        "calls": rows["calls"],
        "time (µs)": rows["time_us"],
        "floor (µs)": rows["floor_us"],
        "excess (µs)": rows["excess_us"],
        "GFLOP": rows["flops"] / 1e9,
        "MB": rows["bytes"] / 1e6,
    }
    for heading, values in numbers.items():
        table[heading] = ["" if pd.isna(value) else significant(value) for value in values]
    for name in ("limit", "note"):
        if rows[name].notna().any():
            table[name] = rows[name].astype(object).fillna("")
    return table


def _shortened(text: str) -> str:
    """Without control characters, which a terminal would act on."""
    text = "".join(filter(str.isprintable, text))
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def _figures(found: TimeProfile) -> Iterator[Figure]:
    if found.hardware and (found.operators["bytes"] > 0).any():
        yield operator_roofline(found.operators, found.peak_tflops, found.hardware.bandwidth_gb_s)
    yield operator_times(found.operators)


def _image(figure: Figure) -> str:
    """A paper's figure is refused for a character that its font lacks. This one is only a view."""
    content = io.BytesIO()
    with themed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure.savefig(content, format="png", dpi=2 * _PIXELS_PER_INCH)
    source = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    return f'<img src="{source}" width="{round(_PIXELS_PER_INCH * figure.get_figwidth())}">'
