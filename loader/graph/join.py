"""Make one graph of two, in which outputs of the first feed inputs of the second."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, TensorShapeProto, ValueInfoProto, helper

from opstage.loader.graph.traverse import graphs
from opstage.values import TYPE_NAMES


def join(first: ModelProto, second: ModelProto, connect: Mapping[str, str] | None) -> ModelProto:
    """They must have the same opsets. Both are used up, and the result is the second."""
    a, b = first.graph, second.graph
    feeds = _feeds(a, b, connect)
    shared = _by_name(a.input).keys() & _by_name(b.input).keys() - feeds.keys()
    _close_ends(a, b, feeds, shared)
    _part_names(a, b, feeds, shared)
    a.MergeFrom(b)
    b.CopyFrom(a)
    second.functions.extend(f for f in first.functions if f not in second.functions)
    keys = {entry.key for entry in second.metadata_props}
    second.metadata_props.extend(entry for entry in first.metadata_props if entry.key not in keys)
    return second


def _close_ends(a: GraphProto, b: GraphProto, feeds: Mapping[str, str], shared: set[str]) -> None:
    """Check the inputs and outputs that meet, and leave only those that callers will see."""
    given, made, taken = _by_name(a.input), _by_name(a.output), _by_name(b.input)
    wires = [(made[source], taken[target]) for target, source in feeds.items()]
    pairs = [*wires, *((given[name], taken[name]) for name in sorted(shared))]
    for pair in pairs:
        _check_fit(*pair)
    for name in shared & {tensor.name for tensor in (*a.initializer, *b.initializer)}:
        raise ValueError(f"both models have an input {name!r}, and it has a default; rename one")
    _rename_dimensions(a, b, pairs)
    _drop(a.value_info, set(feeds.values()))
    for source, target in wires:  # After a custom op, nothing else may know the shape.
        if source.name not in given:
            a.value_info.add(
                name=source.name, type=(source if _dimensions(source) else target).type
            )
    _drop(a.output, set(feeds.values()))
    for values in b.input, b.initializer, b.value_info:
        _drop(values, {*feeds, *shared})


def _part_names(a: GraphProto, b: GraphProto, feeds: Mapping[str, str], shared: set[str]) -> None:
    """Change each name that both have, unless callers use it, and lead the feeds to their nodes."""
    ours, theirs = ({value.name for value in (*g.input, *g.output)} for g in (a, b))
    for name in ours & theirs - shared:
        raise ValueError(f"both models would have an input or output {name!r}; rename one")
    clashes = _names(a) & _names(b) - shared
    fresh = _fresh(clashes, _names(a) | _names(b))
    in_first = {name: fresh[name] for name in clashes - ours}
    wires = {target: in_first.get(source, source) for target, source in feeds.items()}
    inner = {target: wire for target, wire in wires.items() if target not in theirs}
    _rename(a, in_first)
    _rename(b, {name: fresh[name] for name in clashes & ours} | inner)
    for target in sorted(wires.keys() & theirs):  # It is an output of the second too.
        a.node.append(helper.make_node("Identity", [wires[target]], [target]))
    labels = [{node.name for g in graphs(top) for node in g.node} for top in (a, b)]
    relabelled = _fresh(labels[0] & labels[1] - {""}, labels[0] | labels[1])
    for node in (node for graph in graphs(a) for node in graph.node):
        node.name = relabelled.get(node.name, node.name)


def _feeds(a: GraphProto, b: GraphProto, connect: Mapping[str, str] | None) -> dict[str, str]:
    """For each input of the second graph that is fed, the output of the first that feeds it."""
    outputs, inputs = list(_by_name(a.output)), list(_by_name(b.input))
    have = f"the first model gives {outputs}, and the second takes {inputs}"
    if connect is None:
        required = [name for name in inputs if name not in {t.name for t in b.initializer}]
        connect = {name: name for name in outputs if name in inputs}
        if not connect and len(outputs) == len(required) == 1:
            connect = {outputs[0]: required[0]}
    if not connect:
        raise ValueError(f"say which output feeds which input, with connect={{...}}: {have}")
    for source, target in connect.items():
        if source not in outputs or target not in inputs:
            raise ValueError(f"cannot connect {source!r} to {target!r}: {have}")
        if list(connect.values()).count(target) > 1:
            raise ValueError(f"connect feeds input {target!r} twice")
    return {target: source for source, target in connect.items()}


def _check_fit(given: ValueInfoProto, wanted: ValueInfoProto) -> None:
    one, other = given.type.tensor_type, wanted.type.tensor_type
    fits = given.type.WhichOneof("value") == wanted.type.WhichOneof("value")
    fits &= one.elem_type == other.elem_type
    if one.HasField("shape") and other.HasField("shape"):
        sizes = [
            (x.dim_value, y.dim_value) for x, y in zip(one.shape.dim, other.shape.dim, strict=False)
        ]
        fits &= len(one.shape.dim) == len(other.shape.dim)
        fits &= all(x == y or min(x, y) <= 0 for x, y in sizes)
    if not fits:
        raise ValueError(
            f"{given.name!r} of the first model is {_spell(given)}, and input {wanted.name!r} of "
            f"the second is {_spell(wanted)}"
        )


def _spell(value: ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        return f"of a {value.type.WhichOneof('value')}".replace("_", " ")
    sizes = [each.dim_param or str(each.dim_value or "?") for each in _dimensions(value)]
    shape = f"[{', '.join(sizes)}]" if value.type.tensor_type.HasField("shape") else ""
    return TYPE_NAMES.get(value.type.tensor_type.elem_type, "unknown") + shape


def _rename_dimensions(
    a: GraphProto, b: GraphProto, pairs: list[tuple[ValueInfoProto, ValueInfoProto]]
) -> None:
    """ONNX Runtime takes dimensions of one name to be equal, so none may be shared by chance.

    Where two values become one, a dimension takes the name that the first graph has for it.
    """
    ours, theirs = ([d for v in _values(graph) for d in _dimensions(v)] for graph in (a, b))
    names = [{dimension.dim_param for dimension in each} - {""} for each in (ours, theirs)]
    renamed = _fresh(names[0] & names[1], names[0] | names[1])
    for made, taken in pairs:
        for x, y in zip(_dimensions(made), _dimensions(taken), strict=False):
            if x.dim_param and y.dim_param:
                renamed[y.dim_param] = x.dim_param
    for dimension in theirs:
        if dimension.dim_param in renamed:
            dimension.dim_param = renamed[dimension.dim_param]


def _dimensions(value: ValueInfoProto) -> list[TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)


def _values(top: GraphProto) -> Iterator[ValueInfoProto]:
    for graph in graphs(top):
        yield from (*graph.input, *graph.output, *graph.value_info)


def _tensors(top: GraphProto) -> Iterator[TensorProto]:
    for graph in graphs(top):
        yield from (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))


def _names(top: GraphProto) -> set[str]:
    """Of its values, in subgraphs too, where a name must not hide an outer one."""
    nodes = (node for graph in graphs(top) for node in graph.node)
    used = {name for node in nodes for name in (*node.input, *node.output)}
    return {*used, *(v.name for v in _values(top)), *(t.name for t in _tensors(top))} - {""}


def _rename(top: GraphProto, names: Mapping[str, str]) -> None:
    named: list[Any] = [*_values(top), *_tensors(top)]
    for value in named:
        value.name = names.get(value.name, value.name)
    for node in (node for graph in graphs(top) for node in graph.node):
        for each in node.input, node.output:
            each[:] = [names.get(name, name) for name in each]


def _fresh(names: Iterable[str], taken: set[str]) -> dict[str, str]:
    """A name for each that is not taken. No two get the same, since each ends in its number."""
    return {
        name: next(new for n in itertools.count(1) if (new := f"{name}_{n}") not in taken)
        for name in names
    }


def _by_name(values: Iterable[ValueInfoProto]) -> dict[str, ValueInfoProto]:
    return {value.name: value for value in values}


def _drop(values: Any, names: set[str]) -> None:
    for index, value in reversed(list(enumerate(values))):
        if value.name in names:
            del values[index]
