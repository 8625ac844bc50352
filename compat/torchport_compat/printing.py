"""Plain text tables and counts. They need no library, so commands start quickly."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torchport_compat.errors import printable

_WIDEST_COLUMN = 110  # one very long name should not push every row aside


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Align the cells, to the left except in the columns numbered in `right`."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{'>' if i in right else '<'}{n}}}" for i, n in enumerate(widths))
    return "\n".join(layout.format(*row).rstrip() for row in cells)


def listed(
    items: Iterable[object], most: int = 4, separator: str = ", ", *, from_end: bool = False
) -> str:
    """The first few items, or the last few, and how many more there are.

    Example:
        >>> listed("abcde", most=2)
        'a, b and 3 more'
    """
    items = list(items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(map(str, items[-most:] if from_end else items[:most])) + more


def first_lines(
    items: Sequence[Any], most: int, more: str = "... and {} more", line: Callable[[Any], str] = str
) -> list[str]:
    """A line for each of the first few items, and then `more` with the number left out, if any."""
    lines = [line(item) for item in items[:most]]
    return [*lines, more.format(len(items) - most)] if len(items) > most else lines


def counted(count: int, noun: str) -> str:
    """Write "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_text(shape: Sequence[int | None] | None, unknown: str = "shape not recorded") -> str:
    """A shape with a question mark for each free size, or `unknown` if even its rank is free."""
    if shape is None:
        return unknown
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def byte_size(size: float) -> str:
    """Write "512 B" or "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
