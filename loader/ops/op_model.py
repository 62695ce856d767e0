"""A one-node model, to try an op without building a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from opstage.loader.ops.signature import OP_TYPES, OpSignature, Slot

_IR_VERSION = 10
_OPSET = 21


def op_model(
    domain: str, name: str, signature: str, attrs: Mapping[str, Any] | None = None
) -> bytes:
    """The bytes of a model that is one node of this op, and takes inputs of any shape.

    Its inputs are named `x`, or `x0`, `x1`... if there are several; its outputs `y`, or `y0`,
    `y1`... `signature` gives their types, as in "float32, int64 -> float32". A type variable
    takes its first type, and an optional or variadic slot appears once.
    """
    parsed = OpSignature.of_op(domain, name, signature)
    if not isinstance(attrs, Mapping | None):
        raise TypeError(f"attrs maps attribute names to values, not {attrs!r}")
    inputs, outputs = _values("x", parsed.inputs, parsed), _values("y", parsed.outputs, parsed)
    node = helper.make_node(
        name, [x.name for x in inputs], [y.name for y in outputs], name=name, domain=domain
    )
    node.attribute.extend(_attribute(key, value) for key, value in sorted((attrs or {}).items()))
    opsets = {domain: 1} | {"": _OPSET}
    model = helper.make_model(
        helper.make_graph([node], name, inputs, outputs),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        producer_name="opstage",
    )
    return bytes(model.SerializeToString())


def _values(letter: str, slots: tuple[Slot, ...], signature: OpSignature) -> list[ValueInfoProto]:
    names = [letter] if len(slots) == 1 else [f"{letter}{index}" for index in range(len(slots))]
    return [
        helper.make_tensor_value_info(name, OP_TYPES[signature.types(slot)[0]], None)
        for name, slot in zip(names, slots, strict=True)
    ]


def _attribute(key: str, value: Any) -> AttributeProto:
    try:
        if not isinstance(value, list | tuple):
            return helper.make_attribute(key, _plain(value))
        items = [_plain(item) for item in value]
        return helper.make_attribute(key, items, attr_type=None if items else AttributeProto.INTS)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(
            f"attribute {key!r} must be a number, a string, an array or a list of one of those, "
            f"got {value!r}"
        ) from error


def _plain(value: Any) -> Any | TensorProto:
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value.astype(value.dtype.newbyteorder("="), copy=False))
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float | str | bytes):
        raise TypeError(type(value).__name__)
    return int(value) if isinstance(value, bool) else value
