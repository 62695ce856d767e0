"""Decide at load whether requests to a model may be joined, and say why not."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
from onnx import ModelProto, defs

from opstage.loader.graph.inline import inline_functions, local_functions
from opstage.loader.graph.traverse import op_of, walk
from opstage.loader.proof.dims import ROWS, per_row
from opstage.loader.proof.facts import Fact
from opstage.loader.proof.flow import CustomOp, Flow, TooLong
from opstage.loader.proof.rules import RULES
from opstage.loader.proof.signature import check_inputs, check_output, refusal
from opstage.options import Batching
from opstage.values import Signature

__all__ = ["CustomOp", "Verdict", "check_batchable"]

_ENGINE_DOMAINS = {
    *"ai.onnx.ml ai.onnx.preview ai.onnx.preview.training ai.onnx.training".split(),
    *"com.microsoft com.microsoft.nchwc com.ms.internal.nhwc".split(),
}
_RETIRED = {"Crop", "DynamicSlice", "GivenTensorFill", "GRUUnit", "ImageScaler"}
"""Ops that ONNX Runtime keeps in the standard domain, though ONNX has dropped them."""

# The first look-up builds all of onnx's schemas with the GIL held, which must not happen in a load.
defs.has("Add")


class Verdict(msgspec.Struct, frozen=True):
    kind: Literal["proved", "trial", "single"]
    output: str = ""
    """Unless proved, an output that is affected."""
    cause: str = ""
    """Unless proved, a clause for users that names the node or op."""
    inexact: bool = False
    """`allow_inexact` was given, and the graph needs it."""
    coarse: bool = False
    """Somewhere it computes with floats of 16 bits or fewer, or quantizes activations."""
    harmless: bool = False
    """No input values can make it hang, crash or exhaust the process."""


class _Finding(NamedTuple):
    output: str
    cause: str
    refused: bool = False


def check_batchable(
    proto: ModelProto | None,
    signature: Signature,
    options: Batching,
    custom: Mapping[tuple[str, str], CustomOp],
) -> Verdict:
    """Raises a LoadError if the model can be shown to mix requests.

    `custom` has opstage's own ops. Any other that the engine lacks is from an op library.
    """
    batched = [info for info in signature.inputs if info.name not in options.shared]
    check_inputs(signature, batched, options)
    axes = {info.name: options.axis(info.name) for info in (*batched, *signature.outputs)}
    first = signature.outputs[0].name
    if proto is None:
        cause = "the graph of an .ort model cannot be read"
        verdict = Verdict("trial", first, cause, options.allow_inexact)
    else:
        verdict = _prove(_without_functions(proto, custom), axes, options, custom)
    for info in signature.outputs:
        check_output(info, signature, batched, options)
    return verdict


def _without_functions(proto: ModelProto, custom: Mapping[tuple[str, str], CustomOp]) -> ModelProto:
    calls = {key[:2] for key in local_functions(proto)} - set(custom)
    if not calls:
        return proto
    copy = ModelProto()
    copy.CopyFrom(proto)
    inline_functions(copy, lambda node: (node.domain, node.op_type) not in calls)
    return copy


def _custom_ops(
    proto: ModelProto, options: Batching, ours: Mapping[tuple[str, str], CustomOp]
) -> dict[tuple[str, str], CustomOp]:
    """Those that the graph uses, with the user's word added to their authors'."""
    found = {}
    for key in dict.fromkeys(op_of(node) for _, node in walk(proto.graph.node)):
        domain, name = key
        standard = not domain and (key in RULES or name in _RETIRED or defs.has(name))
        if key in ours or not (standard or domain in _ENGINE_DOMAINS):
            op = ours.get(key) or CustomOp(f"{domain}::{name}", False)
            found[key] = CustomOp(op.name, op.row_wise or op.name in options.row_wise)
    names = sorted({op.name for op in found.values()})
    for name in options.row_wise:
        if name not in names:
            fitting = f"it uses {', '.join(map(repr, names))}" if names else "it uses none"
            raise refusal(f"row_wise names {name!r}, which is not one of its custom ops; {fitting}")
    return found


def _prove(
    proto: ModelProto,
    axes: Mapping[str, int],
    options: Batching,
    ours: Mapping[tuple[str, str], CustomOp],
) -> Verdict:
    custom = _custom_ops(proto, options, ours)
    names = [value.name for value in proto.graph.output]
    flow = Flow(proto, axes, custom)
    try:
        outcomes = [dict(zip(names, facts, strict=True)) for facts in flow.outcomes()]
        found = _weigh(outcomes, axes, options.allow_inexact)
    except TooLong:
        outcomes, flow.harmless = [], False
        found = _Finding(names[0], "its graph has too many loops and branches to follow")
    if found and found.refused:
        raise refusal(found.cause)
    inexact = any(fact.marks.inexact for outcome in outcomes for fact in outcome.values())
    traits = inexact, flow.coarse, flow.harmless and not custom
    if unsafe := sorted({op.name for op in custom.values() if not op.row_wise}):
        ops, they = ("op", "it is") if len(unsafe) == 1 else ("ops", "they are")
        line = f"pass Batching(row_wise={[*options.row_wise, *unsafe]!r})"
        cause = f"nothing says that {ops} {', '.join(unsafe)} may be batched; if {they} row-wise"
        return Verdict("single", found.output if found else names[0], f"{cause}, {line}", *traits)
    if not found and custom:
        name = next(iter(custom.values())).name
        found = _Finding(names[0], f"op {name} only says that it is row-wise")
    if found:
        return Verdict("trial", found.output, found.cause, *traits)
    return Verdict("proved", "", "", *traits)


def _weigh(
    outcomes: Sequence[Mapping[str, Fact]], axes: Mapping[str, int], allow_inexact: bool
) -> _Finding | None:
    """The gravest finding. It is a refusal only if each way through the branches gives one."""
    live = [each for each in outcomes if not any(fact.marks.fails for fact in each.values())]
    worst = []
    for outcome in live or outcomes:
        findings = [
            finding
            for name, fact in outcome.items()
            for finding in _findings(name, fact, axes[name], allow_inexact)
        ]
        worst.append(max(findings, key=lambda finding: finding.refused, default=None))
    found = max(filter(None, worst), key=lambda finding: finding.refused, default=None)
    return found and found._replace(refused=all(each and each.refused for each in worst))


def _findings(name: str, fact: Fact, axis: int, allow_inexact: bool) -> Iterator[_Finding]:
    marks, shape = fact.marks, fact.shape or ()
    if sized := fact.shape_marks.sized:
        cause = f"the size of output {name!r} depends on the data, through {sized}"
        yield _Finding(name, f"{cause}, so no trim could give each request its own answer", True)
    if marks.mixed:
        yield _Finding(name, f"{marks.mixed}, so output {name!r} would mix requests", True)
    if fact.stride != 0 or (marks.counts and not marks.doubt):
        what = "the number of rows" if marks.counts else "each row's place in the batch"
        yield _Finding(name, f"output {name!r} is computed from {what}", True)
    if any(per_row(dim) is not None for place, dim in enumerate(shape) if place != axis):
        wanted = f"axis {axis}" if axis else "the first"
        yield _Finding(name, f"output {name!r} has the batch on an axis other than {wanted}", True)
    if marks.inexact and not allow_inexact:
        advice = "to accept that, pass allow_inexact=True to Batching"
        yield _Finding(name, f"{marks.inexact}, so a neighbour shifts each answer; {advice}", True)
    if marks.doubt:
        yield _Finding(name, marks.doubt)
    elif shape[axis : axis + 1] == (0,) and not fact.varies:
        return  # It has nothing to share out.
    elif fact.axis != axis or (shape and shape[axis] != ROWS):
        yield _Finding(name, f"output {name!r} is not known to have one row for each input row")
