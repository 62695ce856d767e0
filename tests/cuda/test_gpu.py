"""Models on a GPU. `make test-cuda` runs these where there is none."""

import ctypes
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace as Namespace

import anyio
import numpy as np
import onnx
import pytest

import opstage
from opstage import events
from tests.cuda import gpu
from tests.cuda.gpu import answer, open_gpu, twice
from tests.support import NEG, Gate, X, model_of, scale_library, until

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("main", 2 * X),
        ("own", 2 * X),
        ("parallel", 2 * X),
        ("raw", 2 * X),
        ("arguments", 2 * X + 10),
        ("events", 4 * X),
        ("round trip", 8 * X),
    ],
)
async def test_a_cuda_kernel_is_ordered_and_joined_however_it_uses_streams(how, expected):
    async with open_gpu() as runtime:
        model = await twice(runtime, how)
        assert await answer(model) == expected.tolist()
        assert await answer(model, X[:0]) == []


async def test_the_same_library_runs_its_plain_kernel_on_the_cpu():
    async with open_gpu() as there, opstage.open_runtime() as here:
        assert await answer(await twice(there, "main")) == [0, 2, 4, 6]
        assert await answer(await twice(here, "main")) == [-1] * 4


async def test_ops_for_the_cpu_work_between_cuda_kernels():
    gate = Gate()
    gate.open()
    graph = model_of("""g (float[n] x) => (float[n] y) {
        a = demo.Twice <how="raw"> (x)  b = demo.Scale <factor=3.0> (a)  c = demo.Gate(b)
        d = Neg(c)  y = demo.Twice <how="events"> (d) }""")
    async with open_gpu() as runtime:
        model = await runtime.load(graph, ops=[gpu.ops(), scale_library(), gate.op])
        assert await answer(model) == (-24 * X).tolist()


async def test_persistent_memory_starts_at_zero_and_stays():
    async with open_gpu() as runtime:
        model = await twice(runtime, "sum")
        assert [await answer(model) for _ in range(2)] == [[0, 2, 4, 6], [0, 4, 8, 12]]


async def test_a_library_leaves_only_after_its_background_kernels():
    async with open_gpu() as runtime, runtime.events() as seen:
        model = await twice(runtime, "background")
        assert [await answer(model) for _ in range(2)] == [[0, 2, 4, 6], [0, 6, 12, 18]]
        await model.unload()
        assert await runtime.libraries() == []
    order = [type(event) async for event in seen]
    assert order[-7:] == [
        *[events.StreamSynchronized, events.StreamDestroyed] * 2,
        *(events.MemoryReleased, events.LibraryUnloaded, events.ModelUnloaded),
    ]


async def test_an_op_that_throws_has_its_kernels_joined_before_its_memory_goes():
    async with open_gpu() as runtime:
        model, other = await twice(runtime, "throws"), await twice(runtime, "main")
        with pytest.raises(opstage.RunError, match="with work in flight"):
            await answer(model)
        await runtime.empty_cache()
        assert (await model.memory_stats()).reserved_bytes == 0
        assert await answer(other) == [0, 2, 4, 6]


async def test_emptying_the_cache_under_runs_frees_nothing_that_a_kernel_uses():
    async def ask(n):
        assert await answer(model, X + n) == (8 * (X + n)).tolist()

    async with open_gpu() as runtime:
        model = await twice(runtime, "round trip")
        async with anyio.create_task_group() as tasks:
            for n in range(4):
                tasks.start_soon(ask, n)
            while (await model.stats()).completed < 4:
                await runtime.empty_cache()


async def test_the_cache_the_figures_and_the_limit_are_of_the_gpus_memory():
    large = np.ones(1 << 18, np.float32)
    async with open_gpu() as runtime:
        model = await twice(runtime, "events", memory_limit=1 << 20)
        await answer(model)
        before = await model.memory_stats()
        await answer(model)
        after = await model.memory_stats()
        assert after.num_allocs > before.num_allocs
        assert (after.num_device_alloc, after.allocated_bytes) == (before.num_device_alloc, 0)
        with pytest.raises(opstage.OutOfMemoryError, match="memory_limit"):
            await answer(model, large)
        assert await answer(model) == [0, 4, 8, 12]


