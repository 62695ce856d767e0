"""Ops written in Python, run by the native core."""

import gc
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest

import opstage
from opstage.loader.ops.signature import OP_TYPES
from opstage.values import DTYPES
from tests.ops.compiled import adding
from tests.support import NEG, X, model_of, one_op


def op_of(execute, signature="float32 -> float32", name="Scale", **members):
    members["execute"] = lambda self, ctx: execute(ctx)
    return opstage.op("demo", name, signature)(type(name, (), members))


def copy(ctx):
    x = ctx.input(0)
    ctx.output(0, x.shape)[...] = x


@opstage.op("demo", "Scale", "float32 -> float32")
class Scale:
    def __init__(self, attrs):
        self.factor = attrs.get("factor", 1.0)

    def execute(self, ctx):
        x = ctx.input(0)
        ctx.output(0, x.shape)[...] = self.factor * x


async def run(model, op, **inputs):
    async with opstage.open_runtime() as runtime:
        return await (await runtime.load(model, ops=[op])).run(inputs)


async def test_an_op_is_private_to_the_models_that_list_it():
    async with opstage.open_runtime() as runtime:
        model = one_op(factor=2.0)
        models = [await runtime.load(model, ops=[op]) for op in (Scale, op_of(copy), adding(5))]
        assert [(await m.run({"x": [3]}))["y"].item() for m in models] == [6, 3, 8]
        with pytest.raises(opstage.LoadError, match="demo::Scale"):
            await runtime.load(model)
        with pytest.raises(opstage.LoadError, match=r"defined twice.*libop\.so.*class .*Scale"):
            await runtime.load(model, ops=[Scale, adding(5)])


@pytest.mark.parametrize("error", [KeyError("vocab"), SystemExit(3), StopIteration()], ids=repr)
async def test_its_exception_is_the_cause_and_the_next_request_succeeds(error):
    def picky(ctx):
        if ctx.input(0)[0] < 0:
            raise error
        copy(ctx)

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(), ops=[op_of(picky)])
        with pytest.raises(
            opstage.RunError, match=f"demo::Scale.*{type(error).__name__}"
        ) as caught:
            await model.run({"x": [-1]})
        assert caught.value.__cause__ is error
        assert (await model.run({"x": [1]}))["y"].tolist() == [1]


async def test_arrays_that_it_keeps_stay_safe_and_touch_no_answer():
    kept = []

    def keep(ctx):
        x = ctx.input(0)
        kept.append((ctx, x, ctx.output(0, x.shape), ctx.workspace(x.shape)))
        kept[-1][2][...] = kept[-1][3][...] = x

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(), ops=[op_of(keep)])
        answers = [(await model.run({"x": np.full(1 << 18, n, np.float32)}))["y"] for n in range(3)]
        await model.unload()
        await runtime.empty_cache()
    for n, (ctx, x, y, scratch) in enumerate(kept):
        assert all((array == n).all() for array in (x, y, scratch))
        y[...] = scratch[...] = -1
        assert (answers[n] == n).all()
        with pytest.raises(Exception, match="call"):
            ctx.input(0)


