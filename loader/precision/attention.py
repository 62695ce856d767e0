"""Find attention, however its exporter cut the heads apart and put them together again.

The reshapes and transposes are not matched one by one. They are applied to the axes' factors, which
are the batch, the tokens, the heads and the head's size, to see where each ends up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from opstage.loader.precision.net import ATTENTION, Net, Node
from opstage.loader.precision.spellings import MICROSOFT, other_input
from opstage.loader.proof.dims import Dim, Shape, product

MATMULS = "MatMul", f"{MICROSOFT}FusedMatMul"
_VIEWS = "Reshape", "Transpose", "Identity", "Flatten"
_MASKED = -1e30
"""Adding a score to this changes nothing, so to put it in a score's place is to add it."""

Layout = list[str]
"""For each axis, a letter for each of its factors: ["b", "s", "hd"]. Sizes of 1 are left out."""


class _Sizes(NamedTuple):
    b: Dim
    s: Dim
    h: int
    d: int

    def layout(self, *axes: str) -> Layout:
        return ["".join(c for c in axis if getattr(self, c) != 1) for axis in axes]

    def split(self, shape: Shape, last: str) -> Layout | None:
        """A layout with the heads apart, which ends in these two factors."""
        layout = self.regroup(self.layout("bh"), shape[:-2])
        return layout and layout + self.layout(*last)

    def regroup(self, layout: Layout, shape: Shape) -> Layout | None:
        factors, axes = list("".join(layout)), []
        for dim in shape:
            axis = ""
            while product(getattr(self, c) for c in axis) != dim:
                if not factors:
                    return None
                axis += factors.pop(0)
            axes.append(axis)
        return None if factors else axes

    def move(self, net: Net, layout: Layout | None, node: Node) -> Layout | None:
        if layout is None or node.op not in _VIEWS:
            return layout
        if node.op == "Transpose":
            order = node.attributes.get("perm") or range(len(layout))[::-1]
            return [layout[axis] for axis in order]
        shape = net.shape(node.outputs[0])
        return None if shape is None else self.regroup(layout, shape)


class _Operand(NamedTuple):
    name: str
    sizes: _Sizes
    scale: float
    apart: str = ""
    """If it exists only with its heads apart, the last two of its four axes."""


class _Scores(NamedTuple):
    product: Node
    scale: float
    masks: list[tuple[Node, str]]
    """Each Add or Where, with the name under which the scores enter it."""


class _Mixing(NamedTuple):
    product: Node
    zeros: bool
    """Whether a query that may see no key gets zeros, and not NaN."""
    shown: list[str]
    """The probabilities, if they are an output of the graph."""


def fuse_attention(net: Net) -> None:
    for softmax in net.find("Softmax"):
        _fuse(net, softmax)


def _fuse(net: Net, softmax: Node) -> None:
    shape = net.shape(softmax.inputs[0]) or ()
    last = softmax.attributes.get("axis", -1 if net.opset >= 13 else 1) in (-1, len(shape) - 1)
    if len(shape) not in (3, 4) or not last or not (scores := _scores(net, softmax)):
        return
    if not (mixing := _mixing(net, softmax)):
        return
    first, second = scores.product, mixing.product
    flipped = bool(first.attributes.get("transB"))
    if not _is_plain(first, "transB") or not _is_plain(second):
        return
    q = _operand(net, first.inputs[0], "sd")
    k = _operand(net, first.inputs[1], "sd" if flipped else "ds")
    v = _operand(net, second.inputs[1], "sd")
    if not (q and k and v and k.sizes == v.sizes and q.sizes._replace(s=k.sizes.s) == k.sizes):
        return
    (b, s, h, d), scale = q.sizes, scores.scale * q.scale * k.scale
    if v.scale * second.attributes.get("alpha", 1) != 1:
        return
    if (k.apart or v.apart) and k.sizes.s != s:
        return  # They come from a cache, which would be copied at every step.
    squares = *(name for _, name in scores.masks), *mixing.shown
    if any(net.shape(name) != (b, h, s, k.sizes.s) for name in squares):
        return
    if not (end := _end(net, second, q.sizes)):
        return
    mask = ""
    for node, name in scores.masks:
        if mask or node.op == "Where":  # It does to the mask so far what it did to the scores.
            mask = mask or net.constant(np.zeros((), np.float32))
            mask = net.add(node.op, *(mask if each == name else each for each in node.inputs))
        else:
            mask = other_input(node, name)
    inputs = [_with_heads_joined(net, operand) for operand in (q, k, v)]
    result = end if len(net.shape(end) or ()) == 3 else net.new_name()
    attributes = {"heads": h, "scale": scale, "zero_if_all_masked": int(mixing.zeros)}
    net.put(Node(ATTENTION, [*inputs, mask], [result, *mixing.shown], attributes))
    if result != end:
        net.know(result, (b, s, h * d))
        net.put(Node("Reshape", [result, net.constant(np.array([-1, h * d]))], [end]))


def _is_plain(node: Node, *allowed: str) -> bool:
    return not any(
        value for name, value in node.attributes.items() if name not in ("alpha", *allowed)
    )


def _scaling(net: Net, node: Node) -> tuple[str, float] | None:
    """If it multiplies by a single number: its other input, and that number."""
    for index in {"Mul": (1, 0), "Div": (1,)}.get(node.op, ()):
        if factor := net.scalar(node.inputs[index]):
            return node.inputs[1 - index], factor if node.op == "Mul" else 1 / factor
    return None