async def test_a_pluggable_allocator_gets_the_real_device_and_stream():
    log = (ctypes.c_int64 * 3001)()
    path = opstage.build_ops(gpu.HERE / "allocator.cpp", [f"-DLOG={ctypes.addressof(log)}"])
    async with open_gpu(allocator=opstage.PluggableAllocator(path, "take", "give")) as runtime:
        model = await twice(runtime, "sum")
        assert await answer(model) == [0, 2, 4, 6]
    is_free, devices, streams = np.array(log[1 : 1 + 3 * log[0]]).reshape(-1, 3).T
    assert set(devices) == {gpu.ORDINAL}
    assert 2 * is_free.sum() == len(is_free)
    assert set(streams[:-1]) == {streams[0]} != {0}
    assert streams[-1] == 0, "persistent memory goes after its stream has"


async def test_a_decoders_cache_stays_on_the_gpu():
    step = model_of("""g (float[n] past) => (float[n] present, float[n] scores) {
        present = demo.Twice(past)  scores = Neg(present) }""")
    async with open_gpu() as runtime:
        model = await runtime.load(step, ops=[gpu.ops()])
        with gpu.Tensor(X) as a, gpu.Tensor(0 * X) as b, gpu.Tensor(0 * X) as c:
            first = await model.run({"past": a}, into={"present": b})
            second = await model.run({"past": first["present"]}, into={"present": c})
            assert second["present"] is c
            assert (c.tolist(), second["scores"].tolist()) == ([0, 4, 8, 12], [0, -4, -8, -12])


ON_THE_GPU = "g (float[a,b] x) => (float[a,b] y) { y = demo.Twice(x) }"
ON_THE_CPU = "g (float[a,b] x) => (float[a,b] y) { y = demo.Scale <factor=2.0> (x) }"
ROWS = np.arange(6, dtype="f").reshape(2, 3)


async def load_graph(runtime, graph):
    return await runtime.load(model_of(graph), ops=[gpu.ops(), scale_library()])


@pytest.mark.parametrize(
    ("graph", "factor"),
    [
        pytest.param(ON_THE_GPU, 2, id="a node on the gpu"),
        pytest.param(ON_THE_CPU, 2, id="a node on the cpu"),
        pytest.param("g (float[a,b] x) => (float[a,b] x) {}", 1, id="no node"),
        pytest.param(
            "g (float[a,b] x) => (float[a,b] x, float[a,b] y) { y = Neg(x) }", 1, id="and a node"
        ),
    ],
)
class TestATensorThatItsLibraryStillWrites:
    async def test_is_read_afterwards(self, graph, factor):
        async with open_gpu() as runtime:
            model = await load_graph(runtime, graph)
            with gpu.Tensor(ROWS, delay_ms=200) as x:
                outputs = await model.run({"x": x})
            assert outputs[model.outputs[0].name].tolist() == (factor * ROWS).tolist()

    async def test_is_written_afterwards(self, graph, factor):
        async with open_gpu() as runtime:
            model = await load_graph(runtime, graph)
            with gpu.Tensor(0 * ROWS, delay_ms=200) as target:
                await model.run({"x": ROWS}, into={model.outputs[0].name: target})
                assert target.tolist() == (factor * ROWS).tolist()


@pytest.mark.parametrize("graph", [ON_THE_GPU, ON_THE_CPU], ids=["from gpu", "from cpu"])
@pytest.mark.parametrize("place", [gpu.Tensor, nullcontext], ids=["to gpu", "to cpu"])
async def test_a_target_must_have_the_outputs_shape_wherever_each_is(graph, place):
    async with open_gpu() as runtime:
        model = await load_graph(runtime, graph)
        for shape in (3, 2), (2, 2), (2, 4):
            complaint = re.escape(f"into['y'] has the shape {shape}")
            with (
                place(np.zeros(shape, "f")) as target,
                pytest.raises(opstage.InvalidInputError, match=complaint),
            ):
                await model.run({"x": ROWS}, into={"y": target})
        with place(0 * ROWS) as target:
            await model.run({"x": ROWS}, into={"y": target})
            assert target.tolist() == (2 * ROWS).tolist()


