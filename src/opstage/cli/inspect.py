"""`opstage inspect`"""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
import typer
from rich.cells import cell_len

from opstage.cli.console import printable, progress
from opstage.loader.hub import local_path
from opstage.loader.packages.inspection import Facts, File, LibraryFacts, ModelFacts, inspect


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A model, an op library or a package.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Show a file's signature, ops, libraries and digests, without running any of its code.

    \b
    Example:
      opstage inspect model.opstage
    """
    with progress(f"Reading {file}"):
        facts = inspect(local_path(file), file)
    if as_json:
        print(json.dumps(msgspec.to_builtins(facts), indent=2))
    else:
        _print_facts(facts)


def _print_facts(facts: Facts) -> None:
    kind = f"{facts.kind}, format {facts.format}" if facts.format else facts.kind
    print(_cell(f"{facts.file.name}: {kind}, {facts.file.size:,} bytes"))
    print(f"SHA-256 {facts.file.sha256}")
    files: list[File] = []
    if model := facts.model:
        _print_model(model)
        files += [model.graph, *model.data] if facts.kind == "package" else model.data
    for library in facts.libraries:
        _print_library(library)
        files += library.parts if facts.kind == "package" else library.parts[1:]
    states = ((s.node, f"{s.domain}::{s.name}", f"{s.size:,}", s.sha256) for s in facts.states)
    _print_table(("State of node", "Op", "Bytes", "SHA-256"), states)
    names = ((f.name.removesuffix(f"/{f.sha256}"), f"{f.size:,}", f.sha256) for f in files)
    _print_table(("Part", "Bytes", "SHA-256"), names)


def _print_model(model: ModelFacts) -> None:
    if model.format == "ort":
        print("\nIts signature and ops are unknown: the .ort format is read only when it loads.")
    for title, values in ("Input", model.inputs), ("Output", model.outputs):
        rows = ((v.name, v.type + (" (optional)" if v.optional else "")) for v in values or ())
        _print_table((title, "Type"), rows)
    domains: dict[str, list[str]] = {}
    for op in model.ops or ():
        domains.setdefault(op.domain or "ai.onnx", []).append(op.name)
    _print_table(("Domain", "Ops used"), ((d, ", ".join(ops)) for d, ops in domains.items()))
    values_ = ((k, v if len(v) <= 80 else f"{v[:77]}...") for k, v in model.metadata.items())
    _print_table(("Metadata", "Value"), values_)


def _print_library(library: LibraryFacts) -> None:
    rows = [("digest", library.digest), ("machine", library.machine)]
    rows.append(("needs", ", ".join(library.needs) or "nothing"))
    rows += ((f"{op.domain}::{op.name}", op.signature) for op in library.ops)
    if library.unknown_ops or not library.ops:
        rows.append(("ops", f"unknown: {library.unknown_ops}" if library.unknown_ops else "none"))
    _print_table(("Library", library.name), rows)


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Never wrapped or cut to the terminal's width, so that a digest can be copied."""
    lines = [[_cell(text) for text in row] for row in (titles, *rows)]
    if len(lines) > 1:
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * cell_len(title) for title in lines[0]])
        print()
        for line in lines:
            cells = (c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True))
            print("  ".join(cells).rstrip())


def _cell(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
