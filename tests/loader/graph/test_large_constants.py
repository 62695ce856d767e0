"""A large model loads as it does in ONNX Runtime, though shape inference reads its constants."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opstage
from opstage.loader.graph.copy import ModelSource, open_graph
from opstage.loader.graph.traverse import tensors
from opstage.loader.graph.weights import is_external
from tests.loader.graphs import noise, parse, run

pytestmark = pytest.mark.trio_only

PARTS = 1100
ONES = ", ".join(["1"] * PARTS)
SIZES = f"int64[{PARTS}] {{{ONES}}}"
SPLIT = f"p, {', '.join(f'p{n}' for n in range(1, PARTS))} = Split(x, sizes)"
FUNCTION = '<domain: "local", opset_import: ["": 21]> F'
BRANCH = "else_branch = e () => (float[1] q) { q = ReduceMax(x) }"
IF = f"""most = ReduceMax(x)  c = Equal(most, most)
  y = If(c) <{BRANCH}, then_branch = t () => (float[1] p)"""
HELD = f"<int64[{PARTS}] sizes = {{{ONES}}}>"
MAKE = f"sizes = Constant<value = {SIZES}>()"
GRAPHS = {
    "an initializer": f"{HELD} {{ {SPLIT}  y = Neg(p) }}",
    "a Constant": f"{{ {MAKE}  {SPLIT}  y = Neg(p) }}",
    "behind an Identity": f"""<int64[{PARTS}] held = {{{ONES}}}> {{
      sizes = Identity(held)  {SPLIT}  y = Neg(p) }}""",
    "a subgraph's initializer": f"{{ {IF} {HELD} {{ {SPLIT} }}> }}",
    "a subgraph's Constant": f"{{ {IF} {{ {MAKE}  {SPLIT} }}> }}",
    "read by a subgraph": f"{HELD} {{ {IF} {{ {SPLIT} }}> }}",
    "a function's Constant": f"{{ y = local.F(x) }} {FUNCTION} (x) => (p) {{ {MAKE}  {SPLIT} }}",
    "a function's argument": f"""{HELD} {{ y = local.F(x, sizes) }}
      {FUNCTION} (x, sizes) => (p) {{ {SPLIT} }}""",
    "int32 sizes of a sequence": f"""<int32[{PARTS}] sizes = {{{ONES}}}, int64 at = {{3}}> {{
      s = SplitToSequence(x, sizes)  y = SequenceAt(s, at) }}""",
}
X = noise(PARTS)


def large(graph, opset=21, ballast=300_000, **weights):
    """Over the size from which weights are moved to a file, with its constants as raw data."""
    model = parse(f"g (float[{PARTS}] x) => (float[1] y) {graph}", opset, **weights)
    model.graph.initializer.append(numpy_helper.from_array(noise(ballast), "ballast"))
    model.graph.node.append(helper.make_node("Mul", ["ballast", "y"], ["z"]))
    model.graph.output.append(helper.make_tensor_value_info("z", 1, [ballast]))
    for tensor, _ in tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    return model.SerializeToString()


async def check(source, original, **options):
    async with opstage.open_runtime(threads=2) as runtime:
        outputs = await (await runtime.load(source, **options)).run({"x": X})
    np.testing.assert_equal(list(outputs.values()), run(original, x=X))


@pytest.mark.parametrize("where", GRAPHS)
async def test_large_sizes_are_read_wherever_they_are(where):
    model = large(GRAPHS[where])
    await check(model, model)


async def test_they_are_read_in_a_package_in_a_worker_and_when_sessions_share_weights(tmp_path):
    model = large(GRAPHS["an initializer"], ballast=3_000_000)
    package = await opstage.pack(model, output=tmp_path / "m.opstage")
    await check(package, model)
    await check(model, model, isolate=True)


async def test_the_indices_of_an_old_one_hot_are_read():
    graph = """<int64 depth = {3}, float[2] values = {0, 1}> {
      hot = OneHot(indices, depth, values)  sum = ReduceSum<keepdims = 0>(hot)
      most = ReduceMax(x)  y = Add(most, sum) }"""
    model = large(graph, 9, indices=np.ones((64, 64), np.int64))
    await check(model, model)


def test_weights_still_leave_the_graph():
    model = large(GRAPHS["an initializer"], table=np.ones((64, 64), np.int64))
    with open_graph(ModelSource("m", model)) as graph:
        assert {t.name for t, _ in tensors(graph.proto) if is_external(t)} == {"table", "ballast"}
