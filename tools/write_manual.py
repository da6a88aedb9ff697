"""Rewrite the generated parts of the README and the manual.

    python tools/write_manual.py            # rewrite them
    python tools/write_manual.py --check    # write nothing, and exit with 1 if one is out of date

A generated region of a page names a function of `WRITERS`, and the arguments to call it with:

    <!-- generated: stored_table memory_hierarchy levels -->
    ...
    <!-- end -->
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import click
from manual import ROOT, api, commands, headlines, studies, tables
from manual.start_page import start_page

REGION = re.compile(r"^<!-- generated: ([^\n]*) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)
WRITERS: dict[str, Callable[..., str]] = {
    writer.__name__: writer
    for writer in (
        api.api_reference,
        commands.command_reference,
        headlines.headline,
        headlines.headline_table,
        studies.drawn_files,
        studies.first_findings,
        studies.nth_finding,
        studies.parameters,
        studies.stored_table,
        tables.backend_ratios,
        tables.cost_errors,
        tables.lever_configurations,
        tables.split_efficiencies,
        tables.split_ratios,
        tables.split_shapes,
        tables.tiering_speedups,
    )
}


def write_region(region: re.Match[str]) -> str:
    name, *arguments = region[1].split()
    text = WRITERS[name](*arguments)
    return f"<!-- generated: {region[1]} -->\n\n{text.strip()}\n\n<!-- end -->"


def pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "start.ipynb", *sorted(ROOT.glob("docs/**/*.md"))]


@click.command(help="Rewrite the generated parts of the README and the manual.")
@click.option("--check", is_flag=True, help="Only name the pages that are out of date.")
def main(check: bool) -> None:
    outdated = []
    for page in pages():
        old = page.read_text(encoding="utf-8")
        new = start_page() if page.suffix == ".ipynb" else REGION.sub(write_region, old)
        if new == old:
            continue
        outdated.append(str(page.relative_to(ROOT)))
        if not check:
            page.write_text(new, encoding="utf-8")

    if check and outdated:
        raise click.ClickException(
            f"out of date: {', '.join(outdated)}. Run: python tools/write_manual.py"
        )
    for name in outdated:
        print(f"Wrote {name}")


if __name__ == "__main__":
    main()
