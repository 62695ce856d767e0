"""`opstage compare`"""

import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import anyio
import msgspec
import typer

from opstage.cli.console import one_line, print_table, progress
from opstage.cli.options import Deps, Flags, Ops, Trust, libraries, trusted
from opstage.cli.tensors import Given, name_inputs, read_inputs
from opstage.device.precision.error import lowest_cosine, relative_errors, sample
from opstage.device.stats import PrecisionStatus
from opstage.model import Model
from opstage.options import PRECISIONS
from opstage.runtime import open_runtime

EXPORTED = "as exported"
_ROUNDS = 5
"""The precisions take turns, so that a change in the machine's speed falls on them all."""


class Result(msgspec.Struct, frozen=True):
    precision: str
    seconds: float
    """For one request, with no other running."""
    errors: dict[str, float]
    lowest_cosines: dict[str, float]
    status: PrecisionStatus | None


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An .onnx file, an hf:// address or a package.")
    ],
    requests: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="One request in each: a .npz file or a JSON object that names its inputs, or a "
            ".npy file for a model with one input.",
        ),
    ],
    ops: Ops = None,
    flags: Flags = None,
    deps: Deps = None,
    trust: Trust = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="NAME", help="Compare only this output. May be repeated."),
    ] = None,
    warmup: Annotated[
        bool, typer.Option("--warmup", help="Give the requests to each load as its warm-up.")
    ] = False,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="About how long to time each precision.")
    ] = 1.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show the speed and the error of each precision, on your own inputs.

    \b
    Example:
      opstage compare model.onnx requests/*.npz
    """
    given = [read_inputs([file]) for file in requests]
    options = {"ops": libraries(ops, flags, deps), "trust": trusted(trust)}
    with progress(f"Loading {model}") as describe:
        results = anyio.run(compare, model, given, options, only, warmup, seconds, describe)
    if as_json:
        return print(json.dumps(json.loads(msgspec.json.encode(results)), indent=2))
    titles = "Precision", "Replaced", "A request", "Speed", "Error", "Lowest cosine", "Of output"
    print_table(titles, (_row(result, results[0]) for result in results))
    for result in results:
        if result.status and result.status.note:
            print(one_line(f"{result.precision}: {result.status.note}"))


async def compare(
    source: str,
    given: Sequence[Given],
    options: dict[str, Any],
    only: list[str] | None,
    warmup: bool,
    seconds: float,
    describe: Callable[[str], None],
) -> list[Result]:
    """The first result is the model's as it was exported."""

    async def timed(model: Model) -> float:
        start, passes = time.perf_counter(), 0
        while not passes or time.perf_counter() - start < seconds / _ROUNDS:
            for request in requests:
                await model.run(request, outputs=only)
            passes += 1
        return (time.perf_counter() - start) / passes / len(requests)

    async with open_runtime() as runtime:
        models = {EXPORTED: await runtime.load(source, **options)}
        requests = [name_inputs(each, models[EXPORTED].inputs) for each in given]
        answers = {}
        for name in (EXPORTED, *PRECISIONS):
            describe(f"Running {source} in {name}")
            if name not in models:
                examples = requests if warmup else ()
                models[name] = await runtime.load(
                    source, precision=name, warmup=examples, **options
                )
            answers[name] = [sample(await models[name].run(r, outputs=only)) for r in requests]
        describe(f"Timing {source}")
        rounds = [{name: await timed(m) for name, m in models.items()} for _ in range(_ROUNDS)]
        results, right = [], answers[EXPORTED]
        for name, model in models.items():
            errors = relative_errors(right, answers[name])
            cosines = {output: lowest_cosine(right, answers[name], output) for output in errors}
            median = statistics.median(each[name] for each in rounds)
            results.append(Result(name, median, errors, cosines, (await model.stats()).precision))
        return results


def _row(result: Result, plain: Result) -> list[str]:
    speed = [f"{result.seconds * 1e3:,.2f} ms", f"{plain.seconds / result.seconds:.2f}x"]
    share = result.status.share if result.status else 0
    row = [result.precision, f"{share:.0%}" if result.status else "", *speed]
    if not (share and result.errors):
        return [*row, "", "", ""]
    worst = max(result.errors, key=result.errors.__getitem__)
    cosine = result.lowest_cosines[worst]
    return [
        *row,
        f"{result.errors[worst]:.2g}",
        "" if math.isnan(cosine) else f"{cosine:.5f}",
        worst,
    ]
