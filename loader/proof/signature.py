"""Refuse a model whose declared inputs cannot be joined, or whose outputs cannot be cut back.

A batch joins inputs on their batch axes and pads the dimension `pad`; outputs are cut back on both.
"""

from collections.abc import Iterable

from opstage.errors import LoadError
from opstage.options import Batching
from opstage.values import Signature, ValueInfo, describe


def refusal(reason: str) -> LoadError:
    return LoadError(f"the model cannot be batched: {reason}")


def _names(infos: Iterable[ValueInfo], options: Batching, rows: bool | None = None) -> set[str]:
    """Of their batch axes, of their other axes, or by default of all."""
    dims = (
        dim
        for info in infos
        for axis, dim in enumerate(info.shape or ())
        if rows in (None, axis == options.axis(info.name))
    )
    return {dim for dim in dims if isinstance(dim, str) and dim != "?"}


def _axis_fault(info: ValueInfo, rows: set[str], options: Batching) -> str | None:
    axis = options.axis(info.name)
    if info.kind != "tensor":
        return "is not a tensor"
    if info.shape is not None and (axis >= len(info.shape) or isinstance(info.shape[axis], int)):
        return f"has no dynamic axis {axis}" if axis else "has no dynamic first axis"
    if again := rows & _names([info], options, False):
        return f"has the batch dimension {min(again)!r} on an axis other than {axis or 'the first'}"
    return None


def check_inputs(signature: Signature, batched: list[ValueInfo], options: Batching) -> None:
    pad, shared = options.pad, options.shared
    takes = f"the model takes {describe(signature.inputs)}"
    if unknown := set(shared) - {info.name for info in signature.inputs}:
        raise refusal(f"shared names {min(unknown)!r}, which is not an input; {takes}")
    if unknown := {*(options.axes or ())} - {i.name for i in signature.inputs + signature.outputs}:
        raise refusal(
            f"axes names {min(unknown, key=str)!r}, which is not an input or an output; {takes}, "
            f"and gives {describe(signature.outputs)}"
        )
    if not batched:
        raise refusal("it has no input to join that is not shared")
    rows = _names(batched, options, True)
    for info in batched:
        if fault := _axis_fault(info, rows, options):
            raise refusal(
                f"input {info.name!r} ({info.type}) {fault}; export it with one row for each "
                f"example, give Batching its batch axis in axes=, or if it has none, pass "
                f"shared=[{info.name!r}] to Batching"
            )
    for info in signature.inputs:
        if info.name in shared and (dims := _names([info], options) & {pad, *rows}):
            role = "padded" if min(dims) == pad else "batch"
            raise refusal(
                f"shared input {info.name!r} ({info.type}) has the {role} dimension {min(dims)!r}, "
                "but shared inputs are passed on unchanged"
            )
    if pad is not None and pad not in _names(batched, options, False):
        raise refusal(f"pad={pad!r} is not the name of an input's axis after the first; {takes}")


def check_output(
    info: ValueInfo, signature: Signature, batched: list[ValueInfo], options: Batching
) -> None:
    pad, at = options.pad, options.axis(info.name)
    output = f"output {info.name!r} ({info.type})"
    rows, named = _names(batched, options, True), _names(signature.inputs, options)
    fault = _axis_fault(info, rows, options)
    if not fault and info.shape and info.shape[at] in named - rows:
        where = f"has {info.shape[at]!r} on axis {at}" if at else f"starts with {info.shape[0]!r}"
        fault = f"{where}, which is not the batch dimension"
    if fault:
        raise refusal(f"{output} {fault}, so it cannot be shared out among the requests")
    if pad is None:
        return
    advice = "name its dimensions in the model, or batch without pad"
    if info.shape is None:
        raise refusal(f"{output} has no declared shape, so padding cannot be cut off; {advice}")
    for axis, dim in enumerate(info.shape):
        if axis != at and not isinstance(dim, int) and dim not in named:
            raise refusal(
                f"axis {axis} of {output} is neither fixed nor a dimension of an input, so it may "
                f"grow with the padding of {pad!r}; {advice}"
            )
