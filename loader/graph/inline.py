"""Replace calls of a model's local functions by their bodies.

`onnx.inliner` refuses a function whose opset differs from the model's, which ONNX Runtime runs.
And packages find a node by its place in the result, which must not vary with onnx's version.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, helper

from opstage.errors import LoadError
from opstage.loader.graph.traverse import as_text, subgraphs, walk

MAX_INLINED_NODES = 200_000
_MAX_DEPTH = 64

Functions = Mapping[tuple[str, str, str], FunctionProto]


def local_functions(model: ModelProto) -> Functions:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def reachable_nodes(nodes: Iterable[NodeProto], functions: Functions) -> Iterator[NodeProto]:
    """These nodes, those of their subgraphs, and once those of each function that they call."""
    pending, unseen = [nodes], dict(functions)
    while pending:
        for _, node in walk(pending.pop()):
            yield node
            if (function := unseen.pop(_callee(node), None)) is not None:
                pending.append(function.node)


def inline_functions(model: ModelProto, wanted: Callable[[NodeProto], bool]) -> None:
    """Inline and remove each function that leads to a wanted node. Wanted nodes stay."""
    functions = {
        key: function
        for key, function in local_functions(model).items()
        if not wanted(NodeProto(domain=function.domain, op_type=function.name))
    }
    chosen = {
        key: function
        for key, function in functions.items()
        if any(map(wanted, reachable_nodes(function.node, functions)))
    }
    if not chosen:
        return
    _Inliner(chosen).rewrite(model.graph.node, 0)
    imported = {opset.domain for opset in model.opset_import}
    for index, function in reversed(list(enumerate(model.functions))):
        if (function.domain, function.name, function.overload) in chosen:
            model.opset_import.extend(o for o in function.opset_import if o.domain not in imported)
            imported.update(opset.domain for opset in function.opset_import)
            del model.functions[index]


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


class _Inliner:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._calls = 0
        self._nodes = 0

    def rewrite(self, nodes: MutableSequence[NodeProto], depth: int) -> None:
        expanded = list(self._expand(nodes, depth))
        del nodes[:]
        nodes.extend(iter(expanded))

    def _expand(self, nodes: Iterable[NodeProto], depth: int) -> Iterator[NodeProto]:
        for node in nodes:
            function = self._functions.get(_callee(node))
            if function is None:
                for _, graph in subgraphs(node):
                    self.rewrite(graph.node, depth + 1)
                yield node
                continue
            self._calls += 1
            self._nodes += len(function.node)
            if depth > _MAX_DEPTH or self._nodes > MAX_INLINED_NODES:
                raise LoadError(
                    f"local function {function.name!r} calls itself, or expands past the limits of "
                    f"{_MAX_DEPTH} levels and {MAX_INLINED_NODES:,} nodes"
                )
            prefix = f"{node.name or function.name}#{self._calls}/"
            yield from self._expand(_instantiate(function, node, prefix), depth + 1)


def _instantiate(function: FunctionProto, call: NodeProto, prefix: str) -> list[NodeProto]:
    """A copy of the body, with the call's values and attributes."""
    copy = FunctionProto()
    copy.CopyFrom(function)
    names = dict.fromkeys(("", *function.input), "")
    names.update(zip(function.input, call.input, strict=False))
    body = list(copy.node)
    passed_through = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:
            passed_through.append(helper.make_node("Identity", [names[formal]], [actual]))
        elif actual:
            names[formal] = actual

    def rename(name: str) -> str:
        return names.get(name, prefix + as_text(name))

    attributes = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    for _, node in list(walk(body)):
        node.name = node.name and prefix + as_text(node.name)
        node.input[:] = map(rename, list(node.input))
        node.output[:] = map(rename, list(node.output))
        for _, graph in subgraphs(node):
            sparse = (tensor.values for tensor in graph.sparse_initializer)
            for values in (graph.input, graph.output, graph.value_info, graph.initializer, sparse):
                for value in values:
                    value.name = rename(value.name)
        _resolve(node, attributes)
    return body + passed_through


def _resolve(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """Replace references to the function's attributes; drop those that have no value."""
    for index, attribute in reversed(list(enumerate(node.attribute))):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference and reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[index]
