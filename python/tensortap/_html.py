"""The pieces of the HTML forms that notebooks show. All of them take plain text, and escape it."""

import html
from collections.abc import Mapping, Sequence

from tensortap._text import printable

_MOST_ROWS = 200


def paragraph(text: str, title: str = "") -> str:
    lead = f"<strong>{_escaped(title)}</strong> " if title else ""
    return f"<p>{lead}{_escaped(text)}</p>"


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Columns without any value are left out."""
    shown = rows[:_MOST_ROWS]
    columns = dict.fromkeys(key for row in shown for key in row if row[key] is not None)
    head = "".join(f'<th style="text-align:left">{_escaped(name)}</th>' for name in columns)
    body = "".join(f"<tr>{''.join(_cell(row.get(key)) for key in columns)}</tr>" for row in shown)
    more = paragraph(f"{len(rows) - len(shown):,} more rows") if len(rows) > len(shown) else ""
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{more}"


def folded(summary: str, markup: str) -> str:
    return f"<details><summary>{_escaped(summary)}</summary>{markup}</details>"


def section(*parts: str) -> str:
    """These classes keep Jupyter from reading a name with dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _cell(value: object) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    side = "right" if isinstance(value, int | float) else "left"
    return f'<td style="text-align:{side}">{_escaped(text)}</td>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
