"""The options that several commands share."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from opstage.errors import LoadError
from opstage.loader.build.builder import is_source
from opstage.loader.libraries.bundle import read_bundle, read_file
from opstage.loader.libraries.elf import Elf
from opstage.loader.libraries.recipe import Library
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
Flags = Annotated[
    list[str] | None,
    typer.Option("--flags", metavar="TEXT", help="Compiler and linker flags for the sources."),
]
Deps = Annotated[
    list[str] | None,
    typer.Option(
        "--deps", metavar="LIB", help="A shared library that the ops need. May be repeated."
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


def libraries(
    ops: list[str] | None, flags: list[str] | None, deps: list[str] | None
) -> list[Library]:
    """What `--ops`, `--flags` and `--deps` mean as `ops=`."""
    paths, words = ops or [], split_flags(flags)
    if words and not any(map(is_source, paths)):
        raise typer.BadParameter("--ops lists no source to build", param_hint="--flags")
    found = [
        Library(path, deps or [], flags=words) if is_source(path) else _with_deps(path, deps or [])
        for path in paths
    ]
    for unused in set(deps or []).difference(*(library.deps for library in found)):
        raise LoadError(f"no library of --ops needs {unused}; drop it from --deps")
    return found


def _with_deps(path: str, deps: list[str]) -> Library:
    """The library, with those of `deps` that it needs."""
    if not deps:
        return Library(path, deps)
    names = {dep: {os.path.basename(dep), Elf(read_file(dep, dep), dep).soname} for dep in deps}
    library = Library(path)
    while True:
        elves = (Elf(part.data, part.name) for part in read_bundle(library).parts)
        needed = {os.path.basename(name) for elf in elves for name in elf.needed}
        more = [dep for dep in names if names[dep] & needed and dep not in library.deps]
        if not more:
            return library
        library = Library(path, [*library.deps, *more])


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
