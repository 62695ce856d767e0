"""What commands print. Results go to stdout; progress and errors go to stderr."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

out = Console(markup=False, emoji=False, highlight=False)
"""For tables. Pass text from a user's files through `printable` first."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, but for newlines and tabs."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def print_error(message: str) -> None:
    print(f"opstage: {printable(message.rstrip())}", file=sys.stderr)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(f"warning: {record.getMessage()}")


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Print what a Python program would find in its log."""
    (log := logging.getLogger("opstage")).addHandler(handler := _Warnings(logging.WARNING))
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def progress(description: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner and a clock, if stderr is a terminal. Yields a way to change the words."""
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as display:
        task = display.add_task(printable(description))
        yield lambda words: display.update(task, description=printable(words))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Never wrapped or cut to the terminal's width, so that a digest can be copied."""
    lines = [[one_line(text) for text in row] for row in (titles, *rows)]
    if len(lines) > 1:
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * cell_len(title) for title in lines[0]])
        print()
        for line in lines:
            cells = (c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True))
            print("  ".join(cells).rstrip())


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
