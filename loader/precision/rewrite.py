"""A model with its products on the tuned kernels, to be written in any mixture of formats."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from onnx import ModelProto, NodeProto, TensorProto, helper

from opstage.loader.graph.constants import FIRST_WITH_DEFAULTS
from opstage.loader.graph.opsets import unlist_initializers
from opstage.loader.graph.weights import point_at
from opstage.loader.precision.attention import fuse_attention
from opstage.loader.precision.fused_attention import split_attention
from opstage.loader.precision.linear import find_products, grow
from opstage.loader.precision.net import ATTENTION, FIRST, LINEAR, TUNED, Net, Node
from opstage.loader.precision.products import Floats, Product
from opstage.loader.precision.spellings import join_rms_norms, split_fused
from opstage.loader.precision.survey import arithmetic
from opstage.loader.store.store import WeightLease

Formats = Mapping[str, str]
"""The format of each product, by its key."""

_LARGE_HEAD = 64
"""With smaller heads, rounding to integers costs attention more than it saves."""
_STEPS = split_fused, split_attention, join_rms_norms, fuse_attention, find_products, grow


class Rewrite:
    def __init__(self, model: ModelProto, weights: WeightLease, instruction_set: str) -> None:
        """`model` is what ONNX Runtime's optimiser saved, with its large tensors in `weights`."""
        if model.ir_version < FIRST_WITH_DEFAULTS:
            unlist_initializers(model.graph)
            model.ir_version = FIRST_WITH_DEFAULTS
        self.original, self.net = model, Net.of(model, weights)
        self._weights, self._instruction_set = weights, instruction_set
        self._packs: dict[tuple[str, str], TensorProto] = {}
        self.smoothing: dict[str, Floats | None] = {}
        """What to divide each product's inputs by, and multiply its weights. Set before packing."""
        for net in self.net.nets():
            for step in _STEPS:
                step(net)
        self.products = {p.key: p for node in self._nodes() for p in node.products}
        self._large_heads = {
            node
            for net in self.net.nets()
            for node in net.find(LINEAR, ATTENTION)
            if "heads" in node.attributes and _head_size(net, node) >= _LARGE_HEAD
        }

    def pack(self, product: Product, form: str) -> TensorProto:
        """It is packed only once. `ValueError` if the format cannot hold it."""
        if (product.key, form) not in self._packs:
            smooth = self.smoothing.get(product.key) if form.startswith("int8") else None
            blob, size = product.pack(self._weights, form, self._instruction_set, smooth)
            name = f"{TUNED}.packed.{len(self._packs)}"
            tensor = TensorProto(name=name, data_type=TensorProto.UINT8, dims=[size])
            point_at(tensor, blob, size)
            self._packs[product.key, form] = tensor
        return self._packs[product.key, form]

    def model(self, formats: Formats) -> ModelProto:
        packs = {key: self.pack(self.products[key], form) for key, form in formats.items()}

        def finish(node: Node) -> NodeProto:
            inputs, attributes = list(node.inputs), dict(node.attributes)
            for index, product in enumerate(node.products, FIRST):
                inputs[index] = packs[product.key].name
            if node.op == ATTENTION:
                attributes["format"] = self._attention(node, formats)
                attributes["instruction_set"] = self._instruction_set
            elif "heads" in attributes:
                attributes["attention"] = self._attention(node, formats)
            while not inputs[-1]:
                inputs.pop()
            return helper.make_node(
                node.name, inputs, node.outputs, domain=node.op.rpartition("::")[0], **attributes
            )

        model = ModelProto()
        model.CopyFrom(self.original)
        model.opset_import.append(helper.make_opsetid(TUNED, 1))
        model.graph.initializer.extend([*self.net.added, *packs.values()])
        self.net.write(model.graph, finish)
        return model

    def shares(self, formats: Formats) -> dict[str, float]:
        """The share of the multiplications that each kernel does, largest first."""
        counts: Counter[str] = Counter()
        for what, count in arithmetic(self.net):
            if isinstance(what, Product):
                counts[f"linear {formats[what.key]}"] += count
            else:
                counts[f"attention {self._attention(what, formats)}" if what else ""] += count
        return {
            name: count / counts.total() for name, count in counts.most_common() if name and count
        }

    def alone(self, keys: Collection[str], formats: Formats) -> ModelProto:
        """A model of just these products. Each has an input and an output, named for its key."""
        packs = {key: self.pack(self.products[key], formats[key]) for key in keys}
        graph = helper.make_graph(
            [
                helper.make_node("Linear", [f"x{key}", pack.name], [key], domain=TUNED)
                for key, pack in packs.items()
            ],
            "products",
            [helper.make_tensor_value_info(f"x{key}", TensorProto.FLOAT, None) for key in keys],
            [helper.make_tensor_value_info(key, TensorProto.FLOAT, None) for key in keys],
            list(packs.values()),
        )
        opsets = helper.make_opsetid("", 17), helper.make_opsetid(TUNED, 1)
        return helper.make_model(graph, ir_version=8, opset_imports=opsets)

    def _nodes(self) -> Iterator[Node]:
        return (node for net in self.net.nets() for node in net.find(LINEAR))

    def _attention(self, node: Node, formats: Formats) -> str:
        integers = any(form.startswith("int8") for form in formats.values())
        return "int16" if integers and node in self._large_heads else "float32"


def _head_size(net: Net, node: Node) -> int:
    shape = net.shape(node.outputs[0]) or (0,)
    width = node.products[0].columns // 3 if node.products else shape[-1]
    return int(width // node.attributes["heads"]) if isinstance(width, int) else 0
