"""Turn each product with constant weights into a Linear node, and grow that over its neighbours."""

from dataclasses import replace
from typing import Any

import numpy as np

from opstage.loader.precision.attention import MATMULS
from opstage.loader.precision.net import (
    ATTENTION,
    LINEAR,
    MASK,
    POST_BIAS,
    POST_SCALE,
    PRE_BIAS,
    PRE_SCALE,
    RESIDUAL,
    Net,
    Node,
    X,
)
from opstage.loader.precision.products import Part, Product
from opstage.loader.precision.spellings import (
    LAYER_NORM,
    MICROSOFT,
    RMS_NORM,
    find_activation,
    other_input,
)
from opstage.loader.proof.dims import product

SMALLEST = 16
"""A matrix with fewer rows or columns costs next to nothing, and has no errors to average out."""
_GEMMS = "Gemm", f"{MICROSOFT}FusedGemm"


def find_products(net: Net) -> None:
    for node in net.find(*MATMULS, *_GEMMS):
        _convert(net, node)


def grow(net: Net) -> None:
    """Each step needs those before it to have finished everywhere."""
    for step in _unflatten, _scale_and_bias, _activation, _gate, _heads, _second, _residual:
        for node in net.find(LINEAR):
            step(net, node)
    for node in net.find(LAYER_NORM, RMS_NORM):
        _norm(net, node)


def _convert(net: Net, node: Node) -> None:
    attributes, name = node.attributes, node.inputs[1]
    transposed = bool(attributes.get("transB"))
    if (turn := net.maker(name, "Transpose")) and turn.attributes.get("perm", [1, 0]) == [1, 0]:
        name, transposed = turn.inputs[0], not transposed
    tensor, activation = net.tensor(name), attributes.get("activation", b"")
    if tensor is None or len(tensor.dims) != 2 or min(tensor.dims) < SMALLEST:
        return
    if any(attributes.get(flag) for flag in ("transA", "transBatchA", "transBatchB")):
        return
    columns = tensor.dims[not transposed]
    bias = net.vector(node.input(2), columns, 2) if node.input(2) else np.zeros(columns, np.float32)
    if bias is None:
        return
    scale = np.full(columns, attributes.get("alpha", 1), np.float32)
    part = Part(
        node.inputs[0], tensor, transposed, scale, bias * np.float32(attributes.get("beta", 1))
    )
    result = net.new_name(node.outputs[0]) if activation else node.outputs[0]
    net.put(Node(LINEAR, [node.inputs[0], *[""] * MASK], [result], {}, (Product((part,)),)))
    if activation:
        prefix = "activation_"
        own = {k.removeprefix(prefix): v for k, v in attributes.items() if k.startswith(prefix)}
        op = activation.decode()
        net.put(Node(f"{MICROSOFT}{op}" if op == "QuickGelu" else op, [result], node.outputs, own))


def _grown(
    net: Net,
    node: Node,
    outputs: list[str],
    inputs: dict[int, str] | None = None,
    products: tuple[Product, ...] = (),
    **attributes: Any,
) -> Node:
    """Put a Linear node with these changes in the place of whatever makes `outputs`."""
    names = [(inputs or {}).get(index, name) for index, name in enumerate(node.inputs)]
    outputs = [*outputs, *node.outputs[1:]]
    made = Node(LINEAR, names, outputs, node.attributes | attributes, products or node.products)
    net.put(made)
    return made


def _bare(net: Net, name: str) -> Node | None:
    """The product that makes a value which is read once, if nothing but a bias follows it yet."""
    node = net.maker(name, LINEAR)
    return node if node and not node.attributes and net.sole_reader(name) else None


def _unflatten(net: Net, node: Node) -> None:
    """A Gemm takes a matrix, so exporters flatten its rows before it and restore them after."""
    before = net.maker(node.inputs[X], "Reshape", "Flatten")
    after = net.sole_reader(node.outputs[0], "Reshape")
    if not (before and after and (shape := net.shape(before.inputs[0]))):
        return
    (only,), result = node.products, net.shape(after.outputs[0])
    if net.shape(node.inputs[X]) != (product(shape[:-1]), only.depth) or shape[-1] != only.depth:
        return
    if result == (*shape[:-1], only.columns):
        _grown(net, node, after.outputs, {X: before.inputs[0]})


