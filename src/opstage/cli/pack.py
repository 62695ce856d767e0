"""`opstage pack`"""

import os
from functools import partial
from typing import Annotated

import anyio
import typer

from opstage.cli.console import printable, progress
from opstage.cli.options import Ops
from opstage.errors import LoadError
from opstage.loader.build.builder import is_source
from opstage.loader.libraries.bundle import Library, read_bundle, read_file
from opstage.loader.libraries.elf import Elf
from opstage.packing import TIMEOUT, pack


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An .onnx or .ort file.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The package to write.")
    ],
    ops: Ops = None,
    deps: Annotated[
        list[str] | None,
        typer.Option(
            "--deps", metavar="LIB", help="A shared library that the ops need. May be repeated."
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", min=0, help="When to give up.")
    ] = TIMEOUT,
) -> None:
    """Put a model, its external data, its op libraries and their state in one file.

    This runs the libraries' code. Dependencies that a library finds through $ORIGIN go in too.

    \b
    Example:
      opstage pack model.onnx --ops libscale.so -o model.opstage
    """
    with progress(f"Packing {model}"):
        libraries = [_with_deps(path, deps or []) for path in ops or []]
        for unused in set(deps or []).difference(*(library.deps for library in libraries)):
            raise LoadError(f"no library of --ops needs {unused}; drop it from --deps")
        anyio.run(partial(pack, model, ops=libraries, output=output, timeout=timeout))
    print(printable(output))


def _with_deps(path: str, deps: list[str]) -> Library:
    """The library, with those of `deps` that it needs. A source is linked to them all."""
    if is_source(path) or not deps:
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
