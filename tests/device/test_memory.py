"""Statistics, limits, the cache, pluggable allocators, `into=`, and outputs that callers keep."""

import subprocess
import sys
from contextlib import suppress

import anyio
import numpy as np
import pytest

import opstage
from bench.memory import attention, step
from tests.device import scripts as s
from tests.device.recording import Recording
from tests.loader.libraries.samples import fresh
from tests.support import NEG, X, build, minilm, model_of, until

MB = 1 << 20
IDLE = [0] * s.CELLS

# Makes `size` floats, and a temporary as large, and gives their sum and the first few.
GROW = model_of("""g (int64[1] size) => (float sum, float[2] first) {
    ones = ConstantOfShape <value = float[1] {1}> (size)
    minus = Neg(ones)
    sum = ReduceSum <keepdims = 0> (minus)
    zero = Constant <value = int64[1] {0}> ()
    two = Constant <value = int64[1] {2}> ()
    first = Slice(ones, zero, two)
}""")


def floats(size):
    return {"size": np.array([size // 4])}


async def test_each_model_s_figures_are_its_own_and_the_runtime_s_are_their_sum():
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        small, large, idle = [await runtime.load(NEG) for _ in range(3)]
        kept = [
            await model.run({"x": np.ones(size // 4, np.float32)})
            for model, size in ((small, MB), (large, 4 * MB))
        ]
        each = [await model.memory_stats() for model in (small, large, idle)]
        total = await runtime.memory_stats()
        assert [stats.allocated_bytes for stats in each] == [MB, 4 * MB, 0]
        assert [stats.active_blocks for stats in each] == [1, 1, 0]
        assert (total.allocated_bytes, total.active_blocks, total.num_allocs) == (5 * MB, 2, 2)
        assert total.reserved_bytes == sum(backend.blocks.values())
        assert total.num_device_alloc == backend.count("allocate")

        kept.clear()
        after = await runtime.memory_stats()
        assert (after.allocated_bytes, after.peak_allocated_bytes) == (0, 5 * MB)
        assert after.reserved_bytes == total.reserved_bytes

        await runtime.empty_cache()
        after = await runtime.memory_stats()
        assert (after.reserved_bytes, after.peak_reserved_bytes) == (0, total.reserved_bytes)
        assert (after.num_device_free, backend.blocks) == (total.num_device_alloc, {})


async def test_resetting_the_peaks_restarts_them_from_what_is_in_use():
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime)
        await s.play(model, s.persistent(MB), s.workspace(4 * MB))
        assert (await model.memory_stats()).peak_allocated_bytes >= 5 * MB
        await runtime.empty_cache()
        await runtime.reset_peak_memory_stats()
        for stats in await model.memory_stats(), await runtime.memory_stats():
            assert stats.peak_allocated_bytes == stats.allocated_bytes == MB
            assert stats.peak_reserved_bytes == stats.reserved_bytes < 2 * MB


async def test_weights_are_counted_apart_and_leave_with_their_model():
    w = f"<float[256] w = {{{'1,' * 255}1}}>"
    graph = model_of(f"g (float[256] x) => (float[256] y) {w} {{ y = Add(x, w) }}")
    async with opstage.open_runtime() as runtime:
        first, _ = await runtime.load(graph), await runtime.load(graph)
        stats = await first.memory_stats()
        assert (stats.weight_bytes, stats.allocated_bytes) == (1024, 0)
        assert (await runtime.memory_stats()).weight_bytes == 2048
        await first.unload()
        assert (await runtime.memory_stats()).weight_bytes == 1024


@pytest.mark.parametrize("language", s.LANGUAGES)
async def test_an_op_s_memory_comes_from_the_cache_and_only_the_persistent_stays(language):
    steps = s.persistent(MB), s.workspace(2 * MB), s.launch("a", s.workspace(4 * MB))
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        model = await s.load(runtime, language)
        for _ in range(2):
            await s.play(model, *steps)
        asked = backend.count("allocate")
        for _ in range(10):
            await s.play(model, *steps)
        stats = await model.memory_stats()
        assert (stats.allocated_bytes, stats.peak_allocated_bytes // MB) == (MB, 7)
        assert backend.count("allocate") == asked


@pytest.mark.parametrize("language", s.LANGUAGES)
async def test_released_persistent_memory_may_grow_and_starts_from_zero(language):
    count = s.Flag()
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime, language)
        await s.play(model, s.release(), s.persistent(MB), s.bump(count))
        with pytest.raises(opstage.RunError, match="call release_persistent first"):
            await s.play(model, s.persistent(2 * MB))
        await s.play(model, s.persistent(MB), s.release(), s.bump(count))
        assert count.value == 2
        await s.play(model, s.persistent(2 * MB), s.bump(count))
        assert (count.value, (await model.memory_stats()).allocated_bytes) == (1, 2 * MB)


@pytest.mark.parametrize("language", ["c", "c++"])
async def test_released_memory_lasts_while_earlier_background_work_may_use_it(language):
    gate, count = s.Flag(), s.Flag()
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime, language)
        await s.play(model, s.persistent(MB), s.background("a", s.hold(gate), s.bump(count)))
        for _ in range(3):
            await s.play(model, s.release(), s.persistent(MB), s.workspace(MB, mark=7))
        assert (await model.memory_stats()).allocated_bytes == 4 * MB
        gate.set()
        await s.play(model, s.launch("a"))
        assert (count.value, (await model.memory_stats()).allocated_bytes) == (1, MB)


@pytest.mark.parametrize("options", [{}, {"static_shapes": {"x": (8, 128)}}], ids=str)
async def test_steady_runs_of_a_graph_ask_the_back_end_for_no_more(options):
    graph = model_of("""g (float[b, n] x) => (float[b, b] y) {
        t = Transpose(x)
        e = Exp(t)
        m = MatMul(x, e)
        y = Softmax(m)
    }""")
    inputs = {"x": np.ones((8, 128), np.float32)}
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        model = await runtime.load(graph, **options)
        for _ in range(3):
            await model.run(inputs)
        asked = len(backend.calls)
        for _ in range(50):
            await model.run(inputs)
        assert len(backend.calls) == asked
        assert (await model.memory_stats()).peak_allocated_bytes >= 8 * 128 * 4


async def test_the_cache_does_not_keep_every_size_that_it_has_seen():
    @opstage.op("demo", "Script", "int64 -> int64")
    class Reserves:
        def execute(self, ctx):
            ctx.workspace(ctx.input(0), np.uint8)
            ctx.output(0, 0)

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(s.graph(), ops=[Reserves])
        for size in range(MB, 64 * MB, MB):
            await model.run({"x": [size]})
        stats = await model.memory_stats()
        assert stats.peak_reserved_bytes < 5 * 64 * MB + 128 * MB


async def test_a_graph_that_passes_its_limit_fails_that_request_and_no_other():
    async with opstage.open_runtime() as runtime:
        capped = await runtime.load(GROW, name="capped", memory_limit=8 * MB)
        free = await runtime.load(GROW)
        for _ in range(3):
            with pytest.raises(opstage.OutOfMemoryError, match=r"capped.*memory_limit"):
                await capped.run(floats(16 * MB))
            assert (await capped.run(floats(MB)))["sum"] == -MB // 4
            assert (await free.run(floats(16 * MB)))["sum"] == -4 * MB
        stats = await capped.memory_stats()
        assert (stats.num_ooms, stats.allocated_bytes) == (3, 0)
        assert stats.peak_allocated_bytes <= 8 * MB
        assert (await free.memory_stats()).num_ooms == 0


async def test_a_kernel_that_passes_the_limit_inside_a_parallel_loop_fails_only_its_request():
    """In half precision, attention asks for scratch for each head while other threads work."""
    inputs = step(cached=256, room=256)
    inputs |= {name: x.astype(np.float16) for name, x in inputs.items() if x.dtype == np.float32}
    async with opstage.open_runtime(threads=2) as runtime:
        free = await runtime.load(attention("float16"))
        await free.run(inputs)
        peak = (await free.memory_stats()).peak_allocated_bytes
        capped = await runtime.load(attention("float16"), memory_limit=peak - 1)
        with anyio.fail_after(60):
            # If the pool's thread takes every head, this one asks for no scratch.
            while not (await capped.memory_stats()).num_ooms:
                for _ in range(20):
                    with suppress(opstage.OutOfMemoryError):
                        await capped.run(inputs)
        assert (await capped.memory_stats()).allocated_bytes == 0
        assert (await free.run(inputs))["y"].any()


@pytest.mark.parametrize("language", s.LANGUAGES)
@pytest.mark.parametrize(
    "asks",
    [
        s.workspace(2 * MB),
        s.persistent(2 * MB),
        s.launch("a", s.workspace(2 * MB)),
        s.parallel(2, s.workspace(2 * MB)),
    ],
    ids=["workspace", "persistent", "on a stream", "in parallel_for"],
)
async def test_an_op_that_passes_the_limit_fails_that_request(language, asks):
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime, language, memory_limit=MB)
        with pytest.raises(opstage.OutOfMemoryError, match="memory_limit"):
            await s.play(model, asks)
        assert await s.play(model, s.workspace(MB // 2), s.persistent(MB // 4)) == IDLE


async def test_a_request_beside_one_that_passes_the_limit_is_answered():
    entered, go = s.Flag(), s.Flag()
    async with opstage.open_runtime(threads=2) as runtime, anyio.create_task_group() as tasks:
        model = await s.load(runtime, memory_limit=3 * MB)
        tasks.start_soon(s.play, model, s.workspace(2 * MB), s.signal(entered), s.hold(go))
        await entered.reached()
        with pytest.raises(opstage.OutOfMemoryError):
            await s.play(model, s.workspace(2 * MB))
        go.set()


async def test_outputs_that_are_kept_count_towards_the_limit_until_they_are_dropped():
    inputs = {"x": np.ones(MB // 4, np.float32)}
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG, memory_limit=2 * MB)
        kept = [await model.run(inputs) for _ in range(2)]
        with pytest.raises(opstage.OutOfMemoryError):
            await model.run(inputs)
        kept.pop()
        assert (await model.run(inputs))["y"][0] == -1


@pytest.mark.parametrize("size", [1 << 50, (1 << 63) - 8])
async def test_a_size_that_no_machine_has_is_refused(size):
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.OutOfMemoryError):
            await s.play(await s.load(runtime), s.workspace(size))


@pytest.mark.parametrize("options", [{}, {"static_shapes": {"size": (1,)}}], ids=str)
async def test_a_kept_output_outlives_the_runtime_and_pins_only_its_own_bytes(options):
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        model = await runtime.load(GROW, **options)
        for _ in range(3):
            first = (await model.run(floats(4 * MB)))["first"][1:]
    assert first.tolist() == [1]
    assert 0 < sum(backend.blocks.values()) <= 512
    del first
    assert (backend.blocks, backend.misuse) == ({}, [])


async def test_a_small_output_does_not_pin_a_large_cached_block():
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        model = await runtime.load(NEG)
        await model.run({"x": np.ones(4 * MB, np.float32)})
        kept = await model.run({"x": np.ones(MB // 4, np.float32)})
    assert sum(backend.blocks.values()) <= 1.3 * kept["y"].nbytes


async def test_an_output_may_be_dropped_on_another_thread():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        kept = [await model.run({"x": X}) for _ in range(100)]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.to_thread.run_sync, kept.clear)
            tasks.start_soon(model.unload)
        assert (await runtime.memory_stats()).reserved_bytes == 0


# Resident memory. Each case has a process of its own, whose heap no other test has used.


def in_a_fresh_process(body, *arguments):
    program = (
        "import sys, anyio, numpy as np, opstage\n"
        "from bench.memory import MB, rss\n"
        "async def main():\n"
        f"    async with opstage.open_runtime() as runtime:{body}\n"
        "anyio.run(main)"
    )
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, timeout=100)


@pytest.mark.trio_only
@pytest.mark.unsanitized
def test_rss_returns_after_one_huge_request_and_empty_cache(tmp_path):
    (path := tmp_path / "grow.onnx").write_bytes(GROW)
    body = """
        model = await runtime.load(sys.argv[1])
        loaded = rss()
        for size in 20 * MB, *range(MB // 8, 4 * MB, MB // 4):
            await model.run({"size": [size]})
        assert rss() > loaded + 50 * MB
        await runtime.empty_cache()
        assert rss() < loaded + 10 * MB, (rss() - loaded) / MB"""
    in_a_fresh_process(body, path)


@pytest.mark.trio_only
@pytest.mark.unsanitized
def test_rss_returns_after_minilm_unloads_with_an_output_held():
    body = """
        before = rss()
        model = await runtime.load(sys.argv[1])
        kept = await model.run({info.name: np.ones((1, 16), np.int64) for info in model.inputs})
        copies = {name: output.copy() for name, output in kept.items()}
        assert rss() > before + 40 * MB
        await model.unload()
        assert rss() < before + 20 * MB, (rss() - before) / MB
        assert all((kept[name] == copies[name]).all() for name in kept)"""
    in_a_fresh_process(body, minilm())


# into=


async def test_into_gives_the_caller_s_own_array_and_allocates_nothing():
    target = np.zeros_like(X)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        assert (await model.run({"x": X}, into={"y": target}))["y"] is target
        assert target.tolist() == (-X).tolist()
        assert (await model.memory_stats()).num_allocs == 0


@pytest.mark.parametrize("language", s.LANGUAGES)
async def test_into_takes_an_op_s_output_and_refuses_one_of_another_size(language):
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime, language)
        inputs = s.script(s.launch("a", s.stream_id("a", 7)))
        await model.run(inputs, into={"y": (target := np.full(s.CELLS, -1))})
        assert target.tolist() == (await model.run(inputs))["y"].tolist()
        for size in 4, 12:
            around = np.full(16, -1)
            with pytest.raises(opstage.OpstageError, match=r"(?i)shape"):
                await model.run(inputs, into={"y": around[:size]})
            assert (around[size:] == -1).all()


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    "nodes",
    ["y = Gather(x, reverse)", "y = Relu(x)", "y = Identity(x)", "r = Relu(x) y = Add(r, x)"],
)
async def test_into_an_input_gives_the_same_answer_whatever_the_graph(nodes, offset):
    graph = model_of(f"g (float[4] x, int64[4] reverse) => (float[4] y) {{ {nodes} }}")
    memory = np.array([1, -2, 3, -4, 5], np.float32)
    inputs = {"x": memory[:4], "reverse": np.arange(4)[::-1].copy()}
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(graph)
        expected = (await model.run(inputs))["y"].tolist()
        await model.run(inputs, into={"y": memory[offset : offset + 4]})
    assert memory[offset : offset + 4].tolist() == expected


async def test_into_one_input_leaves_it_whole_for_the_other_outputs():
    graph = model_of("g (float[n] x) => (float[n] y, float[n] z) { y = Relu(x) z = Neg(x) }")
    async with opstage.open_runtime() as runtime:
        x = X - 2
        outputs = await (await runtime.load(graph)).run({"x": x}, into={"y": x})
    assert (x.tolist(), outputs["z"].tolist()) == ([0, 0, 0, 1], [2, 1, 0, -1])


@pytest.mark.parametrize(
    "graph",
    ["g (float[4] y) => (float[4] y) {}", "g () => (float[4] y) <float[4] y = {0, 1, 2, 3}> {}"],
    ids=["an input", "a weight"],
)
async def test_into_takes_an_output_that_no_node_makes(graph):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(model_of(graph))
        target = np.zeros_like(X)
        inputs = {info.name: X for info in model.inputs}
        assert (await model.run(inputs, into={"y": target}))["y"] is target
    assert target.tolist() == X.tolist()


async def test_a_kv_cache_is_written_in_place_and_decodes_as_one_that_is_fed_back():
    fed, fixed = step(cached=60, room=60), step(cached=60, room=64)
    cache = {"present_k": fixed["past_k"], "present_v": fixed["past_v"]}
    async with opstage.open_runtime() as runtime:
        copying, in_place = await runtime.load(attention()), await runtime.load(attention())
        for cached in range(60, 64):
            token = {k: v for k, v in step(cached, cached, cached).items() if "past" not in k}
            expected = await copying.run(fed | token)
            fed = {"past_k": expected["present_k"], "past_v": expected["present_v"]}
            outputs = await in_place.run(fixed | token, into=cache)
            np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-5)
        assert all((cache[name] == expected[name]).all() for name in cache)
        assert (await in_place.memory_stats()).peak_allocated_bytes < fixed["past_k"].nbytes


# Pluggable allocators


class Plugin:
    """A library's allocator, which keeps its books where the test can read them."""

    def __init__(self, *hooks):
        self.books = np.zeros(8, np.int64)
        s._kept.append(self.books)
        self.library = build(
            """
            #include <stdlib.h>
            #define BOOK(i, n) __atomic_fetch_add((long*)strtol(getenv("BOOKS"), 0, 10) + i, n, 0)
            enum { BLOCKS, BYTES, ALLOCS, RESETS, EMPTIES, REFUSALS, DEVICES };

            void* take(size_t size, int device, void* stream) {
              if (BOOK(REFUSALS, 0)) return BOOK(REFUSALS, -1), NULL;
              BOOK(BLOCKS, 1), BOOK(BYTES, size), BOOK(ALLOCS, 1), BOOK(DEVICES, device);
              return aligned_alloc(64, (size + 63) / 64 * 64);
            }
            void* take_askew(size_t size, int device, void* stream) {
              return (char*)take(size + 16, device, stream) + 16;
            }
            void give(void* block, size_t size, int device, void* stream) {
              BOOK(BLOCKS, -1), BOOK(BYTES, -size), free(block);
            }
            void give_askew(char* block, size_t size, int device, void* stream) {
              give(block - 16, size + 16, device, stream);
            }
            void stats(int device, opstage_memory_stats* s) { s->reserved_bytes = 12345; }
            void reset_peak(int device) { BOOK(RESETS, 1); }
            void empty_cache(int device) { BOOK(EMPTIES, 1); }
            """,
            suffix=".c",
        )
        self.allocator = opstage.PluggableAllocator(
            self.library, "take", "give", **{hook: hook for hook in hooks}
        )

    def __getattr__(self, book):
        books = "blocks", "bytes", "allocs", "resets", "empties", "refusals", "devices"
        return int(self.books[books.index(book)])


@pytest.fixture
def plugin(request, monkeypatch):
    plugin = Plugin(*getattr(request, "param", ()))
    monkeypatch.setenv("BOOKS", str(plugin.books.ctypes.data))
    yield plugin
    assert (plugin.blocks, plugin.bytes, plugin.devices) == (0, 0, 0)


with_hooks = pytest.mark.parametrize(
    "plugin", [("stats", "reset_peak", "empty_cache")], indirect=True, ids=["hooks"]
)


def mapped_copies():
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "/memfd:" in line}


async def test_a_plugin_replaces_the_cache_for_graphs_and_for_ops(plugin):
    async with opstage.open_runtime(
        allocator=plugin.allocator, device=(b := Recording())
    ) as runtime:
        graph, op = await runtime.load(GROW), await s.load(runtime)
        for _ in range(2):
            before = plugin.allocs
            assert (await graph.run(floats(MB)))["sum"] == -MB // 4
            assert (plugin.allocs > before, plugin.blocks) == (True, 0)
        await s.play(op, s.workspace(MB), s.persistent(2 * MB))
        assert (plugin.blocks, plugin.bytes // MB, b.count("allocate")) == (1, 2, 0)


async def test_a_plugin_without_hooks_still_has_statistics_peaks_and_limits(plugin):
    async with opstage.open_runtime(allocator=plugin.allocator) as runtime:
        model = await s.load(runtime, memory_limit=8 * MB)
        await s.play(model, s.persistent(MB), s.workspace(4 * MB))
        stats = await runtime.memory_stats()
        assert (stats.allocated_bytes, stats.reserved_bytes) == (MB, plugin.bytes)
        assert stats.peak_allocated_bytes // MB == 5
        await runtime.empty_cache()
        await runtime.reset_peak_memory_stats()
        assert (await runtime.memory_stats()).peak_allocated_bytes == MB
        with pytest.raises(opstage.OutOfMemoryError):
            await s.play(model, s.workspace(8 * MB))


@with_hooks
async def test_a_plugin_s_hooks_are_used_and_what_it_leaves_alone_is_ours(plugin):
    async with opstage.open_runtime(allocator=plugin.allocator) as runtime:
        await s.play(await s.load(runtime), s.persistent(MB))
        stats = await runtime.memory_stats()
        assert (stats.reserved_bytes, stats.allocated_bytes) == (12345, MB)
        await runtime.reset_peak_memory_stats()
        assert (plugin.resets, plugin.empties) == (1, 0)
        await runtime.empty_cache()
        assert (plugin.resets, plugin.empties) == (1, 1)


@with_hooks
async def test_a_plugin_that_refuses_is_told_to_empty_its_cache_and_asked_once_more(plugin):
    async with opstage.open_runtime(allocator=plugin.allocator) as runtime:
        model = await runtime.load(NEG)
        plugin.books[5] = 1
        assert (await model.run({"x": X}))["y"][1] == -1
        assert plugin.empties == 1
        plugin.books[5] = 2
        with pytest.raises(opstage.OutOfMemoryError):
            await model.run({"x": X})
        assert (await model.run({"x": X}))["y"][1] == -1


async def test_a_plugin_that_aligns_only_as_malloc_does_still_gives_aligned_memory(plugin):
    askew = opstage.PluggableAllocator(plugin.library, "take_askew", "give_askew")
    async with opstage.open_runtime(allocator=askew) as runtime:
        y = (await (await runtime.load(NEG)).run({"x": X}))["y"]
        assert (y.ctypes.data % 64, y.tolist()) == (0, (-X).tolist())


async def test_a_plugin_s_library_stays_until_its_last_block_is_freed(plugin, tmp_path):
    (path := tmp_path / "plugin.so").write_bytes(fresh(plugin.library))
    before, allocator = mapped_copies(), opstage.PluggableAllocator(path, "take", "give")
    async with opstage.open_runtime(allocator=allocator) as runtime:
        assert [library.leases for library in await runtime.libraries()] == [1]
        ours = mapped_copies() - before
        kept = await (await runtime.load(NEG)).run({"x": X})
    assert (kept["y"].tolist(), plugin.blocks) == ((-X).tolist(), 1)
    assert ours
    assert ours <= mapped_copies()
    del kept
    assert plugin.blocks == 0
    await until(lambda: not ours & mapped_copies())


async def test_two_runtimes_keep_to_their_own_allocators(plugin):
    async with (
        opstage.open_runtime(allocator=plugin.allocator) as custom,
        opstage.open_runtime() as plain,
    ):
        await (await plain.load(NEG)).run({"x": X})
        assert plugin.allocs == 0
        await (await custom.load(NEG)).run({"x": X})
        assert plugin.allocs == (await plain.memory_stats()).num_allocs == 1


@pytest.mark.parametrize("hook", ["alloc", "free", "stats", "reset_peak", "empty_cache"])
async def test_a_symbol_that_a_plugin_lacks_is_named_and_nothing_remains(plugin, hook):
    before, names = mapped_copies(), {"alloc": "take", "free": "give", hook: "misspelt"}
    with pytest.raises(opstage.LoadError, match="misspelt"):
        async with opstage.open_runtime(
            allocator=opstage.PluggableAllocator(plugin.library, **names)
        ):
            pass
    assert mapped_copies() <= before
