"""The options that several commands share."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from opstage.loader.build.builder import is_source
from opstage.options import Precision

_ALL = "all"

Ops = Annotated[
    list[str] | None,
    typer.Option(
        "--ops",
        metavar="LIB...",
        help="Op libraries (.so), or C or C++ sources to build. May be repeated.",
    ),
]
Trust = Annotated[
    list[str] | None,
    typer.Option(
        "--trust",
        metavar="[DIGEST...]",
        help="Run a package's native code: all of it, or only the libraries with these SHA-256s.",
    ),
]
Lower = Annotated[
    Precision | None,
    typer.Option("--precision", help="Load the model with its products in this precision."),
]


def trusted(values: Sequence[str] | None) -> bool | list[str]:
    """What `--trust` means as `trust=`."""
    return False if not values else _ALL in values or list(values)


def split_flags(texts: Iterable[str] | None) -> list[str]:
    try:
        return [word for text in texts or () for word in shlex.split(text)]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--flags") from None


def spread(words: Iterable[str]) -> list[str]:
    """Spell `--ops a.so b.so` and `--trust [DIGEST...]` with one value an option, as typer wants.

    A list ends at the first word that cannot be of its kind, so a model's path may follow it.
    """
    rest, done = list(words), []
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if word not in ("--ops", "--trust") or (word == "--ops" and not rest):
            done.append(word)
            continue
        values = [rest.pop(0)] if word == "--ops" else []
        while rest and (_is_library if word == "--ops" else _is_digest)(rest[0]):
            values.append(rest.pop(0))
        done += [f"{word}={value}" for value in values or [_ALL]]
    return done + rest


def _is_library(word: str) -> bool:
    return word[:1] != "-" and (is_source(word) or bool(re.search(r"\.so(\.\d+)*$", word)))


def _is_digest(word: str) -> bool:
    """True of a mistyped or empty digest too: that must be refused, and not mean "trust all"."""
    return bool(re.fullmatch(r"(sha256:)?[0-9a-fA-F]*|\w{60,}", word))