def _scale_and_bias(net: Net, node: Node) -> None:
    while step := net.sole_reader(name := node.outputs[0], "Add", "Mul", "Div"):
        (part,) = node.products[0].parts
        rank = len(net.shape(name) or (1,))
        value = net.vector(other_input(step, name), len(part.bias), rank)
        if value is None or not np.isfinite(value).all():
            return
        if step.op == "Add":
            part = replace(part, bias=part.bias + value)
        elif step.op == "Mul":
            part = replace(part, scale=part.scale * value, bias=part.bias * value)
        elif step.inputs[0] == name and value.all():
            part = replace(part, scale=part.scale / value, bias=part.bias / value)
        else:
            return
        node = _grown(net, node, step.outputs, products=(Product((part,)),))


def _activation(net: Net, node: Node) -> None:
    if found := find_activation(net, node.outputs[0]):
        _grown(net, node, [found[1]], **found[0])


def _gate(net: Net, gate: Node) -> None:
    step = net.sole_reader(gate.outputs[0], "Mul")
    up = step and _bare(net, other_input(step, gate.outputs[0]))
    if step and up and gate.attributes and _are_alike(gate, up):
        joined = Product(gate.products[0].parts + up.products[0].parts, gated=True)
        _grown(net, gate, step.outputs, products=(joined,))


def _are_alike(*nodes: Node) -> bool:
    return len({(node.inputs[X], node.products[0].columns) for node in nodes}) == 1


def _heads(net: Net, node: Node) -> None:
    """Self-attention, whose queries, keys and values are three products or the thirds of one."""
    step = _bare(net, node.outputs[0]) and net.sole_reader(node.outputs[0], "Split", ATTENTION)
    if not step:
        return
    if step.op == "Split":
        attention, parts = net.sole_reader(step.outputs[0], ATTENTION), node.products[0].parts
        if not attention or attention.inputs[:3] != step.outputs:
            return
        if step.attributes.get("axis") not in (2, -1) or not all(
            map(net.sole_reader, step.outputs)
        ):
            return
    else:
        attention, three = step, list(filter(None, (_bare(net, name) for name in step.inputs[:3])))
        if len(three) < 3 or not _are_alike(*three):
            return
        node = three[0]  # The one that led here may make the mask.
        parts = tuple(part for each in three for part in each.products[0].parts)
    mask = {MASK: attention.inputs[3]}
    _grown(net, node, attention.outputs, mask, (Product(parts),), **attention.attributes)


def _second(net: Net, node: Node) -> None:
    after = net.sole_reader(node.outputs[0], LINEAR)
    if after and node.attributes and not after.attributes and len(node.products) == 1:
        _grown(net, node, after.outputs, products=node.products + after.products)


def _residual(net: Net, node: Node) -> None:
    if step := net.sole_reader(node.outputs[0], "Add"):
        other = other_input(step, node.outputs[0])
        if (shape := net.shape(other)) and shape == net.shape(node.outputs[0]):
            _grown(net, node, step.outputs, {RESIDUAL: other})


def _norm(net: Net, norm: Node) -> None:
    """It joins the product after it if only that needs it, and otherwise the one before."""
    x, result, (scale, bias) = norm.inputs[0], norm.outputs[0], (norm.input(1), norm.input(2))
    shape, axis = net.shape(x) or (), norm.attributes.get("axis", -1)
    vectors = {net.shape(name) for name in (scale, bias) if name}
    if not shape or axis not in (-1, len(shape) - 1) or vectors != {shape[-1:]}:
        return
    if any(norm.outputs[1:]) or any(net.tensor(name) is None for name in (scale, bias) if name):
        return
    kind = "layer" if norm.op == LAYER_NORM else "rms"
    epsilon = float(norm.attributes.get("epsilon", 1e-5))
    after, before = net.sole_reader(result, LINEAR), net.maker(x, LINEAR)
    if after and after.inputs[X] == result and not after.inputs[PRE_SCALE]:
        inputs = {X: x, PRE_SCALE: scale, PRE_BIAS: bias}
        _grown(net, after, after.outputs[:1], inputs, pre_norm=kind, pre_epsilon=epsilon)
    elif before and net.sole_reader(x) and not before.inputs[POST_SCALE]:
        inputs = {POST_SCALE: scale, POST_BIAS: bias}
        _grown(net, before, [result], inputs, post_norm=kind, post_epsilon=epsilon)
