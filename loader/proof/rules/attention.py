"""Fused attention and recurrent layers, which work along a sequence within each row."""

from onnx import TensorProto

from opstage.loader.proof.dims import Dim, Shape, floor_divide, maximum, product
from opstage.loader.proof.facts import Fact
from opstage.loader.proof.rules.elementwise import rounded
from opstage.loader.proof.rules.reshaping import regroup
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, aligned


def _first(step: Step, *indices: int) -> dict[int, Route]:
    """These inputs have the op's own batch axis first."""
    return {index: [0] for index in indices if step.has(index)}


def _first_or_one(step: Step, index: int) -> dict[int, Route]:
    """This input has the op's batch axis first, or one entry for all rows."""
    return {index: aligned(step.shape(index)[:1], 1)} if step.has(index) else {}


def _heads(shape: Shape, count: int) -> Shape:
    """As (batch, heads, length, width), from that or from (batch, length, heads * width)."""
    if len(shape) == 4:
        return shape
    batch, length, hidden = shape
    return batch, count, length, floor_divide(hidden, count)


def _extended(step: Step, new: Shape, past: int) -> Shape:
    length = new[2] + step.shape(past, 4)[2] if step.has(past) else new[2]
    return *new[:2], length, new[3]


@rule("Attention")
def _attention(step: Step) -> list[Fact]:
    query = _heads(step.shape(0), step.attribute("q_num_heads"))
    key, value = (_heads(step.shape(i), step.attribute("kv_num_heads")) for i in (1, 2))
    key, value = _extended(step, key, 4), _extended(step, value, 5)
    routes = _first(step, 0, 1, 2, 4, 5, 6)
    if len(step.shape(3)) == 4:
        routes |= _first_or_one(step, 3)
    shape: Shape = (*query[:3], value[3])
    if len(step.shape(0)) == 3:
        shape = (query[0], query[2], query[1] * value[3])
    return [step.carry(each, routes) for each in (shape, key, value, (*query[:3], key[2]))]


@rule(ms="Attention QAttention")
def _packed_attention(step: Step) -> list[Fact]:
    batch, length, _ = step.shape(0, 3)
    mask, past = (5, 8) if step.op == "QAttention" else (3, 4)
    widths = step.attribute("qkv_hidden_sizes") or [floor_divide(step.shape(1)[1], 3)]
    routes = _first(step, 0, mask)
    if step.op == "Attention":
        routes |= _first_or_one(step, 5)
    if step[mask].varies and len(step.shape(mask)) == 1 and step.shape(mask)[0] != batch:
        raise Unproved  # Such a mask lists all the ends, and then all the starts.
    if step.has(past):
        routes[past] = [None, 0]
    dtype = step[3].dtype if step.op == "QAttention" else None
    heads = step.attribute("num_heads")
    cached = step.shape(past, 5)[3] if step.has(past) else 0
    total = cached if step.attribute("past_present_share_buffer") else cached + length
    present = (2, batch, heads, total, floor_divide(widths[-1], heads))
    second = {i: [None if to is None else 1 for to in route] for i, route in routes.items()}
    made = step.carry((batch, length, widths[-1]), routes, dtype)
    return [made, step.carry(present, second, dtype)]


@rule(ms="MultiHeadAttention")
def _multi_head(step: Step) -> list[Fact]:
    query, heads = step.shape(0), step.attribute("num_heads")
    batch, length = query[:2]
    if step.has(8) or step.has(9):
        raise Unproved
    if step[4].varies and len(step.shape(4)) == 1 and step.shape(4)[0] != batch:
        raise Unproved
    routes = _first(step, 0, 1, 2, 4, 6, 7) | _first_or_one(step, 5)
    if not step.has(2):  # The value is packed with the key, or both with the query.
        width = step.shape(1 if step.has(1) else 0)[-1]
        return [step.carry((batch, length, heads * width), routes)]
    key, value = (_extended(step, _heads(step.shape(i), heads), i + 5) for i in (1, 2))
    shapes = (batch, length, heads * value[3]), key, value, (batch, heads, length, key[2])
    return [step.carry(shape, routes) for shape in shapes]


@rule(ms="GroupQueryAttention")
def _group_query(step: Step) -> list[Fact]:
    batch, length, hidden = step.shape(0, 3)
    heads, shared = step.attribute("num_heads"), step.attribute("kv_num_heads")
    width = floor_divide(hidden, heads if step.has(1) else heads + 2 * shared)
    routes = _first(step, 0, 1, 2, 3, 4, 5) | _first_or_one(step, 9) | _first_or_one(step, 10)
    total: Dim = step.sizes(6)[0]
    cache = (batch, shared, total, width)
    if step.has(3):
        past = step.shape(3, 4)
        cache = (batch, shared, maximum(total, past[2]), past[3])
    return [step.carry(shape, routes) for shape in ((batch, length, heads * width), cache, cache)]


@rule("RotaryEmbedding")
def _rotary(step: Step) -> Fact:
    routes = _first(step, 0, 3) if step.has(3) else _first(step, 0, 1, 2)
    return step.carry(step.shape(), routes)


@rule(ms="RotaryEmbedding")
def _rotary_with_offset(step: Step) -> Fact:
    """Positions of rank 0 or 1 are one offset for all rows."""
    positions = _first(step, 1) if len(step.shape(1)) == 2 else {}
    return step.carry(step.shape(), _first(step, 0) | positions)


@rule(ms="EmbedLayerNormalization")
def _embed(step: Step) -> list[Fact]:
    ids = step.shape(0, 2)
    routes = _first(step, 0, 1, 7) | _first_or_one(step, 8)
    made = step.carry((*ids, step.shape(2)[1]), routes, step[2].dtype)
    return [made, step.carry(ids[:1], routes, TensorProto.INT32), made]


@rule(ms="MoE QMoE")
def _experts(step: Step) -> Fact:
    """Each token goes to its experts alone. The router's scores have a line for each token."""
    tokens = step.shape()
    lines = (product(tokens[:-1]), tokens[-1])
    flat = step.given({0: regroup(step, step[0], lines)})
    return regroup(step, flat.carry(lines, {0: [0], 1: [0]}), tokens)


@rule("RNN GRU LSTM", ms="DynamicQuantizeLSTM")
def _recurrent(step: Step) -> list[Fact]:
    batch_first = step.attribute("layout", 0)
    shape = step.shape(0, rank=3)
    time, batch = (shape[1], shape[0]) if batch_first else shape[:2]
    ways = 2 if step.attribute("direction") == "bidirectional" else 1
    hidden = step.attribute("hidden_size") or step.shape(2)[-1]

    def output(dims: Shape, axis: int) -> Fact:
        route = [axis] if batch_first else [None, axis]
        routes: dict[int, Route] = {0: route, 4: [axis], 5: route, 6: route}
        made = step.carry(dims, {index: each for index, each in routes.items() if step.has(index)})
        return rounded(step, made) if step.op == "DynamicQuantizeLSTM" else made

    if batch_first:
        every, last = output((batch, time, ways, hidden), 0), output((batch, ways, hidden), 0)
    else:
        every, last = output((time, ways, batch, hidden), 2), output((ways, batch, hidden), 1)
    return [every, last, last]