async def test_outputs_that_no_node_makes_and_those_that_are_no_tensors_arrive():
    graph = model_of("""g (float[n] x, string[1] s) => (float[2] w, string[1] s, seq(float) q)
        <float[2] w = {1, 2}> { q = SequenceConstruct(x, x) }""")
    async with open_gpu() as runtime:
        model = await runtime.load(graph)
        with gpu.Tensor(np.zeros(2, "f")) as w:
            outputs = await model.run({"x": X, "s": ["a"]}, into={"w": w})
            assert (w.tolist(), outputs["s"].tolist()) == ([1, 2], ["a"])
            assert np.array_equal(outputs["q"], [X, X])


async def test_a_target_on_the_gpu_may_be_an_input_and_may_stand_for_one():
    graph = model_of("g (float[n] x) => (float[n] y, float[n] x) { y = demo.Twice(x) }")
    async with open_gpu() as runtime:
        model = await runtime.load(graph, ops=[gpu.ops()])
        with gpu.Tensor(X) as x, gpu.Tensor(0 * X) as copy:
            await model.run({"x": x}, into={"y": x, "x": copy})
            assert (x.tolist(), copy.tolist()) == ([0, 2, 4, 6], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("array", "ordinal", "complaint"),
    [
        (np.zeros((2, 2)), gpu.ORDINAL, "got float64"),
        (np.zeros((2, 3), "f").T, gpu.ORDINAL, "not contiguous"),
        (np.zeros(4, "f"), gpu.ORDINAL, "of rank 1"),
        (np.zeros((2, 2), "f"), 7, f"on cuda:7; move it to {gpu.DEVICE}"),
    ],
)
async def test_a_tensor_that_does_not_fit_is_refused(array, ordinal, complaint):
    async with open_gpu() as runtime:
        model = await runtime.load(model_of("g (float[a,b] x) => (float[a,b] y) { y = Neg(x) }"))
        with gpu.Tensor(array, ordinal) as tensor:
            with pytest.raises(opstage.InvalidInputError, match=complaint):
                await model.run({"x": tensor})
            with pytest.raises(opstage.InvalidInputError, match=complaint):
                await model.run({"x": [[1, 2], [3, 4]]}, into={"y": tensor})


async def test_targets_that_overlap_or_have_the_wrong_size_are_refused():
    graph = model_of("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = Neg(y) }")
    async with open_gpu() as runtime:
        model = await runtime.load(graph)
        with gpu.Tensor(X) as target:
            with pytest.raises(opstage.InvalidInputError, match="overlap"):
                await model.run({"x": X}, into={"y": target, "z": target})
            with pytest.raises(opstage.InvalidInputError, match="shape"):
                await model.run({"x": X[:3]}, into={"y": target})


@pytest.mark.parametrize("options", [{"batching": opstage.Batching()}, {"isolate": True}])
async def test_batching_and_isolation_work_with_the_hosts_tensors_alone(options):
    async with open_gpu() as runtime:
        model = await runtime.load(NEG, **options)
        assert await answer(model) == [0, -1, -2, -3]
        with gpu.Tensor(X) as x, pytest.raises(opstage.InvalidInputError, match="CPU's memory"):
            await answer(model, x)


async def test_a_models_runs_take_turns_and_hold_up_no_other_model():
    gate = Gate()
    async with open_gpu(threads=2) as runtime:
        model = await runtime.load(gate.model, ops=[gate.op], max_queue=2)
        other = await runtime.load(NEG)
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(answer, model)
            await until(lambda: gate.entered)
            assert await answer(other) == [0, -1, -2, -3]
            with pytest.raises(opstage.OverloadedError):
                await model.run({model.inputs[0].name: X}, wait=False)
            assert gate.entered == 1
            gate.open()
    assert gate.left == 3


