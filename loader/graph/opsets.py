"""Bring two models to the same opsets and IR version, with no change to what they compute."""

from contextlib import suppress

from onnx import GraphProto, ModelProto, defs, helper, version_converter

from opstage.errors import LoadError
from opstage.loader.graph.constants import FIRST_WITH_DEFAULTS
from opstage.loader.graph.copy import Graph
from opstage.loader.graph.inline import inline_functions, local_functions, reachable_nodes
from opstage.loader.graph.traverse import graphs, op_key, op_of


def reconcile(first: Graph, second: Graph) -> None:
    """The second stays as it is, if the first's ops mean the same in its opsets."""
    a, b = first.proto, second.proto
    assert a and b
    theirs = local_functions(b)
    if any(theirs.get(key, function) != function for key, function in local_functions(a).items()):
        _inline_all(a)
    ours, versions = _versions(a), _versions(a) | _versions(b)
    for domain, version in ours.items():
        if _fits(a, domain, versions[domain]):
            continue
        if _fits(b, domain, version):
            versions[domain] = version
        else:
            older = first if version < versions[domain] else second
            versions[domain] = max(version, versions[domain])
            _convert(older, domain, versions[domain])
    ir_version = max(a.ir_version, b.ir_version, FIRST_WITH_DEFAULTS)
    for model in a, b:
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*opset) for opset in versions.items())
        if model.ir_version < FIRST_WITH_DEFAULTS:
            for graph in graphs(model.graph):
                unlist_initializers(graph)
        model.ir_version = ir_version


def _versions(model: ModelProto) -> dict[str, int]:
    return {op_key(opset.domain, "")[0]: opset.version for opset in model.opset_import}


def _fits(model: ModelProto, domain: str, version: int) -> bool:
    """Whether each of its ops in the domain has the same definition at that version."""
    own = _versions(model)[domain]
    ops = set(map(op_of, reachable_nodes(model.graph.node, local_functions(model))))
    return all(_since(op, own) == _since(op, version) for op in ops if op[0] == domain)


def _since(op: tuple[str, str], version: int) -> int | None:
    with suppress(defs.SchemaError):
        return int(defs.get_schema(op[1], version, op[0]).since_version)
    return None


def _convert(graph: Graph, domain: str, version: int) -> None:
    model = graph.proto
    assert model
    try:
        if domain:
            raise RuntimeError("only the standard domain can be converted")
        _inline_all(model)
        model.graph.CopyFrom(version_converter.convert_version(model, version).graph)
    except Exception as error:  # The converter's errors have no common base.
        raise LoadError(
            f"model {graph.label!r} has opset {_versions(model)[domain]} of {domain or 'ai.onnx'} "
            f"and the other has {version}, to which it cannot be converted: {error}; export both "
            "with one opset"
        ) from error


def _inline_all(model: ModelProto) -> None:
    functions = {(function.domain, function.name) for function in model.functions}
    inline_functions(model, lambda node: (node.domain, node.op_type) not in functions)


def unlist_initializers(graph: GraphProto) -> None:
    """In a later IR version, they would be inputs that callers can give."""
    names = {tensor.name for tensor in graph.initializer}
    for index, value in reversed(list(enumerate(graph.input))):
        if value.name in names:
            del graph.input[index]
