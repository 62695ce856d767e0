"""Ops in which an element of the output comes from the same element of each input."""

from functools import partial

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from opstage.loader.proof.dims import Dim, at_most, broadcast, low, marks_of
from opstage.loader.proof.facts import INDICES, MAX_ITEMS, WHOLE, Fact, known
from opstage.loader.proof.folding import FOLDED, cast, fold
from opstage.loader.proof.marks import Marks, Source, join
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, aligned, straight

_TESTS = "Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf RegexFullMatch"


@rule(
    f"""{_TESTS} Abs Acos Acosh Add Affine And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Ceil Celu Clip Cos Cosh Div Elu Erf Exp Expm1 Floor Gelu HardSigmoid
    HardSwish LeakyRelu Log Log1p Max Mean Min Mish Mod Mul Neg Not Or ParametricSoftplus Pow PRelu
    Reciprocal Relu Round Scale ScaledTanh Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""",
    ms="""BiasAdd BiasGelu FastGelu Gelu QuickGelu QLinearAdd QLinearLeakyRelu QLinearMul
    QLinearSigmoid""",
    ml="Binarizer",
)
def _elementwise(step: Step) -> Fact:
    dtype = TensorProto.BOOL if step.op in _TESTS.split() else step[step.op == "Where"].dtype
    if step.op in FOLDED and all(fact.items is not None for fact in step.inputs):
        arrays = [fact.array for fact in step.inputs]
        if np.broadcast(*arrays).size <= MAX_ITEMS:
            return known(
                dtype, np.frompyfunc(partial(fold, step.op, dtype), len(arrays), 1)(*arrays)
            )
    if dtype in INDICES and step.op in ("Add", "Sub", "Mul") and (made := _linear(step)):
        return made
    if step.op == "Where" and (chosen := _sure_choice(step)):
        return chosen
    if any(fact.stride != 0 for fact in step.inputs) and dtype in WHOLE:
        return _on_row_numbers(step, dtype)
    made = pointwise(step, dtype)
    if step.op == "Mod" and dtype in INDICES and not step.attribute("fmod"):
        divisor = step[1].bounds
        if divisor and low(divisor[0]) > 0 and not made.marks.faulty:
            return replace(made, bounds=(0, divisor[1] - 1))
    return made


def pointwise(step: Step, dtype: int | None = None) -> Fact:
    """The output of an op that broadcasts all its inputs."""
    dtype = step[0].dtype if dtype is None else dtype
    shapes = [fact.shape for fact in step.inputs if fact.shape is not None]
    if len(shapes) < len(step.inputs):
        return _unranked(step, dtype)
    shape = broadcast(*shapes)
    return step.carry(shape, {i: aligned(s, len(shape)) for i, s in enumerate(shapes)}, dtype)


def _unranked(step: Step, dtype: int) -> Fact:
    """Rows stay on their axis if nothing can add an axis before it."""
    first = next(fact for fact in step.inputs if fact.shape is None)
    others = [fact for fact in step.inputs if fact is not first]
    if first.parts is None and all(f.shape in ((), (1,)) and not f.varies for f in others):
        return replace(first, dtype=dtype, marks=join(fact.marks for fact in step.inputs))
    return replace(step.lost(), dtype=dtype)


def _linear(step: Step) -> Fact | None:
    """Follow the sums and products that turn a row's number into an index."""
    one, other = step.inputs
    bounds: tuple[Dim, Dim] | None = None
    if step.op == "Mul":
        if one.items is not None:
            one, other = other, one
        factor = other.scalar
        if factor is None or isinstance(factor, float) or marks_of(factor).varies:
            return None
        stride = one.stride * factor
        if one.bounds and low(factor) >= 0:
            bounds = one.bounds[0] * factor, one.bounds[1] * factor
    elif step.op == "Add":
        stride = one.stride + other.stride
        if one.bounds and other.bounds:
            bounds = one.bounds[0] + other.bounds[0], one.bounds[1] + other.bounds[1]
    else:
        stride = one.stride - other.stride
        if one.bounds and other.bounds:
            bounds = one.bounds[0] - other.bounds[1], one.bounds[1] - other.bounds[0]
    if one.marks.counts or other.marks.counts:
        return None
    made = pointwise(_unnumbered(step))
    return made if made.marks.faulty else replace(made, stride=stride, bounds=bounds)


def _unnumbered(step: Step) -> Step:
    return step.given({index: replace(fact, stride=0) for index, fact in enumerate(step.inputs)})


