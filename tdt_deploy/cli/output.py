"""The terminal. Markup is off, so that a file named `[red].onnx` stays text."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from tdt_deploy.spec import Progress

_UNWRAPPED = 1_000


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", left: int = 1) -> None:
    """The first `left` columns hold text, and the others numbers. Empty headers give no header row."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headers))
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if title:
        click.secho(title, bold=True)
    console = _console()
    with console.capture() as drawn:
        console.print(table)
    click.echo("".join(line.rstrip() + "\n" for line in drawn.get().splitlines()))


def show_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        click.echo(f"Note: {note}")


def log_line() -> Callable[[str], None]:
    """Get it before a bar is drawn. The bar then stands in for sys.stdout, and keeps lines above itself."""
    on_terminal = sys.stdout.isatty()
    return lambda line: click.echo(line, file=sys.stdout if on_terminal else None)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on stderr that leaves no trace, and is silent when stderr is not a terminal."""
    console = _console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    # No refresh thread: it would compete with whatever is being timed.
    with bars.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        drawn = ("", 0.0)

        def update(label: str, done: float, total: float | None) -> None:
            nonlocal drawn
            if label != drawn[0] or bar.get_time() - drawn[1] > 0.1:
                drawn = (label, bar.get_time())
                bar.update(task, description=label, completed=done if total else 0, total=total, refresh=True)

        yield update
