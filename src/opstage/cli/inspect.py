"""`opstage inspect`"""

import json
from typing import Annotated

import anyio
import msgspec
import typer

from opstage.cli.console import one_line, print_table, progress
from opstage.cli.options import Deps, Flags, Lower, Ops, Trust, libraries, trusted
from opstage.device.stats import PrecisionStatus
from opstage.loader.hub import local_path
from opstage.loader.packages.inspection import Facts, File, LibraryFacts, ModelFacts, inspect
from opstage.runtime import open_runtime


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A model, an op library or a package.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    precision: Lower = None,
    ops: Ops = None,
    flags: Flags = None,
    deps: Deps = None,
    trust: Trust = None,
) -> None:
    """Show a file's signature, ops, libraries and digests, without running any of its code.

    With --precision it also loads the model, and shows what the tuned kernels replace.

    \b
    Examples:
      opstage inspect model.opstage
      opstage inspect model.onnx --precision int8
    """
    listed = libraries(ops, flags, deps)
    if (listed or trust) and not precision:
        raise typer.BadParameter("--ops and --trust are for the load that --precision makes")

    async def load() -> PrecisionStatus | None:
        async with open_runtime() as runtime:
            model = await runtime.load(file, ops=listed, trust=trusted(trust), precision=precision)
            return (await model.stats()).precision

    with progress(f"Reading {file}"):
        facts = inspect(local_path(file), file)
        status = anyio.run(load) if precision else None
    if as_json:
        more = {"precision": msgspec.to_builtins(status)} if status else {}
        return print(json.dumps(msgspec.to_builtins(facts) | more, indent=2))
    _print_facts(facts)
    if status:
        _print_precision(status)


def _print_precision(status: PrecisionStatus) -> None:
    rows = [("arithmetic replaced", f"{status.share:.1%}")]
    rows += ((f"  {kernel}", f"{share:.1%}") for kernel, share in status.kernels.items())
    if status.share:
        rows.append(("instruction set", status.instruction_set))
        rows.append(("error", f"{status.error:.2g}, on {status.checked_on} inputs"))
    if status.note:
        rows.append(("note", status.note))
    print_table(("Precision", status.requested), rows)


def _print_facts(facts: Facts) -> None:
    kind = f"{facts.kind}, format {facts.format}" if facts.format else facts.kind
    print(one_line(f"{facts.file.name}: {kind}, {facts.file.size:,} bytes"))
    print(f"SHA-256 {facts.file.sha256}")
    files: list[File] = []
    if model := facts.model:
        _print_model(model)
        files += [model.graph, *model.data] if facts.kind == "package" else model.data
    for library in facts.libraries:
        _print_library(library)
        files += library.parts if facts.kind == "package" else library.parts[1:]
    states = ((s.node, f"{s.domain}::{s.name}", f"{s.size:,}", s.sha256) for s in facts.states)
    print_table(("State of node", "Op", "Bytes", "SHA-256"), states)
    names = ((f.name.removesuffix(f"/{f.sha256}"), f"{f.size:,}", f.sha256) for f in files)
    print_table(("Part", "Bytes", "SHA-256"), names)


def _print_model(model: ModelFacts) -> None:
    if model.format == "ort":
        print("\nIts signature and ops are unknown: the .ort format is read only when it loads.")
    for title, values in ("Input", model.inputs), ("Output", model.outputs):
        rows = ((v.name, v.type + (" (optional)" if v.optional else "")) for v in values or ())
        print_table((title, "Type"), rows)
    domains: dict[str, list[str]] = {}
    for op in model.ops or ():
        domains.setdefault(op.domain or "ai.onnx", []).append(op.name)
    print_table(("Domain", "Ops used"), ((d, ", ".join(ops)) for d, ops in domains.items()))
    values_ = ((k, v if len(v) <= 80 else f"{v[:77]}...") for k, v in model.metadata.items())
    print_table(("Metadata", "Value"), values_)


def _print_library(library: LibraryFacts) -> None:
    rows = [("digest", library.digest), ("machine", library.machine)]
    rows.append(("needs", ", ".join(library.needs) or "nothing"))
    rows += ((f"{op.domain}::{op.name}", op.signature) for op in library.ops)
    if library.unknown_ops or not library.ops:
        rows.append(("ops", f"unknown: {library.unknown_ops}" if library.unknown_ops else "none"))
    print_table(("Library", library.name), rows)