async def test_a_view_that_is_aligned_only_to_its_element_is_refused():
    async with open_gpu() as runtime:
        model = await runtime.load(NEG)
        with gpu.Tensor(X) as x:
            view = object.__new__(gpu.Tensor)
            view.stream, view.ordinal = x.stream, x.ordinal
            view.array, view.address = x.array[1:], x.address + 4
            with pytest.raises(opstage.InvalidInputError, match="aligned"):
                await model.run({"x": view})


async def test_the_loops_thread_is_left_with_no_context():
    async with open_gpu() as runtime:
        await answer(await twice(runtime, "events"))
        assert gpu.made_by("cuCtxGetCurrent") == 0


@pytest.mark.parametrize(
    ("providers", "complaint"),
    [
        (["TensorrtExecutionProvider"], "does not support Tensorrt.*take it out"),
        (["CPUExecutionProvider", "CUDAExecutionProvider"], "cannot come first.*device='cpu'"),
    ],
)
async def test_a_provider_that_would_not_be_used_is_refused(providers, complaint):
    usual = opstage.SessionOptions(providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    async with open_gpu() as runtime:
        with pytest.raises(opstage.LoadError, match=complaint):
            await runtime.load(NEG, session=opstage.SessionOptions(providers=providers))
        assert await answer(await runtime.load(NEG, session=usual)) == [0, -1, -2, -3]


@pytest.mark.skipif(not gpu.SIMULATED, reason="it would have to fill a real GPU")
async def test_every_runtimes_cache_is_emptied_before_memory_is_said_to_have_run_out():
    large = np.ones(4 << 20, "f")
    heavy = onnx.load_from_string(model_of("g () => (float[n] y) { y = demo.Twice(w) }"))
    heavy.graph.initializer.append(onnx.numpy_helper.from_array(large, "w"))
    load = partial(opstage.Runtime.load, source=heavy.SerializeToString(), ops=[gpu.ops()])
    async with open_gpu() as first, open_gpu() as second:
        ours, theirs = await first.load(NEG), await second.load(NEG)
        with gpu.capacity(int(2.75 * large.nbytes)):
            for model in ours, theirs:
                await model.run({"x": large})
                assert (await model.memory_stats()).reserved_bytes == 2 * large.nbytes
            await load(first), await load(first)
            with pytest.raises(opstage.LoadError, match=r"no memory left.*every cache emptied"):
                await load(first)


async def test_a_tensor_is_exported_with_its_own_gpu_current():
    class Picky(gpu.Tensor):
        def __dlpack__(self, *, stream):
            assert gpu.made_by("cuCtxGetCurrent") == gpu.made_by(
                "cuDevicePrimaryCtxRetain", gpu.ORDINAL
            )
            return super().__dlpack__(stream=stream)

    async with open_gpu() as runtime:
        with Picky(X) as x:
            assert await answer(await runtime.load(NEG), x) == [0, -1, -2, -3]


async def test_pytorch_is_told_which_gpu_is_current(monkeypatch):
    """It goes by a note of its own while no context exists on the GPU that it last chose."""
    chosen = [None]

    @contextmanager
    def device(ordinal):
        chosen.append(ordinal)
        yield
        chosen.pop()

    class Tensor(gpu.Tensor):
        def __dlpack__(self, *, stream):
            if chosen[-1] != self.ordinal:
                raise BufferError("the tensor is not on the current device")
            return super().__dlpack__(stream=stream)

    torch = Namespace(cuda=Namespace(device=device), is_tensor=lambda v: isinstance(v, Tensor))
    monkeypatch.setitem(sys.modules, "torch", torch)
    async with open_gpu() as runtime:
        with Tensor(X) as x:
            assert await answer(await runtime.load(NEG), x) == [0, -1, -2, -3]
    assert chosen == [None]


if not gpu.SIMULATED:

    def test_the_example_is_right():
        example = gpu.HERE.parents[1] / "examples/cuda_streams/main.py"
        assert "CUDA:0: right" in subprocess.check_output([sys.executable, example], text=True)
