"""The piecewise parser agrees with protobuf, and any damage ends in a `LoadError`."""

import random
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from onnx import ModelProto, external_data_helper, helper, numpy_helper

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.loader.graph.copy import ModelSource, open_graph
from opstage.loader.graph.encode import encode
from opstage.loader.graph.nodes import in_place_pairs
from opstage.loader.graph.shapes import read_signature
from opstage.loader.graph.traverse import tensors
from opstage.loader.graph.wire import parse_model
from opstage.loader.ops.python_ops import op
from opstage.loader.ops.registry import Registry
from tests.loader.graphs import parse

TYPES = ["f4", "f8", "f2", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?", "c8"]


def random_tensor(rng):
    size = rng.choice([0, 3, 511, 1024, 4096, 9000])
    array = np.frombuffer(rng.randbytes(size * 8), np.int64) >> rng.choice([0, 50, 62])
    dtype = np.dtype(rng.choice(TYPES))
    array = (array if dtype.kind in "iub" else array % 1000).astype(dtype)
    if rng.random() < 0.5:
        return numpy_helper.from_array(array, "t")
    return helper.make_tensor("t", helper.np_dtype_to_tensor_dtype(dtype), [size], array)


def random_graph(rng, depth):
    makers = [
        lambda: random_tensor(rng),
        lambda: [random_tensor(rng), random_tensor(rng)],
        lambda: [rng.getrandbits(63) - 2**62 for _ in range(rng.choice([1, 2500]))],
        lambda: [0.5] * rng.choice([1, 9000]),
        lambda: [rng.randbytes(rng.choice([0, 10, 40, 200])) for _ in range(300)],
        lambda: rng.randbytes(20_000),
        lambda: random_graph(rng, depth - 1) if depth else 1,
    ]
    nodes = [
        helper.make_node("Op", ["a"], ["b"], a=rng.choice(makers)(), b=rng.choice(makers)())
        for _ in range(rng.randrange(3))
    ]
    return helper.make_graph(nodes, "g", [], [], [random_tensor(rng)])


def walked(data):
    model, left_out = parse_model(Reader("model", data, len(data)), whole=False)
    for tensor, blocks in left_out:
        tensor.raw_data = b"".join(blocks())
    return model


def canonical(model):
    """The same bytes for the same model, however its tensors are stored."""
    for tensor, _ in tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    return model.SerializeToString()


def damaged(data, rng):
    broken = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(broken), rng.choice([60, len(broken)])))
        broken[at : at + rng.choice([1, 1, 1, 0, 5])] = rng.randbytes(1)
    return bytes(broken)


def check_against_protobuf(data):
    try:
        ours = walked(data)
    except LoadError:
        return
    try:
        theirs = ModelProto.FromString(data)
    except DecodeError:
        # Packed floats are copied unparsed; ONNX Runtime refuses a size that does not fit.
        assert any(len(t.raw_data) % 8 for t, _ in tensors(ours))
        return
    for model in (ours, theirs):
        for tensor, _ in tensors(model):
            tensor.CopyFrom(type(tensor)(dims=tensor.dims, data_type=tensor.data_type))
    assert ours.SerializeToString() == theirs.SerializeToString()


def test_the_walker_agrees_with_protobuf():
    for seed in range(60):
        rng = random.Random(seed)
        data = helper.make_model(random_graph(rng, 2)).SerializeToString()
        assert canonical(walked(data)) == canonical(ModelProto.FromString(data))
        assert b"".join(encode(ModelProto.FromString(data))) == data
        for _ in range(10):
            check_against_protobuf(damaged(data, rng))


def samples():
    """Short models with a bit of everything that the loader looks at."""
    numbers = ", ".join(map(str, range(-20, 20)))
    models = [
        parse(text, w=np.ones(16, np.float32))
        for text in (
            f"g (float[n] x) => (float[n] y) {{ y = local.Op<t = int64[40] {{{numbers}}}>(x) }}",
            f"g (seq(float) x) => (map(int64, float) y) {{ y = local.Op<i = [{numbers}]>(x) }}",
            f'g () => (float y) <double[40] d = {{{numbers}}}> {{ y = local.Op<s = ["a"]>(d) }}',
            """g (bool c) => (float y) { y = local.F<k = 1.0>(c) }
            <domain: "local", opset_import: ["": 21, "local": 1]> F <k> (c) => (y) {
              y = If(c) <then_branch = a () => (float p) { p = local.Op<f: float = @k>(c) },
                         else_branch = b () => (float q) { q = Relu(c) }> }""",
        )
    ]
    outside = models[1].graph.initializer[0]
    external_data_helper.set_external_data(outside, "data", 8, 64)
    outside.ClearField("raw_data")
    models[1].graph.node[0].attribute.append(helper.make_attribute("t", outside))
    return [model.SerializeToString() for model in models]


def check_bytes(data):
    """Everything that reads a model before ONNX Runtime does, with short fields taken for large."""
    with (
        mock.patch.multiple("opstage.loader.graph.wire", LARGE=32, _WINDOW=64),
        mock.patch("opstage.loader.graph.weights.LARGE", 32),
        mock.patch("opstage.loader.graph.copy._SMALL_MODEL", 0),
        suppress(LoadError),
    ):
        check_against_protobuf(data)
        with open_graph(ModelSource("fuzz", data, {"data": __file__})) as graph:
            if graph.proto:
                read_signature(graph.proto)
                Registry([], [Op]).bind(graph, {}, [])
                in_place_pairs(graph.proto)
            graph.serialize()


@op("local", "Op", "T... -> float32")
class Op:
    def execute(self, ctx):
        raise AssertionError("nothing runs")


def test_a_damaged_model_is_only_ever_a_load_error():
    rng = random.Random(0)
    for sample in samples():
        assert walked(sample).graph.node
        for _ in range(250):
            check_bytes(damaged(sample, rng))


def test_endless_nesting_is_refused():
    model = helper.make_model(helper.make_graph([], "g", [], []))
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add().attribute.add().g
    graph.doc_string = "x" * 5000
    with pytest.raises(LoadError, match="nested too deeply"):
        walked(model.SerializeToString())
