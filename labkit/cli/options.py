"""What the commands share: kinds of option, checks of them, and messages."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from ..errors import Refused

Decorator = Callable[[Callable[..., Any]], Any]

device_option = click.option("--device", default="auto", help="Choose cpu, mps, cuda or cuda:N.")
style_option = click.option(
    "--style",
    metavar="NAME_OR_FILE",
    help="Draw for a venue: neurips, icml, ieee, acm, or a YAML file of your own.",
)


class Commands(click.Group):
    """Refuses a flag that lacks its value, where click would take the next flag as that value.

    With an empty shell variable, `--out $DIR --fail-on-regression` would else turn the gate off.
    """

    def resolve_command(self, context: click.Context, args: list[str]) -> Any:
        name, command, words = super().resolve_command(context, args)
        parameters = command.get_params(context) if command else []
        options = [each for each in parameters if isinstance(each, click.Option)]
        by_flag = {flag: option for option in options for flag in option.opts}
        for at, word in enumerate(itertools.takewhile(lambda word: word != "--", words)):
            option = by_flag.get(word)
            if option is None or option.is_flag:
                continue
            for value in words[at + 1 : at + 1 + option.nargs]:
                if value.startswith("--") or value in by_flag:
                    wanted = option.make_metavar(context)
                    raise Refused(f"{word} takes {wanted}, but the flag {value} follows too soon")
        return name, command, words


def user_path(text: str | Path) -> Path:
    """The type of a path. A shell leaves the `~` of `--out=~/runs` for the program to expand."""
    return Path(text).expanduser()


def overwrite_option(description: str) -> Decorator:
    return click.option("--overwrite", is_flag=True, help=description)


@contextlib.contextmanager
def in_style(style: str | None) -> Iterator[None]:
    """Put the style of `--style` in force, and name the series in it that no figure had."""
    if style is None:
        yield
        return
    from ..report.styling import styled

    with styled(style, say=complain):
        yield


def assignments(words: Iterable[str]) -> dict[str, str]:
    """Split words such as `batch_size=8` into names and values."""
    values = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise Refused(f"write {word!r} as NAME=VALUE, such as batch_size=8")
        values[name] = value
    return values


def check_writable(file: Path, may_replace: bool) -> None:
    """Refuse before a long job starts, if its result could not be saved as `file`."""
    if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise Refused(f"{file} cannot be written: name a file in a folder that exists")
    if file.exists() and not may_replace:
        raise Refused(f"{file} exists; pass --overwrite to replace it")


def tell(line: str) -> None:
    """Print progress on standard error. Standard output is for results, which may be piped."""
    print(line, file=sys.stderr, flush=True)


def complain(message: object) -> None:
    tell(f"labkit: {message}")
