"""Matrix products."""

from onnx import TensorProto

from opstage.loader.proof.dims import Dim, Shape, broadcast
from opstage.loader.proof.facts import Fact
from opstage.loader.proof.rules.elementwise import rounded
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, aligned


def _product(step: Step, second: int = 1, dtype: int | None = None) -> Fact:
    """numpy's matmul of the first input and another."""
    one, other = step.shape(0), step.shape(second)
    flip_one = bool(step.attribute("transA")) and len(one) > 1
    flip_other = bool(step.attribute("transB")) and len(other) > 1
    stack = broadcast(one[:-2], other[:-2])
    shape = list(stack)
    left, right = list(aligned(one[:-2], len(stack))), list(aligned(other[:-2], len(stack)))
    if len(one) > 1:
        left += [None, len(shape)] if flip_one else [len(shape), None]
        shape.append(one[-1 if flip_one else -2])
    if len(other) > 1:
        right += [len(shape), None] if flip_other else [None, len(shape)]
        shape.append(other[-2 if flip_other else -1])
    routes: dict[int, Route] = {0: left, second: right}
    if bias := {"Gemm": 2, "FusedGemm": 2, "QGemm": 6, "GemmFastGelu": 2}.get(step.op):
        routes[bias] = aligned(step.shape(bias), len(shape))
    if step.op == "MatMulIntegerToFloat" and len(step.shape(2)) > 1:  # A scale for each row.
        routes[2] = aligned(step.shape(2), len(shape))
    return step.carry(shape, routes, dtype)


@rule("MatMul", ms="FusedMatMul TransposeMatMul GemmFastGelu")
def _matmul(step: Step) -> Fact:
    if step.attribute("transBatchA") or step.attribute("transBatchB"):
        raise Unproved
    return _product(step)


@rule("Gemm", ms="FusedGemm")
def _gemm(step: Step) -> Fact:
    step.shape(0, rank=2)
    return _product(step)


@rule("MatMulInteger", ms="MatMulInteger16")
def _integer(step: Step) -> Fact:
    return _product(step, dtype=TensorProto.INT32)


@rule(ms="MatMulIntegerToFloat")
def _integer_to_float(step: Step) -> Fact:
    return _product(step, dtype=step[2].dtype)


@rule("QLinearMatMul", ms="QGemm")
def _quantized(step: Step) -> Fact:
    unscaled = step.op == "QGemm" and not step.has(7)
    return _product(step, 3, TensorProto.FLOAT if unscaled else None)


@rule(ms="DynamicQuantizeMatMul")
def _dynamic(step: Step) -> Fact:
    return rounded(step, _product(step))


@rule(ms="MatMulNBits MatMulBnb4")
def _packed(step: Step) -> Fact:
    if not step.attribute("transB", 1):
        raise Unproved
    shape = step.shape()[:-1]
    return step.carry((*shape, step.attribute("N")), {0: range(len(shape))})


@rule(ms="CDist")
def _distances(step: Step) -> Fact:
    return step.carry((step.shape(0, 2)[0], step.shape(1, 2)[0]), {0: [0], 1: [1]})


@rule("Einsum")
def _einsum(step: Step) -> Fact:
    equation = step.attribute("equation").replace(" ", "").replace("...", ".")
    operands, arrow, result = equation.partition("->")
    terms = operands.split(",")
    shapes = [step.shape(index) for index in range(len(terms))]
    if not arrow:
        once = sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        result = "." * ("." in operands) + "".join(once)
    widths = [len(shape) - len(term) + 1 for term, shape in zip(terms, shapes, strict=True)]
    widest = max((w for w, term in zip(widths, terms, strict=True) if "." in term), default=0)
    made = _letters(result, widest)
    sizes: dict[str, Shape] = {}
    routes: dict[int, Route] = {}
    for index, (term, shape, width) in enumerate(zip(terms, shapes, widths, strict=True)):
        axes: list[tuple[str, Dim]] = list(zip(_letters(term, width), shape, strict=True))
        for letter, dim in axes:
            sizes[letter] = broadcast(sizes.get(letter, ()), (dim,))
        routes[index] = [made.index(c) if c in made and dim != 1 else None for c, dim in axes]
    return step.carry([sizes[letter][0] for letter in made], routes)


def _letters(term: str, width: int) -> list[str]:
    """A name for each axis. Those of an ellipsis are numbered from its end."""
    before, dot, after = term.partition(".")
    return [*before, *(str(place) for place in range(-width if dot else 0, 0)), *after]
