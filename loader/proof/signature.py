"""Refuse a model whose declared inputs cannot be joined, or whose outputs cannot be cut back.

A batch joins inputs on axis 0 and pads the dimension named `pad`; outputs are cut back on both.
"""

from collections.abc import Collection

from opstage.errors import LoadError
from opstage.values import Signature, ValueInfo, describe


def refusal(reason: str) -> LoadError:
    return LoadError(f"the model cannot be batched: {reason}")


def _names(infos: Collection[ValueInfo], axes: slice) -> set[str]:
    dims = (dim for info in infos for dim in (info.shape or ())[axes])
    return {dim for dim in dims if isinstance(dim, str) and dim != "?"}


def _axis_fault(info: ValueInfo, rows: set[str]) -> str | None:
    if info.kind != "tensor":
        return "is not a tensor"
    if info.shape is not None and (not info.shape or isinstance(info.shape[0], int)):
        return "has no dynamic first axis"
    if again := rows & _names([info], slice(1, None)):
        return f"has the batch dimension {min(again)!r} on an axis other than the first"
    return None


def check_inputs(
    signature: Signature, batched: list[ValueInfo], pad: str | None, shared: Collection[str]
) -> None:
    takes = f"the model takes {describe(signature.inputs)}"
    if unknown := set(shared) - {info.name for info in signature.inputs}:
        raise refusal(f"shared names {min(unknown)!r}, which is not an input; {takes}")
    if not batched:
        raise refusal("it has no input to join that is not shared")
    rows = _names(batched, slice(1))
    for info in batched:
        if fault := _axis_fault(info, rows):
            raise refusal(
                f"input {info.name!r} ({info.type}) {fault}; export it with one row for each "
                f"example, or if it has no batch axis, pass shared=[{info.name!r}] to Batching"
            )
    for info in signature.inputs:
        if info.name in shared and (dims := _names([info], slice(None)) & {pad, *rows}):
            role = "padded" if min(dims) == pad else "batch"
            raise refusal(
                f"shared input {info.name!r} ({info.type}) has the {role} dimension {min(dims)!r}, "
                "but shared inputs are passed on unchanged"
            )
    if pad is not None and pad not in _names(batched, slice(1, None)):
        raise refusal(f"pad={pad!r} is not the name of an input's axis after the first; {takes}")


def check_output(
    info: ValueInfo, signature: Signature, batched: list[ValueInfo], pad: str | None
) -> None:
    output = f"output {info.name!r} ({info.type})"
    rows, named = _names(batched, slice(1)), _names(signature.inputs, slice(None))
    fault = _axis_fault(info, rows)
    if not fault and info.shape and info.shape[0] in named - rows:
        fault = f"starts with {info.shape[0]!r}, which is not the batch dimension"
    if fault:
        raise refusal(f"{output} {fault}, so it cannot be shared out among the requests")
    if pad is None:
        return
    advice = "name its dimensions in the model, or batch without pad"
    if info.shape is None:
        raise refusal(f"{output} has no declared shape, so padding cannot be cut off; {advice}")
    for axis, dim in enumerate(info.shape[1:], 1):
        if not isinstance(dim, int) and dim not in named:
            raise refusal(
                f"axis {axis} of {output} is neither fixed nor a dimension of an input, so it may "
                f"grow with the padding of {pad!r}; {advice}"
            )
