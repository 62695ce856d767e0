"""`opstage pack`"""

from functools import partial
from typing import Annotated

import anyio
import typer

from opstage.cli.console import printable, progress
from opstage.cli.options import Deps, Flags, Ops, libraries
from opstage.packing import TIMEOUT, pack


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An .onnx or .ort file, or its hf:// address.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The package to write.")
    ],
    ops: Ops = None,
    flags: Flags = None,
    deps: Deps = None,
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
        listed = libraries(ops, flags, deps)
        anyio.run(partial(pack, model, ops=listed, output=output, timeout=timeout))
    print(printable(output))
