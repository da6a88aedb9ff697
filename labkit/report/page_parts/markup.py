"""Text and Markdown as HTML. Whatever a run's files hold is shown as text, without local paths."""

from __future__ import annotations

import html
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from ...paths import public_text

# Links, images and HTML are left off.
MARKDOWN = MarkdownIt("zero").enable(["heading", "list", "table", "escape", "entity"])
MARKDOWN.add_render_rule("text", lambda _, tokens, at, *__: as_html(tokens[at].content))


def as_html(text: str) -> str:
    """Escape `text`. JSON can hold half of a character, which becomes a question mark."""
    return html.escape(public_text(text.encode(errors="replace").decode()))


def tokens_as_html(tokens: Sequence[Token]) -> str:
    return str(MARKDOWN.renderer.render(tokens, MARKDOWN.options, {}))


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as `one run` or `3 runs`."""
    return f"one {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def scrolling(table: str, label: str) -> str:
    """Put a table in a box that scrolls sideways, by touch or by keyboard."""
    return f'<div class="scrolls" tabindex="0" role="region" aria-label="{label}">{table}</div>'
