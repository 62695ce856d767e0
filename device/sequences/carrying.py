"""Work out how a model's state starts, grows and joins, and tell the core."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from opstage import _core
from opstage.device.sequences.names import carried_pairs, later_flag, refusal, step_signature
from opstage.device.values.arrays import Array
from opstage.errors import InvalidInputError
from opstage.options import Batching, State
from opstage.values import OWN_MASK, Caches, Signature, ValueInfo, describe

_MASK_TYPES = "int64", "int32", "bool", "float32"
_POSITION_TYPES = "int64", "int32"
_UNCARRIED = "string", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"


class Carried(msgspec.Struct, frozen=True):
    input: str
    output: str
    zeros: tuple[int, ...]
    """The shape of its first value: one row, and a length of zero."""
    rows: int | None
    length: int | None
    """The axis, other than the rows, whose size the model leaves open."""
    in_place: bool = False


class Carrying(msgspec.Struct, frozen=True):
    carried: list[Carried]
    tokens: list[str]
    """The inputs that have a step's tokens on axis 1. There are none without a capacity."""
    pads: bool
    """Whether sequences at different positions may share a run, if a trial agrees."""
    chunking: Literal["proved", "trial", "off"]
    """Whether a prompt gives the same answer when it is run a part at a time."""
    own_mask: bool
    """Whether the graph has been given `OWN_MASK`, after its own inputs."""


def plan_carrying(
    state: State,
    batching: Batching | None,
    signature: Signature,
    caches: Caches,
    on_host: bool,
    own_mask: bool,
) -> Carrying:
    """Raises a LoadError if the state does not fit. `on_host` is false for other providers."""
    pairs, taken = carried_pairs(state, signature), step_signature(state, signature).inputs
    free = [info for info in signature.inputs if all(info is not each for each, _ in pairs)]
    _check_supplied("mask", state.mask, _MASK_TYPES, free)
    _check_supplied("positions", state.positions, _POSITION_TYPES, free)
    if later_flag(signature) and not state.capacity:
        raise refusal("a merged decoder's cache grows, so it needs capacity=")
    batch = {i.shape[0] for i in taken if i.shape and isinstance(i.shape[0], str)} - {"?"}
    carried = [_carried(*pair, state, batching, batch, caches) for pair in pairs]
    growing = [each for each in carried if each.length is not None]
    in_place = bool(growing and state.mask and on_host) and all(
        caches.pairs.get(each.input) == each.output and each.length == 2 for each in growing
    )
    carried = [replace(each, in_place=in_place and each in growing) for each in carried]
    tokens = _token_inputs(state, batching, signature, taken) if state.capacity else []
    # A branch may be on the length, as where long texts get another rotary embedding.
    even = in_place and not caches.branches
    others = (info for info in taken if info.name not in tokens)
    pads = bool(state.mask or own_mask) and (even or not caches.fused)
    chunks = bool(tokens) and len(growing) == len(carried) and not caches.uneven
    if not (chunks and all(_is_steady(info, 0, None) for info in others)):
        return Carrying(carried, tokens, pads, "off", own_mask)
    return Carrying(carried, tokens, pads, "proved" if even else "trial", own_mask)


def whole_signature(signature: Signature, carrying: Carrying | None) -> Signature:
    """The graph as the core runs it."""
    added = (OWN_MASK,) if carrying and carrying.own_mask else ()
    return replace(signature, inputs=signature.inputs + added)


def token_outputs(carrying: Carrying, signature: Signature) -> list[str]:
    """Those that a prompt can give a part at a time."""
    lead = next(info for info in signature.inputs if info.name == carrying.tokens[0])
    dim = _token_dimension(lead)
    fitting = (info for info in signature.outputs if _is_steady(info, 0, dim))
    return [info.name for info in fitting if dim and dim in (info.shape or ())]


def install(
    core: _core.Executor,
    carrying: Carrying,
    state: State,
    batching: Batching | None,
    signature: Signature,
    memory_limit: int | None,
) -> None:
    """State gets half of the limit. The rest is for runs, so that open sequences can go on."""
    inputs = {info.name: index for index, info in enumerate(signature.inputs)}
    outputs = {info.name: index for index, info in enumerate(signature.outputs)}
    tokens = [inputs[name] for name in carrying.tokens]
    dim = _token_dimension(signature.inputs[tokens[0]]) if tokens else None
    core.carry(
        [
            (inputs[c.input], outputs[c.output], c.zeros, c.rows, c.length, c.in_place)
            for c in carrying.carried
        ],
        len(inputs) if carrying.own_mask else inputs.get(state.mask or ""),
        inputs.get(state.positions or ""),
        inputs.get(later_flag(signature) or ""),
        tokens,
        [
            (
                info.shape.index(dim) if dim and info.shape and dim in info.shape else None,
                _is_steady(info, batching.axis(info.name) if batching else 0, dim),
            )
            for info in signature.outputs
        ],
        state.capacity or 0,
        carrying.own_mask,
        memory_limit and memory_limit // 2,
    )
    if carrying.chunking == "proved":
        core.allow_chunks()


