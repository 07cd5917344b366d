"""Figures and clients' text, for a terminal."""

from rich import box
from rich.table import Column, Table
from rich.text import Text


def plain(text: str) -> Text:
    """Neither markup nor escape codes take effect."""
    return Text(text if text.isprintable() else ascii(text)[1:-1])


def ago(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def new_table(*headers: str) -> Table:
    """A header that starts with > is that of a column of figures."""
    columns = (
        Column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
        for header in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
