"""The `opstage` command.

Each command is a module with a typer function named `command`, listed in `COMMANDS`. It

- declares `ops: Ops = None` and `trust: Trust = None` from `opstage.cli.options`, and gives `load`
  `ops=libraries(ops, flags, deps)` and `trust=trusted(trust)`;
- prints through `opstage.cli.console`, which never reads text as markup, and puts long work inside
  `with progress("Loading x"):`;
- fails by raising an `OpstageError`, `OSError` or `ValueError`, whose message `main` prints.

Tests call `invoke`, which returns the status.
"""

import importlib
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from opstage.cli.console import print_error, showing_warnings
from opstage.cli.options import spread
from opstage.errors import OpstageError
from opstage.loader.files import remove_scratch

COMMANDS = "run compare build include-dir pack inspect specialize serve cache".split()


def main(argv: Sequence[str] | None = None) -> NoReturn:
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, _end)
    sys.exit(invoke(sys.argv[1:] if argv is None else argv))


def _end(number: int, _: object) -> None:
    """Die of the signal, as by default, but leave no half-written file."""
    remove_scratch()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def invoke(argv: Sequence[str]) -> int:
    """Run a command. The status is 1 if it fails, and 2 if its arguments are wrong."""
    words = spread(argv) or ["--help"]
    try:
        command = typer.main.get_command(_app())
        with nullcontext() if words[0] == "serve" else showing_warnings():  # That has a log.
            return int(command(words, prog_name="opstage", standalone_mode=False) or 0)
    except typer.TyperException as error:
        name = f" {words[0]}" if words[0] in COMMANDS else ""
        print_error(f"{error.format_message()} (see 'opstage{name} --help')")
        return error.exit_code
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (OpstageError, ValueError) as error:
        print_error(str(error))
    return 1


def _app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    for name in COMMANDS:
        module = importlib.import_module(f"opstage.cli.{name.replace('-', '_')}")
        app.command(name)(module.command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opstage {version('opstage')}")
        raise typer.Exit


def _top(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run, package and serve ONNX models that bring their own native ops."""
