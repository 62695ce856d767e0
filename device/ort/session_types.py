"""A model's signature, as the session that ONNX Runtime made of it reports it."""

from typing import TYPE_CHECKING

import msgspec

from opstage import _core
from opstage.values import TYPE_NAMES, Signature, ValueInfo

if TYPE_CHECKING:
    from opstage._core import _Type


def session_signature(session: _core.Session, declared: Signature | None) -> Signature:
    """What the graph declared, with the outputs as ONNX Runtime inferred them."""
    outputs = tuple(_info(*output) for output in session.outputs())
    if declared:
        return msgspec.structs.replace(declared, outputs=outputs)
    inputs = [_info(*value) for value in session.inputs()]
    inputs += (
        msgspec.structs.replace(_info(*v), optional=True, has_default=True)
        for v in session.defaults()
    )
    pairs, (producer, graph, about_graph, domain, about), version = session.metadata()
    return Signature(
        tuple(inputs), outputs, pairs, producer, graph, about_graph, domain, about, version
    )


def _info(name: str, declared: "_Type") -> ValueInfo:
    kind, code, shape, inner = declared
    element = TYPE_NAMES.get(code, "undefined")
    if inner is None:
        return ValueInfo(name, "tensor", element, None if shape is None else tuple(shape))
    if kind == "optional":
        return msgspec.structs.replace(_info(name, inner), optional=True, optional_type=True)
    item = _info("", inner)
    if kind == "map":
        return ValueInfo(name, "map", element, item=item)
    return ValueInfo(name, "sequence", item.element, item=item)