def _keeps_matrices(net: Net, node: Node) -> bool:
    """Whether it only regroups the axes before the last two."""
    if node.op not in ("Reshape", "Identity"):
        return False
    before, after = net.shape(node.inputs[0]), net.shape(node.outputs[0])
    return bool(before and after and before[-2:] == after[-2:])


def _scores(net: Net, softmax: Node) -> _Scores | None:
    """Go back from the softmax to the product of the queries and the keys."""

    def follow(name: str, scaled: bool) -> _Scores | None:
        if not (node := net.maker(name)) or not net.sole_reader(name, but="Shape"):
            return None
        if node.op in MATMULS:
            return _Scores(node, node.attributes.get("alpha", 1.0), [])
        if _keeps_matrices(net, node):
            return follow(node.inputs[0], scaled)
        if scaling := _scaling(net, node):
            found = follow(scaling[0], True)
            return found and found._replace(scale=found.scale * scaling[1])
        places = () if scaled else {"Add": (0, 1), "Where": (1, 2)}.get(node.op, ())
        for index in places:
            filler = net.scalar(node.inputs[3 - index], 4) if node.op == "Where" else _MASKED
            same = len(net.shape(name) or ()) == 4 and filler is not None and filler <= _MASKED
            if same and (found := follow(node.inputs[index], False)):
                return found._replace(masks=[*found.masks, (node, node.inputs[index])])
        return None

    return follow(softmax.inputs[0], False)


def _mixing(net: Net, softmax: Node) -> _Mixing | None:
    """Go on from the softmax to the product that takes the probabilities to the values."""
    name, zeros = softmax.outputs[0], False
    readers = {node.op: node for node in net.readers(name)}
    if len(net.readers(name)) == 2 and readers.keys() == {"IsNaN", "Where"}:
        test, where = readers["IsNaN"].outputs[0], readers["Where"]
        if name in net.outputs or where.inputs[::2] != [test, name] or not net.sole_reader(test):
            return None
        if net.scalar(where.inputs[1]) != 0:
            return None
        name, zeros = where.outputs[0], True
    shown: list[str] = []
    while True:
        shown += [name] * (name in net.outputs)
        after = [node for node in net.readers(name) if node.op != "Shape"]
        if len(after) != 1 or after[0].inputs[0] != name or len(shown) > 1:
            return None
        if after[0].op in MATMULS:
            return _Mixing(after[0], zeros, shown)
        if not _keeps_matrices(net, after[0]):
            return None
        name = after[0].outputs[0]


def _sources(net: Net, name: str) -> Iterator[tuple[str, list[Node], float]]:
    """Each value that this one is a view or a multiple of, with the steps and the factor."""
    steps: list[Node] = []
    scale = 1.0
    while node := net.maker(name):
        if scaling := _scaling(net, node):
            name, scale = scaling[0], scale * scaling[1]
        elif node.op in _VIEWS:
            name = node.inputs[0]
        else:
            return
        steps = [node, *steps]
        yield name, steps, scale


def _operand(net: Net, name: str, last: str) -> _Operand | None:
    """The value, of shape [batch, tokens, heads * size], that this one was cut from."""
    shape, fact = net.shape(name) or (), net.facts.get(name)
    size = shape[last.index("d") - 2] if len(shape) in (3, 4) else None
    if not (isinstance(size, int) and size and fact and fact.dtype == TensorProto.FLOAT):
        return None
    for source, steps, scale in reversed(list(_sources(net, name))):
        whole = net.shape(source) or ()
        if len(whole) != 3 or not isinstance(whole[2], int) or whole[2] % size:
            continue
        sizes = _Sizes(whole[0], whole[1], whole[2] // size, size)
        layout: Layout | None = sizes.layout("b", "s", "hd")
        for step in steps:
            layout = sizes.move(net, layout, step)
        # With its heads among its rows, a value would pass for one that has a single head.
        if (
            layout
            and layout == sizes.split(shape, last)
            and (len(shape) == 3 or shape[1] == sizes.h)
        ):
            return _Operand(source, sizes, scale)
    if len(shape) == 4 and isinstance(shape[1], int):
        return _Operand(name, _Sizes(shape[0], shape[last.index("s") + 2], shape[1], size), 1, last)
    return None


def _with_heads_joined(net: Net, operand: _Operand) -> str:
    if not operand.apart:
        return operand.name
    order = [0, 2, 1, 3] if operand.apart == "sd" else [0, 3, 1, 2]
    target = net.constant(np.array([0, 0, operand.sizes.h * operand.sizes.d]))
    return net.add("Reshape", net.add("Transpose", operand.name, perm=order), target)


def _end(net: Net, mixing: Node, sizes: _Sizes) -> str | None:
    """The value in which the heads are side by side again."""
    name = mixing.outputs[0]
    layout = sizes.split(net.shape(name) or (), "sd")
    while layout and (node := net.sole_reader(name, *_VIEWS, but="Shape")):
        name, layout = node.outputs[0], sizes.move(net, layout, node)
        if layout in (sizes.layout("b", "s", "hd"), sizes.layout("bs", "hd")):
            return name
    return None
