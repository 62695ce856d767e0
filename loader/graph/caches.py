"""Find the key-value caches that GroupQueryAttention can extend where they lie."""

from collections import Counter

from onnx import ModelProto

from opstage.loader.graph.traverse import op_of, subgraphs, walk
from opstage.values import LATER, Caches

_ATTENTION = "com.microsoft", "GroupQueryAttention"
_ROUNDS_TOGETHER = "DynamicQuantizeLinear", "DynamicQuantizeMatMul"


def find_caches(proto: ModelProto) -> Caches:
    """A cache with room to spare has a misleading shape, so nothing else may even look at it."""
    graph, readers, fused, branches = proto.graph, Counter[str](), False, False
    given, uneven = {value.name for value in graph.input}, False
    for _, node in walk(graph.node):
        # Long texts may get another rotary embedding, by a branch or by their furthest position.
        uneven |= node.op_type == "ReduceMax" and not given.isdisjoint(node.input[:1])
        uneven |= node.op_type in _ROUNDS_TOGETHER
        readers.update(node.input)
        fused |= op_of(node) == _ATTENTION
        for _, body in subgraphs(node):
            readers.update(value.name for value in body.output)
            branches = True
            uneven |= list(node.input) != [LATER]
    declared = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    pairs, widths = {}, {}
    for node in (node for node in graph.node if op_of(node) == _ATTENTION):
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        plain = not numbers.get("sliding_window_cache")
        dims = declared.get(node.output[0])
        for past, present in zip(node.input[3:5], node.output[1:3], strict=False):
            if plain and readers[past] == 1 and not readers[present]:
                pairs[past] = present
            if dims and dims[-1].dim_value and not numbers.get("kv_cache_bit_width"):
                widths[past] = dims[-1].dim_value // numbers["num_heads"]
    return Caches(fused, branches, uneven, pairs, widths)
