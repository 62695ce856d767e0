"""`opstage run`"""

from pathlib import Path
from typing import Annotated

import anyio
import typer

from opstage.cli.console import progress
from opstage.cli.options import Deps, Flags, Lower, Ops, Trust, libraries, trusted
from opstage.cli.tensors import SUFFIXES, name_inputs, read_inputs, to_json, write_outputs
from opstage.runtime import open_runtime
from opstage.values import Outputs


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="An .onnx or .ort file, an hf:// address or a package."
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]FILE",
            help="Inputs in .npy, .npz or JSON files; - is standard input. A .npz file or a JSON "
            "object names its inputs, and a model's only input needs no name.",
        ),
    ] = None,
    ops: Ops = None,
    flags: Flags = None,
    deps: Deps = None,
    trust: Trust = None,
    precision: Lower = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write a .npz, .npy or .json file instead."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="NAME", help="Give only this output. May be repeated."),
    ] = None,
) -> None:
    """Run a model once, and print its outputs as JSON.

    \b
    Examples:
      opstage run model.onnx x.npy --ops scale.cpp
      opstage run model.onnx ids=ids.npy mask=mask.npy -o outputs.npz
      echo '{"x": [1, 2, 3]}' | opstage run model.opstage - --trust
    """
    if output and output.suffix.lower() not in SUFFIXES:
        raise typer.BadParameter(f"{output} must end in .npz, .npy or .json", param_hint="--output")
    given, listed = read_inputs(inputs or ()), libraries(ops, flags, deps)

    async def run() -> Outputs:
        with progress(f"Loading {model}") as describe:
            async with open_runtime() as runtime:
                loaded = await runtime.load(
                    model, ops=listed, trust=trusted(trust), precision=precision
                )
                describe(f"Running {model}")
                return await loaded.run(name_inputs(given, loaded.inputs), outputs=only)

    outputs = anyio.run(run)
    if output:
        write_outputs(outputs, output)
    else:
        print(to_json(outputs))
