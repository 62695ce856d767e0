"""`opstage build`"""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from opstage.cli.console import progress
from opstage.cli.options import Deps, Flags, split_flags
from opstage.loader.build.builder import build_ops, is_cached, is_source
from opstage.loader.files import atomically
from opstage.loader.libraries.recipe import link_flags


def command(
    sources: Annotated[
        list[Path], typer.Argument(metavar="SOURCE", help="C, C++ and CUDA files, for one library.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Copy the library to this path."),
    ] = None,
    flags: Flags = None,
    deps: Deps = None,
) -> None:
    """Compile an op library, and print its path.

    Builds are cached, so nothing is compiled unless a flag, the compiler or a file it read has
    changed. $CC and $CXX choose the compilers.

    \b
    Example:
      opstage build scale.cpp -o libscale.so --flags="-O3 -march=native"
    """
    if output and is_source(output):
        raise typer.BadParameter(f"{output} is named like a source", param_hint="--output")
    with progress(f"Building {', '.join(source.name for source in sources)}"):
        library = build_ops(sources, [*split_flags(flags), *link_flags(deps or [])])
    if output:
        with atomically(output) as file:
            shutil.copy(library, file.name)
    elif not is_cached(library):
        raise ValueError(
            "the cache is off or cannot keep the library; give it a place with --output"
        )
    print(output or library)
