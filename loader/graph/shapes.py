"""Read and fix the declared types of a graph's inputs and outputs."""

import operator
from collections.abc import Mapping, Sequence

import msgspec
from onnx import ModelProto, TensorShapeProto, TypeProto

from opstage.errors import LoadError
from opstage.loader.graph.traverse import subgraphs, walk
from opstage.values import TYPE_NAMES, Signature, ValueInfo, describe


def read_signature(proto: ModelProto) -> Signature:
    """The signature as the graph declares it. ONNX Runtime may infer more of the outputs."""
    graph = proto.graph
    defaults = {tensor.name for tensor in graph.initializer}
    defaults.update(sparse.values.name for sparse in graph.sparse_initializer)
    inputs = [
        msgspec.structs.replace(info, optional=True, has_default=True)
        if info.name in defaults
        else info
        for info in (value_info(value.name, value.type) for value in graph.input)
        # Before IR 4 every weight had to be listed as an input, and none could be fed.
        if proto.ir_version >= 4 or info.name not in defaults
    ]
    return Signature(
        inputs=tuple(inputs),
        outputs=tuple(value_info(value.name, value.type) for value in graph.output),
        metadata={entry.key: entry.value for entry in proto.metadata_props},
        producer_name=proto.producer_name,
        graph_name=graph.name,
        graph_description=graph.doc_string,
        domain=proto.domain,
        description=proto.doc_string,
        model_version=proto.model_version,
    )


def value_info(name: str, declared: TypeProto) -> ValueInfo:
    """Translate a type. An element type that is absent or unknown reads "undefined"."""
    match declared.WhichOneof("value"):
        case "optional_type":
            inner = value_info(name, declared.optional_type.elem_type)
            return msgspec.structs.replace(inner, optional=True, optional_type=True)
        case "sequence_type":
            item = value_info("", declared.sequence_type.elem_type)
            return ValueInfo(name, "sequence", item.element, item=item)
        case "map_type":
            key = TYPE_NAMES.get(declared.map_type.key_type, "undefined")
            return ValueInfo(name, "map", key, item=value_info("", declared.map_type.value_type))
    sparse = declared.HasField("sparse_tensor_type")
    tensor = declared.sparse_tensor_type if sparse else declared.tensor_type
    shape = tuple(_dimension(dim) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
    return ValueInfo(name, "tensor", TYPE_NAMES.get(tensor.elem_type, "undefined"), shape)


def _dimension(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:  # Some exporters write -1 for "any".
        return int(dim.dim_value)
    return dim.dim_param or None


def fix_shapes(proto: ModelProto, static_shapes: Mapping[str, Sequence[int]]) -> None:
    """Fix these inputs' shapes, and every other use of their named dimensions."""
    inputs = {info.name: info for info in read_signature(proto).inputs}
    shapes = {name: _sizes(name, shape) for name, shape in static_shapes.items()}
    named: dict[str, tuple[int, str]] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise LoadError(
                f"static_shapes names {name!r}, which is not an input; "
                f"the model takes {describe(inputs.values())}"
            )
        _bind(inputs[name], shape, named)
    for info in inputs.values():
        if info.name in shapes:
            continue
        if info.kind != "tensor":
            raise LoadError(f"static_shapes needs tensors, but input {info.name!r} is {info.type}")
        if info.shape is None or not all(isinstance(d, int) or d in named for d in info.shape):
            raise LoadError(
                f"static_shapes leaves input {info.name!r} ({info.type}) dynamic; add its shape"
            )

    for value in proto.graph.input:
        if value.name in shapes:
            dims = [TensorShapeProto.Dimension(dim_value=size) for size in shapes[value.name]]
            _tensor_type(value.type).shape.CopyFrom(TensorShapeProto(dim=dims))
    nested = [graph for _, node in walk(proto.graph.node) for _, graph in subgraphs(node)]
    for graph in (proto.graph, *nested):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in _tensor_type(value.type).shape.dim:
                if dim.dim_param in named:
                    dim.dim_value = named[dim.dim_param][0]


def _sizes(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"static_shapes[{name!r}] must be whole numbers, got {shape!r}") from None
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"static_shapes[{name!r}] has a negative or impossible size: {sizes}")
    return sizes


def _bind(info: ValueInfo, shape: tuple[int, ...], named: dict[str, tuple[int, str]]) -> None:
    """Check a shape against its input, and note the size and giver of each named dimension."""
    given = f"static_shapes gives input {info.name!r} the shape {shape}, but it is {info.type}"
    if info.kind != "tensor":
        raise LoadError(f"{given}, not a tensor")
    if info.shape is None:
        return
    if len(shape) != len(info.shape):
        raise LoadError(f"{given}, of rank {len(info.shape)}")
    for axis, (size, dim) in enumerate(zip(shape, info.shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            raise LoadError(f"{given}, whose axis {axis} is fixed at {dim}")
        if isinstance(dim, str) and dim != "?":
            first, giver = named.setdefault(dim, (size, info.name))
            if first != size:
                raise LoadError(
                    f"static_shapes makes dimension {dim!r} {first} in input {giver!r} "
                    f"and {size} in input {info.name!r}; they must agree"
                )


def _tensor_type(declared: TypeProto) -> TypeProto.Tensor:
    if declared.HasField("optional_type"):
        return declared.optional_type.elem_type.tensor_type
    return declared.tensor_type
