"""Symbolic shapes for one standard node, and the axes along which it combines elements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper, shape_inference

from opstage.loader.shapes import value_info
from opstage.loader.weights import is_external
from opstage.values import Shape

BATCH = "the batch"
"""The name of a dimension that runs over the rows of a batch."""

_MAX_VALUES = 64
_FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16

# The first look-up builds all of onnx's schemas with the GIL held, which must not happen in a load.
defs.has("Add")


class Symbol(NamedTuple):
    """What is known of a value without running the graph."""

    type: TypeProto | None = None
    values: Shape | None = None
    """The elements of a short list of integers, such as a shape that the graph computes."""

    @property
    def dims(self) -> Shape | None:
        return None if self.type is None else value_info("", self.type).shape

    @property
    def has_known_shape(self) -> bool:
        """Whether each dimension is fixed, or is one of an input's."""
        dims = self.dims
        return dims is not None and None not in dims

    @property
    def integers(self) -> list[int] | None:
        """The elements, if they are constant."""
        numbers = [value for value in self.values or () if isinstance(value, int)]
        return numbers if self.values is not None and len(numbers) == len(self.values) else None

    def with_dims(self, dims: Sequence[int | str | None]) -> "Symbol":
        if self.type is None:
            return Symbol()
        return Symbol(helper.make_tensor_type_proto(self.type.tensor_type.elem_type, dims))

    def is_batch(self, axis: int) -> bool:
        dims = self.dims or ()
        return -len(dims) <= axis < len(dims) and dims[axis] == BATCH


def constant(tensor: TensorProto) -> Symbol:
    declared = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    if (
        tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
        and len(tensor.dims) <= 1
        and math.prod(tensor.dims) <= _MAX_VALUES
        and not is_external(tensor)
    ):
        return Symbol(declared, tuple(numpy_helper.to_array(tensor).reshape(-1).tolist()))
    return Symbol(declared)


def infer(node: NodeProto, given: Sequence[Symbol], opset: int) -> list[Symbol]:
    """What is known of the node's outputs."""
    op = node.op_type
    if op == "Constant":
        match _attribute(node, "value", "value_ints", "value_int"):
            case TensorProto() as tensor:
                return [constant(tensor)]
            case list() as items:
                return [constant(helper.make_tensor("", TensorProto.INT64, [len(items)], items))]
            case int() as item:
                return [constant(helper.make_tensor("", TensorProto.INT64, [], [item]))]
    if op == "Reshape" and len(given) > 1 and (target := given[1].values) is not None:
        return [given[0].with_dims(_reshape(given[0].dims, target))]
    if op == "Slice" and len(given) > 3 and (axes := given[3].integers):
        # Unless it knows the bounds, onnx forgets even the axes that are not sliced.
        dims = given[0].dims
        if dims and not (given[1].integers and given[2].integers):
            cut = {axis % len(dims) for axis in axes}
            return [given[0].with_dims([None if i in cut else dim for i, dim in enumerate(dims)])]
    types = _types(node, given, opset)
    if (axis := _grown_batch_axis(node, given)) is not None:
        made = Symbol(types.get(node.output[0]))
        if made.dims:
            return [made.with_dims([BATCH if i == axis else d for i, d in enumerate(made.dims)])]
    return [Symbol(types.get(name), _values(node, given)) for name in node.output]


def _grown_batch_axis(node: NodeProto, given: Sequence[Symbol]) -> int | None:
    """The output's axis that has the rows, where onnx would lose its name with its size."""
    if node.op_type not in ("Concat", "Tile", "Pad", "Flatten"):
        return None
    dims = given[0].dims or ()
    if BATCH not in dims:
        return None
    axis = dims.index(BATCH)
    if node.op_type != "Flatten":
        return axis
    split = _attribute(node, "axis")
    return int(axis >= len(dims[: 1 if split is None else split]))


def counts_rows(node: NodeProto, given: Sequence[Symbol]) -> bool:
    """Whether it turns the batch's size into a number to calculate with."""
    to_float = node.op_type == "Cast" and _attribute(node, "to") in _FLOATS
    return to_float and given[0].values == (BATCH,)


