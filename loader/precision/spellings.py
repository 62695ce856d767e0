"""Bring the many spellings of an activation or a norm down to one node each."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opstage.loader.precision.net import Net, Node

MICROSOFT = "com.microsoft::"
LAYER_NORM, RMS_NORM = "LayerNormalization", "SimplifiedLayerNormalization"

_QUICK = 1.702
_erf = np.vectorize(math.erf)


def _sigmoid(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
    "quick_gelu": lambda x: x * _sigmoid(_QUICK * x),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Erf": _erf,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Relu": _ACTIVATIONS["relu"],
    f"{MICROSOFT}Gelu": _ACTIVATIONS["gelu"],
    f"{MICROSOFT}FastGelu": _ACTIVATIONS["gelu_tanh"],
}
_SIZES = np.concatenate([np.geomspace(1e-12, 1e12, 97), np.linspace(0.25, 8, 32)])
_SAMPLES = np.concatenate([-_SIZES, [0], _SIZES])
_MOST_NODES = 12
"""In one activation."""


def split_fused(net: Net) -> None:
    """Take apart the nodes in which ONNX Runtime has joined a sum with what follows it."""
    for node in net.find(f"{MICROSOFT}BiasGelu", f"{MICROSOFT}FastGelu"):
        if node.input(1):
            total = net.add("Add", *node.inputs, like=node.outputs[0])
            net.put(Node(node.op.replace("Bias", ""), [total], node.outputs))
    for norm, bias in (LAYER_NORM, 4), (RMS_NORM, 3):
        for node in net.find(f"{MICROSOFT}Skip{norm}"):
            result, *statistics = node.outputs[:3]
            if any(statistics):
                continue
            first, skip = node.inputs[:2]
            if node.input(bias):
                first = net.add("Add", first, node.inputs[bias], like=first)
            total = "".join(node.outputs[3:]) or net.new_name(result)
            net.put(Node("Add", [first, skip], [total]))
            attributes = {"epsilon": node.attributes.get("epsilon", 1e-12)}
            net.put(Node(norm, [total, *filter(None, node.inputs[2:bias])], [result], attributes))


def join_rms_norms(net: Net) -> None:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, where ONNX Runtime has not seen it."""
    for power in net.find("Pow"):
        x, shape = power.inputs[0], net.shape(power.inputs[0])
        mean = net.sole_reader(power.outputs[0], "ReduceMean")
        total = mean and net.sole_reader(mean.outputs[0], "Add")
        root = total and net.sole_reader(total.outputs[0], "Sqrt")
        if not (mean and total and root and shape and net.scalar(power.inputs[1]) == 2):
            continue
        epsilon = net.scalar(other_input(total, mean.outputs[0]))
        last = net.integers(mean, 1, "axes") in ([-1], [len(shape) - 1])
        if epsilon is None or not last or not mean.attributes.get("keepdims", 1):
            continue
        divisor, step = root.outputs[0], net.sole_reader(root.outputs[0], "Div", "Reciprocal")
        if step and (step.op == "Reciprocal" or net.scalar(step.inputs[0]) == 1):
            inverse, step = step.outputs[0], net.sole_reader(step.outputs[0], "Mul")
            step = step if step and other_input(step, inverse) == x else None
        elif step and step.inputs != [x, divisor]:
            continue
        if step and (scaled := net.sole_reader(step.outputs[0], "Mul")):
            scale = other_input(scaled, step.outputs[0])
            if net.tensor(scale) is not None and net.shape(scale) == shape[-1:]:
                net.put(Node(RMS_NORM, [x, scale], scaled.outputs, {"epsilon": epsilon}))


def find_activation(net: Net, x: str) -> tuple[dict[str, Any], str] | None:
    """The activation that is all that reads a value, as attributes, and the name of its result.

    The nodes are told by what they compute, so their order and grouping do not matter.
    """
    values: dict[str, Any] = {x: _SAMPLES}
    members: list[Node] = []
    while len(members) < _MOST_NODES:
        waiting = (node for name in values for node in net.readers(name) if node not in members)
        steps = ((node, _compute(net, node, values)) for node in waiting)
        node, result = next((step for step in steps if step[1] is not None), (None, None))
        if node is None or result is None:
            return None
        members.append(node)
        closed = all(n not in net.outputs and {*net.readers(n)} <= {*members} for n in values)
        for name, function in _ACTIVATIONS.items() if closed else ():
            if (abs(result - function(_SAMPLES)) <= 1e-6 * abs(_SAMPLES)).all():
                quick = {"activation": "silu", "alpha": _QUICK}
                return quick if name == "quick_gelu" else {"activation": name}, node.outputs[0]
        values[node.outputs[0]] = result
    return None


def other_input(node: Node, name: str) -> str:
    return node.inputs[node.inputs[0] == name]


def _compute(net: Net, node: Node, values: dict[str, Any]) -> Any:
    """None unless it is elementwise, and takes only these values and single numbers."""
    function = _ELEMENTWISE.get(node.op)
    if node.op == "Gelu":
        function = _ACTIVATIONS["gelu_tanh" if b"tanh" in node.attributes.values() else "gelu"]
    elif node.op == f"{MICROSOFT}QuickGelu" and (x := values.get(node.inputs[0])) is not None:
        return x * _sigmoid(node.attributes.get("alpha", _QUICK) * x)
    if function is None:
        return None
    operands = [values[n] if n in values else net.scalar(n) for n in node.inputs if n]
    if any(operand is None for operand in operands):
        return None
    with np.errstate(all="ignore"):
        return function(*operands)
