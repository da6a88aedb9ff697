"""A profile as a terminal and a notebook show it."""

from __future__ import annotations

import base64
import html
import io
import textwrap
import warnings
from collections.abc import Iterable, Sequence

import pandas as pd
from matplotlib.figure import Figure

from ...report import significant
from ...report.theme import themed
from .findings import Finding

_MOST_ROWS = 15
_PIXELS_PER_INCH = 130
_LONGEST_NAME = 48  # in a terminal


def as_text(summary: str, findings: Sequence[Finding], operators: pd.DataFrame) -> str:
    parts = [textwrap.fill(summary, 100)]
    for rank, finding in enumerate(findings, 1):
        parts.append(textwrap.fill(f"{rank}. {finding}", 100, subsequent_indent="   "))
    table = _table(operators).drop(columns=["subsystem", "GFLOP", "MB"])
    table = table.map(_shortened)
    for name in ("module", "operator", "shapes"):
        table[name] = table[name].str.ljust(max(len(name), table[name].str.len().max()))
    parts.append(table.to_string(index=False, justify="left"))
    return "\n\n".join(parts)


def as_html(
    summary: str, findings: Sequence[Finding], operators: pd.DataFrame, figures: Iterable[Figure]
) -> str:
    """Every name is escaped, and the classes keep Jupyter from reading `$` as mathematics."""
    items = "".join(f"<li>{html.escape(finding.text)}</li>" for finding in findings)
    with pd.option_context("display.max_colwidth", None):
        table = _table(operators).to_html(index=False, escape=True, border=0)
    images = "".join(map(_image, figures))
    body = f"<p>{html.escape(summary)}</p><ol>{items}</ol>{table}{images}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _table(operators: pd.DataFrame) -> pd.DataFrame:
    """The first rows, and any other that takes more time than they do but has no floor."""
    rows = operators.head(_MOST_ROWS)
    others = operators.iloc[_MOST_ROWS:]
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


def _image(figure: Figure) -> str:
    """A paper's figure is refused for a character that its font lacks. This one is only a view."""
    content = io.BytesIO()
    with themed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure.savefig(content, format="png", dpi=2 * _PIXELS_PER_INCH)
    source = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    return f'<img src="{source}" width="{round(_PIXELS_PER_INCH * figure.get_figwidth())}">'