def first_position(
    carrying: Carrying, state: State, initial: Mapping[str, Array], batched: bool
) -> int:
    """Where a sequence with these first values starts: the length of the first that has one."""
    lengths = {}
    for each in carrying.carried:
        shape = initial[each.input].shape if each.input in initial else each.zeros
        open_axes = {each.length, None if batched or state.capacity else each.rows}
        if any(
            shape[axis] != size for axis, size in enumerate(each.zeros) if axis not in open_axes
        ):
            wanted = ", ".join(
                "?" if at == each.length else str(n) for at, n in enumerate(each.zeros)
            )
            raise InvalidInputError(
                f"initial[{each.input!r}] has the shape {shape}, and one sequence's is ({wanted})"
            )
        if each.length is not None and state.capacity:
            lengths[each] = shape[each.length]
    position = next(iter(lengths.values()), 0)
    if position > (state.capacity or 0):
        raise InvalidInputError(
            f"initial holds {position} tokens, which is past the capacity of {state.capacity}"
        )
    for each, length in lengths.items():
        if each.in_place and length != position:
            raise InvalidInputError(
                f"initial has {position} tokens in one cache and {length} in {each.input!r}; give "
                "every cache, all of one length"
            )
    return position


def _check_supplied(
    option: str, name: str | None, types: tuple[str, ...], free: list[ValueInfo]
) -> None:
    fitting = [i for i in free if i.element in types and i.shape and len(i.shape) == 2]
    if name is not None and all(info.name != name for info in fitting):
        raise refusal(
            f"{option}={name!r} is not an input with two axes and a type among "
            f"{', '.join(types)}; of those it has {describe(fitting)}"
        )


def _carried(
    info: ValueInfo,
    output: ValueInfo,
    state: State,
    batching: Batching | None,
    batch: set[str],
    caches: Caches,
) -> Carried:
    if info.shape is None or info.element in _UNCARRIED:
        raise refusal(
            f"input {info.name!r} ({info.type}) cannot be carried: state needs a declared shape, "
            "and numbers of at least a byte"
        )
    shape = list(info.shape)
    if len(shape) == 4 and not isinstance(shape[3], int) and info.name in caches.widths:
        shape[3] = caches.widths[info.name]
    free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    if batching:
        rows: int | None = batching.axis(info.name)
        if rows not in free and free:
            raise refusal(
                f"input {info.name!r} ({info.type}) cannot have its rows on axis {rows}; pass "
                f"axes={{{info.name!r}: {free[0]}}} to Batching"
            )
    else:
        likely = (axis for axis in free if axis == 0 or shape[axis] in batch)
        rows = next(likely, free[0] if len(free) > bool(state.capacity) else None)
    lengths = [axis for axis in free if axis != rows]
    if len(lengths) > 1:
        raise refusal(
            f"input {info.name!r} ({info.type}) leaves more open than its rows and its length; "
            "export it with its other sizes fixed"
        )
    zeros = [dim if isinstance(dim, int) else int(at == rows) for at, dim in enumerate(shape)]
    return Carried(info.name, output.name, tuple(zeros), rows, lengths[0] if lengths else None)


def _token_inputs(
    state: State, batching: Batching | None, signature: Signature, taken: tuple[ValueInfo, ...]
) -> list[str]:
    def has_rows_first(info: ValueInfo) -> bool:
        return not (batching and (info.name in batching.shared or batching.axis(info.name)))

    able = [i for i in taken if len(i.shape or ()) > 1 and not i.optional and has_rows_first(i)]
    if not able:
        raise refusal(
            "capacity counts a step's tokens, and no input has rows on axis 0 and tokens on axis "
            f"1; a step takes {describe(taken)}"
        )
    named = {_token_dimension(i) for i in signature.inputs if i.name == state.positions} - {None}
    lead = min(able, key=lambda i: (_token_dimension(i) not in named, "int" not in i.element))
    dim = _token_dimension(lead)
    return [
        lead.name,
        *(i.name for i in able if i is not lead and dim and _token_dimension(i) == dim),
    ]


def _token_dimension(info: ValueInfo) -> str | None:
    dim = (info.shape or ())[1]
    return dim if isinstance(dim, str) and dim != "?" else None


def _is_steady(info: ValueInfo, rows: int, tokens: str | None) -> bool:
    """Whether its shape follows from the number of rows and of a step's tokens."""
    dims = (dim for axis, dim in enumerate(info.shape or ()) if axis != rows)
    return info.shape is not None and all(isinstance(d, int) or (d and d == tokens) for d in dims)