def spanned_axes(node: NodeProto, given: Sequence[Symbol], opset: int) -> list[tuple[int, int]]:
    """Each input, and axis of it, along which an output element depends on more than its own."""
    op = node.op_type
    if not given:
        return []
    if op == "MatMul":
        return [(0, -1), (1, -2 if len(given[1].dims or ()) > 1 else 0)]
    if op == "Gemm":
        return [(0, 0 if _attribute(node, "transA") else 1), (1, _attribute(node, "transB") or 0)]
    if op == "Einsum":
        return _summed_axes(_attribute(node, "equation").decode())
    rank = len(given[0].dims or ())
    second = given[1].integers if len(given) > 1 and node.input[1] else []

    def axis(default: int) -> int:
        found = _attribute(node, "axis")
        return default if found is None else int(found)

    def onwards(first: int) -> range:
        return range(first, 0) if first < 0 else range(first, rank)

    axes: Sequence[int] = ()
    if op.startswith("Reduce") and second is not None:
        everything = () if _attribute(node, "noop_with_empty_axes") else range(rank)
        axes = _attribute(node, "axes") or second or everything
    elif op in ("Softmax", "LogSoftmax", "Hardmax"):
        axes = [axis(-1)] if opset >= 13 else onwards(axis(1))
    elif op in ("LayerNormalization", "RMSNormalization"):
        axes = onwards(axis(-1))
    elif op in ("TopK", "LpNormalization"):
        axes = [axis(-1)]
    elif op in ("ArgMax", "ArgMin", "GatherElements") or (op == "Gather" and second):
        axes = [axis(0)]
    elif op in ("CumSum", "CumProd"):
        axes = second or ()
    elif op == "MeanVarianceNormalization":
        axes = _attribute(node, "axes") or [0, 2, 3]
    elif op == "BatchNormalization" and _attribute(node, "training_mode"):
        axes = [0]
    elif op in ("RNN", "GRU", "LSTM"):
        axes = [_attribute(node, "layout") or 0]
    elif op in ("Conv", "ConvTranspose", "InstanceNormalization") or op.endswith("Pool"):
        axes = range(2, rank)
    elif op in ("GroupNormalization", "LRN"):
        axes = range(1, rank)
    elif op in ("Trilu", "Det"):
        axes = [-2, -1]
    elif op == "Pad" and len(given) < 4 and (pads := _attribute(node, "pads") or second):
        axes = [index % (len(pads) // 2) for index, width in enumerate(pads) if width]
    elif op == "Slice" and len(given) > 2 and (len(given) == 3 or given[3].integers):
        axes = _sliced_axes(*(each.integers for each in given[1:]))
    return [(0, each) for each in axes]


def _summed_axes(equation: str) -> list[tuple[int, int]]:
    """Those whose letter the result lacks. After an ellipsis, they count from the end."""
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    return [
        (index, axis - len(term) if "." in term[:axis] else axis)
        for index, term in enumerate(operands.split(","))
        for axis, letter in enumerate(term)
        if letter != "." and (letter not in result if arrow else operands.count(letter) > 1)
    ]


def _sliced_axes(
    starts: list[int] | None,
    ends: list[int] | None,
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> list[int]:
    """Those that constant bounds show not to be taken whole and in order."""
    count = len(starts or ())
    bounds = zip(axes or range(count), starts or (), ends or (), steps or [1] * count, strict=False)
    return [axis for axis, start, end, step in bounds if start or end < 2**31 - 1 or step != 1]


def _attribute(node: NodeProto, *names: str) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name in names), None)


def _types(node: NodeProto, given: Sequence[Symbol], opset: int) -> dict[str, TypeProto]:
    types, data = {}, {}
    for name, symbol in zip(node.input, given, strict=True):
        if symbol.type is None:
            if name:
                return {}
            continue
        types[name] = symbol.type
        if (integers := symbol.integers) is not None:
            tensor = symbol.type.tensor_type
            dims = [len(integers)] * len(tensor.shape.dim)
            if math.prod(dims) == len(integers):
                data[name] = helper.make_tensor(name, tensor.elem_type, dims, integers)
    try:
        schema = defs.get_schema(node.op_type, opset)
        return shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", opset)]
        )
    except Exception:  # ONNX Runtime has accepted the node; what onnx cannot infer stays unknown.
        return {}


def _values(node: NodeProto, given: Sequence[Symbol]) -> Shape | None:
    """Follow the arithmetic by which exporters build a shape from other shapes."""
    first = given[0].values if given else None
    match node.op_type:
        case "Shape" if (dims := given[0].dims) is not None:
            return dims[_attribute(node, "start") : _attribute(node, "end")]
        case "Size" if BATCH in (given[0].dims or ()):
            return (BATCH,)
        case "Identity" | "Squeeze":
            return first
        case "Unsqueeze" if given[0].dims == ():
            return first
        case "Cast" if _attribute(node, "to") == TensorProto.INT64:
            return first
        case "Gather" if first and (indices := given[1].integers) is not None:
            if all(-len(first) <= index < len(first) for index in indices):
                return tuple(first[index] for index in indices)
        case "Concat" if any(each.values for each in given):
            parts = [(None,) if s.values is None and s.dims == (1,) else s.values for s in given]
            if None not in parts:
                return tuple(value for part in parts for value in part or ())[:_MAX_VALUES]
    return None


def _reshape(dims: Shape | None, target: Shape) -> Shape:
    result = [
        (dims[axis] if dims and axis < len(dims) else None) if size == 0 else size
        for axis, size in enumerate(target)
    ]
    # If every other size is a constant, the one that is left over must take up the batch.
    takes_batch = dims and BATCH in dims and None not in dims
    takes_batch = takes_batch and all(isinstance(size, int) for size in result)
    return tuple((BATCH if takes_batch else None) if size == -1 else size for size in result)
