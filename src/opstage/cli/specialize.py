"""`opstage specialize`"""

from pathlib import Path
from typing import Annotated

import typer

from opstage.cli.console import print_error, printable, progress
from opstage.cli.options import Deps, Flags, split_flags
from opstage.loader.build.builder import find_source
from opstage.loader.libraries.recipe import Library
from opstage.loader.static.kernels import MAX_KERNELS
from opstage.loader.static.profile import read_profile
from opstage.loader.static.specialize import TOP, make_kernels


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE", help="The C and C++ files of one library.")
    ],
    profile: Annotated[
        str, typer.Option("--profile", metavar="FILE", help="From model.save_shape_profile.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to put the kernels.")
    ],
    flags: Flags = None,
    deps: Deps = None,
    top: Annotated[
        int,
        typer.Option(
            "--top", metavar="N", min=1, max=MAX_KERNELS, help="The most kernels to compile."
        ),
    ] = TOP,
    allow_statics: Annotated[
        bool,
        typer.Option("--allow-statics", help="Let each kernel have its own static variables."),
    ] = False,
) -> None:
    """Compile an op again for its most frequent shapes, and for this CPU.

    Give the --flags and --deps that the library was built with.
    `await runtime.reselect_static_kernels(DIR)` then puts the kernels to work.

    \b
    Example:
      opstage specialize conv.cpp --profile shapes.json -o kernels
    """
    words, recorded = split_flags(flags), read_profile(profile)
    for source in sources:
        find_source(source)
    with progress(f"Specializing {', '.join(sources)}"):
        outcome = make_kernels(
            Library(sources, deps or [], flags=words), recorded, output, top, allow_statics
        )
    for sample, path in outcome.kernels:
        print(printable(f"{path}: {sample}, seen {sample.count:,} times"))
    for warning in outcome.warnings:
        print_error(f"warning: {warning}")