def _on_row_numbers(step: Step, dtype: int) -> Fact:
    """Such arithmetic often only checks or wraps indices, so it is not held to mix rows."""
    one, other = step[0], step[1]
    natural = one.bounds and low(one.bounds[0]) >= 0 and low(one.stride) >= 0
    if step.op in ("Less", "GreaterOrEqual") and natural and other.scalar == 0:
        answer = int(step.op != "Less")
        made = pointwise(_unnumbered(step), dtype)
        return made if made.marks.faulty else replace(made, bounds=(answer, answer))
    doubt = step.doubts("computes with each row's place in the batch")
    facts = {i: replace(f, stride=0, marks=f.marks | doubt) for i, f in enumerate(step.inputs)}
    return pointwise(step.given(facts), dtype)


def _sure_choice(step: Step) -> Fact | None:
    """A Where whose condition is the same everywhere, as when indices are known not to wrap."""
    condition = step[0]
    if not condition.bounds or condition.bounds[0] != condition.bounds[1]:
        return None
    if condition.marks.faulty or not isinstance(condition.bounds[0], int):
        return None
    chosen = step[1 if condition.bounds[0] else 2]
    return chosen if chosen.shape == broadcast(*map(step.shape, range(3))) else None


@rule("Identity MemcpyFromHost MemcpyToHost")
def _identity(step: Step) -> Fact:
    return step[0]


@rule("Cast CastLike")
def _cast(step: Step) -> Fact:
    fact = step[0]
    dtype = step.attribute("to", step[1].dtype)
    if dtype == fact.dtype != TensorProto.UNDEFINED:
        return fact
    if fact.items is not None:
        return known(dtype, np.frompyfunc(partial(cast, dtype=dtype), 1, 1)(fact.array))
    if dtype in INDICES and (fact.dtype in INDICES or fact.stride != 0):
        narrows = fact.bounds and dtype == TensorProto.INT32 and at_most(2**31, fact.bounds[1])
        return replace(fact, dtype=dtype, bounds=None if narrows else fact.bounds)
    made = pointwise(step.without(1), dtype)
    return replace(made, bounds=(0, 1)) if fact.dtype == TensorProto.BOOL else made


@rule("Dropout")
def _dropout(step: Step) -> list[Fact]:
    if step.has(2) and step[2].scalar != 0 and step[1].scalar != 0:
        return [_random(step), replace(_random(step), dtype=TensorProto.BOOL)]
    return [step[0], pointwise(step.without(1, 2), TensorProto.BOOL)]


@rule("Bernoulli RandomNormalLike RandomUniformLike RandomNormal RandomUniform Multinomial")
def _random(step: Step) -> Fact:
    """What a request draws depends on its place in the batch, or is shared with the others."""
    shape = step[0].shape if step.has(0) else tuple(step.attribute("shape"))
    dtype = step.attribute("dtype", step[0].dtype or TensorProto.FLOAT)
    if step.op == "Multinomial":
        shape = shape and (shape[0], step.attribute("sample_size", 1))
        dtype = step.attribute("dtype", TensorProto.INT32)
    marks = step[0].marks | Marks(Source.SHARED) | step.doubts("draws random numbers")
    return Fact(dtype, shape, marks, hidden=step[0].hidden)


@rule("QuantizeLinear DequantizeLinear", ms="QuantizeLinear DequantizeLinear")
def _quantize(step: Step) -> Fact:
    shape = step.shape()
    routes: dict[int, Route] = {0: straight(len(shape))}
    for index in 1, 2:
        scale = step.shape(index)
        if step.attribute("block_size"):
            routes[0] = routes[index] = straight(len(shape), [step.axis(1, len(shape))])
        elif scale not in ((), (1,)):
            routes[index] = [step.axis(1, len(shape))]
    made = step[1].dtype if step.op == "DequantizeLinear" else step[2].dtype or TensorProto.UINT8
    return step.carry(shape, routes, step.attribute("output_dtype") or made)


def rounded(step: Step, fact: Fact) -> Fact:
    """For ops that quantize their first input with one scale."""
    if step[0].marks.source != Source.BATCH:
        return fact
    return fact.marked(Marks(inexact=f"{step.label} takes its scale from the whole batch"))


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(step: Step) -> list[Fact]:
    made = rounded(step, pointwise(step, TensorProto.UINT8))
    marks = made.marks
    if marks.source == Source.BATCH:  # To accept the rounding is to take the scale as shared.
        marks = marks._replace(source=Source.SHARED)
    return [made, Fact(TensorProto.FLOAT, (), marks), Fact(TensorProto.UINT8, (), marks)]


@rule("BatchNormalization")
def _batch_norm(step: Step) -> Fact:
    shape = step.shape()
    if not step.attribute("spatial", 1):
        raise Unproved
    training = step.attribute("training_mode") or any(step.node.output[1:])
    route = [None, 1] if training else straight(len(shape))
    return step.carry(shape, {0: route} | {index: [1] for index in range(1, 5)})
