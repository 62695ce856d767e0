"""Take apart ONNX Runtime's own attention node, which its optimiser and Optimum's write."""

import numpy as np
from onnx import TensorProto

from opstage.loader.precision.net import ATTENTION, Net, Node
from opstage.loader.precision.spellings import MICROSOFT
from opstage.loader.proof.dims import Dim

_UNSUPPORTED = "unidirectional", "do_rotary", "past_present_share_buffer"
_RANGE_OPSET = 11


def split_attention(net: Net) -> None:
    """It becomes a product, a split and the tuned attention, which later steps join again."""
    masks: dict[tuple[str, float, Dim], str] = {}
    for node in net.find(f"{MICROSOFT}Attention"):
        (x, weight, bias, mask), attributes = map(node.input, range(4)), node.attributes
        shape, tensor = net.shape(x) or (), net.tensor(weight)
        if tensor is None or len(shape) != 3 or any(node.inputs[4:] + node.outputs[1:]):
            continue
        uneven = len({*attributes.get("qkv_hidden_sizes", ())}) > 1
        if uneven or any(map(attributes.get, _UNSUPPORTED)) or net.opset < _RANGE_OPSET:
            continue
        if mask and net.shape(mask) not in (shape[:1], shape[:2]):
            continue
        key = mask, attributes.get("mask_filter_value", -10000.0), shape[1]
        if mask and key not in masks:
            masks[key] = _as_added(net, x, *key[:2])
        joined = net.add("MatMul", x, weight)
        joined = net.add("Add", joined, bias) if bias else joined
        thirds = [net.new_name() for _ in "qkv"]
        count = {"num_outputs": 3} if net.opset >= 18 else {}
        net.put(Node("Split", [joined], thirds, {"axis": 2, **count}))
        own = {"heads": attributes["num_heads"]}
        own |= {"scale": attributes["scale"]} if attributes.get("scale") else {}
        net.put(Node(ATTENTION, [*thirds, masks.get(key, "")], node.outputs[:1], own))


def _as_added(net: Net, x: str, mask: str, filler: float) -> str:
    """Its mask has either each sequence's length, or a one for each token."""

    def integers(values: object) -> str:
        return net.constant(np.array(values, np.int64))

    if len(net.shape(mask) or ()) == 1:
        length = net.add("Gather", net.add("Shape", x), integers(1))
        places = net.add("Range", integers(0), length, integers(1))
        target = [-1, 1, 1, 1]
    else:
        places, target = integers(0), [0, 1, 1, -1]
    ends = net.add("Reshape", net.add("Cast", mask, to=TensorProto.INT64), integers(target))
    numbers = (net.constant(np.array(number, np.float32)) for number in (0, filler))
    return net.add("Where", net.add("Less", places, ends), *numbers)
