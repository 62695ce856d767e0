"""`prepare` reads the inputs that the graph fixes, and no others."""

from functools import cache, partialmethod

import numpy as np
import onnx
import pytest

import opstage
from tests.support import build, model_of

pytestmark = pytest.mark.trio_only

SIGNATURE = "float32, float32 -> float32"
CPP = """
struct Last {
  static constexpr bool row_wise = true;
  opstage::Tensor<const float> kept;
  void prepare(const opstage::Constants& constants) { kept = constants.get<float>(1); }
  void execute(opstage::Context& ctx) { ctx.output<float>(0, {1})[0] = kept[kept.size() - 1]; }
};
OPSTAGE_OP(Last, "demo", "Last", "float32, float32 -> float32");
"""
C = """
static const opstage_tensor* kept;
static opstage_status* prepare(void* self, const opstage_constants* constants) {
  kept = opstage_api->constant(constants, 1);
  return kept ? NULL : opstage_api->error("input 1 is not a constant");
}
static opstage_status* run(void* self, opstage_context* ctx) {
  const opstage_tensor* y = opstage_api->output(ctx, 0, (int64_t[]){1}, 1);
  if (y) *(float*)y->data = ((const float*)kept->data)[kept->count - 1];
  return NULL;
}
OPSTAGE_C_OP(op, "demo", "Last", "float32, float32 -> float32", .execute = run,
             .prepare_constants = prepare);
"""


@opstage.op("demo", "Last", SIGNATURE, row_wise=True)
class Last:
    """Like the others, it answers with the last element of its constant."""

    def prepare(self, constants):
        self.kept = constants[1]

    def execute(self, ctx):
        ctx.output(0, 1)[0] = self.kept.flat[-1]


@cache
def last(language):
    return (
        Last
        if language == "python"
        else build(*{"c": (C,), "cpp": (CPP, "-O0")}[language], suffix=f".{language}")
    )


languages = pytest.mark.parametrize("language", ["c", "cpp", "python"])
HEAD = "g (float[1] x) => (float[1] y)"
LOOP = """{HEAD} <float[1] w = {{7}}, int64 once = {{1}}, bool yes = {{1}}> {{
    y = Loop(once, yes, x) <body = b (int64 i, bool on, float[1] {carried}) => (bool go, float[1] r)
        {own} {{ go = Identity(on) r = demo.Last({carried}, {weight}) }}> }}"""


def old(graph):
    model = onnx.load_from_string(model_of(graph, opset=9))
    model.ir_version = 3
    return model.SerializeToString()


def sparse():
    model = onnx.load_from_string(model_of(f"{HEAD} {{ y = demo.Last(x, w) }}"))
    values, at = (onnx.numpy_helper.from_array(a, "w") for a in (np.float32([7]), np.int64([3])))
    model.graph.sparse_initializer.add(values=values, indices=at, dims=[2, 2])
    return model.SerializeToString()


DEFAULT = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {7}> { y = demo.Last(x, w) }"
FIXED = {
    "initializer": f"{HEAD} <float[2] w = {{1, 7}}> {{ y = demo.Last(x, w) }}",
    "shared": f"{HEAD} <float w = {{7}}> {{ v = Identity(w) y = demo.Last(x, v) }}",
    "node": f"{HEAD} {{ w = Constant<value = float[1] {{7}}>() y = demo.Last(x, w) }}",
    "number": f"{HEAD} {{ w = Constant<value_float = 7.0>() y = demo.Last(x, w) }}",
    "list": f"{HEAD} {{ w = Constant<value_floats = [1.0, 7.0]>() y = demo.Last(x, w) }}",
    "outer": LOOP.format(HEAD=HEAD, carried="c", own="", weight="w"),
    "inner": LOOP.format(HEAD=HEAD, carried="c", own="<float[1] v = {7}>", weight="v"),
    "function": f"""{HEAD} <float w = {{7}}> {{ y = demo.F(x, w) }}
        <domain: "demo", opset_import: ["demo": 1]> F (a, b) => (c) {{ c = demo.Last(a, b) }}""",
}
FREE = {
    "default": DEFAULT,
    "input": f"{HEAD} {{ y = demo.Last(x, x) }}",
    "computed": f"{HEAD} <float w = {{7}}> {{ v = Add(w, x) y = demo.Last(x, v) }}",
    "hidden": LOOP.format(HEAD=HEAD, carried="w", own="", weight="w"),
}


async def answer(model):
    return (await model.run({"x": [0.0]}))["y"].item()


@languages
async def test_it_reads_every_kind_of_constant(language):
    graphs = {kind: model_of(text) for kind, text in FIXED.items()}
    async with opstage.open_runtime() as runtime:
        for kind, graph in (graphs | {"sparse": sparse(), "old": old(DEFAULT)}).items():
            model = await runtime.load(graph, ops=[last(language)])
            assert await answer(model) == 7, kind
            await model.unload()


@languages
@pytest.mark.parametrize("kind", FREE)
async def test_what_a_caller_can_change_is_no_constant(language, kind):
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=r"demo::Last.*input 1 is not a constant"):
            await runtime.load(model_of(FREE[kind]), ops=[last(language)])


def set_up(self, kept=7):
    self.kept = np.float32([kept])


@pytest.mark.parametrize("prepare", [set_up, cache(set_up), partialmethod(set_up, 7)])
async def test_a_wrapped_prepare_that_needs_no_argument_gets_none(prepare):
    op = type("Last", (), {"prepare": prepare, "execute": Last.execute})
    op = opstage.op("demo", "Last", SIGNATURE)(op)
    async with opstage.open_runtime() as runtime:
        assert await answer(await runtime.load(model_of(FREE["input"]), ops=[op])) == 7


async def test_a_constant_of_another_type_never_reaches_the_op():
    graph = model_of(f"{HEAD} <int8[1] w = {{7}}> {{ y = demo.Last(x, w) }}")
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match="input 1 is int8, which 'float32, float32"):
            await runtime.load(graph, ops=[last("c")])


@pytest.mark.parametrize("language", ["cpp", "python"])
async def test_large_ones_are_there_from_the_cache_and_after_sleep(language, tmp_path, monkeypatch):
    op, path = last(language), tmp_path / "m.onnx"
    monkeypatch.setenv("OPSTAGE_CACHE", str(tmp_path / "cache"))
    weights = {"w": np.arange(400_000, dtype=np.float32)}
    path.write_bytes(opstage.op_model("demo", "Last", SIGNATURE, initializers=weights))
    for lazy in False, False, True:
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(path, ops=[op], lazy=lazy)
            assert (model.resident, await answer(model)) == (not lazy, 399_999)
