"""Decide at load whether requests to a model may be joined, and say why not."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from onnx import ModelProto

from opstage.loader.inline import inline_functions, local_functions
from opstage.loader.proof.dataflow import follow
from opstage.loader.proof.signature import check_inputs, check_output, refusal
from opstage.loader.proof.symbolic import BATCH
from opstage.loader.traverse import op_of, walk
from opstage.options import Batching
from opstage.values import Signature, ValueInfo

_ALLOW = "pass allow_inexact=True to Batching"


class CustomOp(msgspec.Struct, frozen=True):
    name: str
    """As the user knows it: "demo::Pool"."""
    row_wise: bool


class Verdict(msgspec.Struct, frozen=True):
    kind: Literal["proved", "trial", "single"]
    output: str = ""
    """Unless proved, an output that is affected."""
    cause: str = ""
    """Unless proved, a clause for users that names the node or op."""
    inexact: bool = False
    """`allow_inexact` was given, and the graph needs it."""
    coarse: bool = False
    """Somewhere it computes with floats of 16 bits or fewer."""
    harmless: bool = False
    """No input values can make it hang, crash or exhaust the process."""


def check_batchable(
    proto: ModelProto | None,
    signature: Signature,
    options: Batching,
    custom: Mapping[tuple[str, str], CustomOp],
) -> Verdict:
    """Raises a LoadError if the model can be shown to mix requests."""
    batched = [info for info in signature.inputs if info.name not in options.shared]
    check_inputs(signature, batched, options.pad, options.shared)
    if proto is not None:
        _check_graph(proto, batched, options.allow_inexact)
    elif not options.allow_inexact:
        raise refusal(f"the graph of an .ort model cannot be checked; to vouch for it, {_ALLOW}")
    for info in signature.outputs:
        check_output(info, signature, batched, options.pad)
    output = signature.outputs[0].name
    for _, node in walk(proto.graph.node if proto else ()):
        op = custom.get(op_of(node))
        if op and not op.row_wise and op.name not in options.row_wise:
            line = f"pass Batching(row_wise=[{op.name!r}])"
            return Verdict("single", output, f"op {op.name} is not row-wise; if it is, {line}")
    return Verdict("trial", output, "its graph is not proved", options.allow_inexact)


def _check_graph(proto: ModelProto, batched: list[ValueInfo], allow_inexact: bool) -> None:
    if functions := local_functions(proto):
        original, proto = proto, ModelProto()
        proto.CopyFrom(original)
        calls = {key[:2] for key in functions}
        inline_functions(proto, lambda node: (node.domain, node.op_type) not in calls)
    for name, fact in follow(proto, (info.name for info in batched)).items():
        if fact.sized:
            raise refusal(
                f"the size of output {name!r} depends on the data, through {fact.sized}, so no "
                "trim could give each request its own answer"
            )
        if fact.mixed:
            raise refusal(
                f"{fact.mixed} works across the batch axis, so output {name!r} would mix requests"
            )
        if BATCH in (fact.symbol.dims or ())[1:]:
            raise refusal(f"output {name!r} has the batch on an axis other than the first")
        if fact.inexact and not allow_inexact:
            raise refusal(
                f"{fact.inexact} takes its scale from the whole batch, so a neighbour shifts each "
                f"answer; to accept that, {_ALLOW}"
            )