@pytest.mark.trio_only
class TestOnOneLoop:
    async def test_every_type_crosses(self):
        async with opstage.open_runtime() as runtime:
            for name in OP_TYPES:
                x = np.array(["é", ""] if name == "string" else [0, 1]).astype(DTYPES[name])
                op = op_of(copy, "T -> T")
                model = await runtime.load(one_op("Scale", f"{name} -> {name}"), ops=[op])
                y = (await model.run({"x": x}))["y"]
                assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())

    async def test_attributes_arrive_as_plain_values(self):
        seen = {}
        op = op_of(copy, __init__=lambda self, attrs: seen.update(attrs))
        attrs = {"i": 1, "f": 0.5, "s": "é", "raw": b"\xff", "ints": [1, 2], "texts": ["a"]}
        await run(one_op(**attrs, table=X), op, x=X)
        assert seen.pop("table").tolist() == X.tolist()
        assert seen == attrs

    async def test_slots_that_the_node_leaves_out_are_none(self):
        def slots(ctx):
            assert (ctx.input_count, ctx.output_count) == (3, 2)
            assert (ctx.input(1), ctx.input(7), ctx.has_output(0)) == (None, None, False)
            ctx.output(1, ())[...] = ctx.input(2)

        graph = 'g (float a, float b) => (float y) { "", y = demo.Scale(a, "", b) }'
        op = op_of(slots, "float32, float32?, float32... -> float32?, float32")
        assert (await run(model_of(graph), op, a=1, b=2))["y"] == 2

    @pytest.mark.parametrize(
        ("signature", "execute", "words"),
        [
            ("float32", lambda ctx: None, "output 0"),
            ("float32", lambda ctx: ctx.input(0), "output 0"),
            ("float32", lambda ctx: ctx.input(0).fill(0), "read-only"),
            ("float32", lambda ctx: ctx.output(1, 2), "no output 1"),
            ("float32", lambda ctx: ctx.output(0, -1), "-1|negative"),
            ("float32", lambda ctx: [ctx.output(0, n) for n in (1, 2)], "already has the shape"),
            ("string", lambda ctx: ctx.output(0, 1).fill(None), "None|str"),
        ],
    )
    async def test_misuse_fails_the_request(self, signature, execute, words):
        signature, x = f"float32 -> {signature}", X.copy()
        with pytest.raises(opstage.RunError, match=f"demo::Scale.*({words})"):
            await run(one_op("Scale", signature), op_of(execute, signature), x=x)
        assert x.tolist() == X.tolist()

    async def test_it_is_prepared_once_and_off_the_loop_and_freed_at_unload(self):
        prepared = []
        op = op_of(copy, prepare=lambda s: prepared.append((weakref.ref(s), threading.get_ident())))
        async with opstage.open_runtime(threads=2) as runtime:
            model = await runtime.load(one_op(), ops=[op])
            await model.run({"x": X})
            ((instance, thread),) = prepared
            assert instance() is not None
            assert thread != threading.get_ident()
            await model.unload()
            gc.collect()
            assert instance() is None

    @pytest.mark.parametrize("member", ["__init__", "prepare", "infer_shapes"])
    async def test_an_exception_while_loading_is_the_cause_of_the_load_error(self, member):
        def fail(*_):
            raise KeyError("vocab")

        with pytest.raises(opstage.LoadError, match=r"demo::Scale.*vocab") as caught:
            await run(one_op(), op_of(copy, **{member: staticmethod(fail)}))
        assert isinstance(caught.value.__cause__, KeyError)

    @pytest.mark.parametrize(
        ("declared", "inferred"), [("[n, 2]", ("n", 2, None, 1)), ("[]", None)]
    )
    async def test_it_infers_shapes_and_reports_none_for_an_unknown_rank(self, declared, inferred):
        def infer_shapes(attrs, shapes):
            return [(*shapes[0], None, attrs["last"])]

        def execute(ctx):
            ctx.output(0, (*ctx.input(0).shape, 4, 1)).fill(0)

        graph = f"""g (float{declared} x) => (float[] y, int64[r] s) {{
          y = demo.Scale<last = 1>(x)  s = Shape(y) }}"""
        op = op_of(execute, infer_shapes=staticmethod(infer_shapes))
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(model_of(graph), ops=[op])
            assert model.outputs[0].shape == inferred
            assert (await model.run({"x": np.zeros((3, 2), np.float32)}))["s"].tolist() == [
                3,
                2,
                4,
                1,
            ]

    async def test_it_is_never_entered_twice_at_once(self):
        inside, overlap = threading.Lock(), threading.Event()

        def alone(ctx):
            if not inside.acquire(blocking=False):
                overlap.set()
            else:
                overlap.wait(0.005)
                inside.release()
            copy(ctx)

        async with opstage.open_runtime(threads=4) as runtime:
            model = await runtime.load(one_op(), ops=[op_of(alone)])
            async with anyio.create_task_group() as group:
                for _ in range(12):
                    group.start_soon(model.run, {"x": X})
        assert not overlap.is_set()

    async def test_persistent_memory_lasts_and_parallel_for_covers_its_range(self):
        def count(ctx):
            total = ctx.persistent("total", 100)
            ctx.parallel_for(100, lambda i: np.add.at(total, i, i))
            ctx.output(0, 100)[...] = total

        async with opstage.open_runtime(threads=2) as runtime:
            model = await runtime.load(one_op(), ops=[op_of(count)])
            for calls in (1, 2):
                assert (await model.run({"x": X}))["y"].tolist() == [calls * i for i in range(100)]

    async def test_what_is_not_an_op_is_refused(self):
        async def execute(self, ctx): ...

        with pytest.raises(TypeError, match="execute"):
            opstage.op("demo", "Scale", "-> bool")(copy)
        with pytest.raises(TypeError, match="async"):
            opstage.op("demo", "Scale", "-> bool")(type("Op", (), {"execute": execute}))
        with pytest.raises(TypeError, match="static"):
            op_of(copy, infer_shapes=lambda self, attrs, shapes: shapes)
        with pytest.raises(ValueError, match="'float' is not a type"):
            opstage.op("demo", "Scale", "float -> float")
        with pytest.raises(TypeError, match=r"decorate it with @opstage\.op"):
            await run(one_op(), dict)
        with pytest.raises(TypeError, match=r"not an instance.*Scale"):
            await run(one_op(), Scale({}))


async def test_an_array_that_is_returned_in_place_of_being_written_is_no_answer():
    def rebinds(ctx):
        y = ctx.output(0, X.shape)
        y = 2 * ctx.input(0)
        return y

    def fills(ctx):
        return np.multiply(ctx.input(0), 2, out=ctx.output(0, X.shape))

    with pytest.raises(opstage.RunError, match="returned an array that is none of its outputs"):
        await run(one_op(), op_of(rebinds), x=X)
    assert (await run(one_op(), op_of(fills), x=X))["y"].tolist() == (2 * X).tolist()


async def test_an_op_that_exits_as_it_is_set_up_fails_only_its_own_load():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(), ops=[op_of(copy)])
        with pytest.raises(opstage.LoadError, match=r"SystemExit\(2\)"):
            await runtime.load(one_op(), ops=[op_of(copy, prepare=lambda self: sys.exit(2))])
        assert (await model.run({"x": X}))["y"].tolist() == X.tolist()


async def test_a_constructor_need_not_take_the_attributes():
    made = []
    async with opstage.open_runtime() as runtime:
        await runtime.load(one_op(), ops=[op_of(copy, __init__=lambda self: made.append(self))])
    assert len(made) == 1


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
async def test_an_op_replaces_a_standard_one_under_either_spelling_of_the_domain(domain):
    cls = opstage.op(domain, "Neg", "float32 -> float32")(op_of(copy))
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG, ops=[cls])
        assert (await model.run({"x": X}))["y"].tolist() == X.tolist()
