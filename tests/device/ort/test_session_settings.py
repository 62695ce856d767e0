"""Each of ONNX Runtime's settings has its effect on the one model that has it, or is refused."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest

import opstage
from opstage import SessionOptions
from tests.support import build, model_of, one_op

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the setting is x86's")

DENORMAL = "session.set_denormal_as_zero"
TINY = np.full(1 << 20, 1e-39, np.float32)  # Enough to be shared out among threads.
ADD = model_of("g (float[n] x) => (float[n] y) { y = Add(x, x) }")
ON_A_STREAM = """
struct Add {
  void execute(opstage::Context& ctx) {
    auto x = ctx.input<float>(0);
    auto y = ctx.output<float>(0, x.shape());
    std::atomic<bool> done{false};
    ctx.launch(ctx.attached_stream("a"), [&] {
      for (size_t i = 0; i < x.size(); ++i) y[i] = x[i] + x[i];
      done = true;
    });
    while (!done) std::this_thread::yield();  // A join could do the work on this thread.
    ctx.join();
  }
};
OPSTAGE_OP(Add, "demo", "Add", "float32 -> float32");
"""


async def kept(model):
    """The share of the denormal numbers that were not taken for zero."""
    return np.count_nonzero((await model.run({"x": TINY}))["y"].view("u4")) / TINY.size


@on_x86
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("where", ["built in", "on a stream"])
async def test_denormals_are_zero_on_all_of_a_models_threads_and_for_no_other_model(threads, where):
    library = build(f"#include <atomic>\n#include <thread>\n{ON_A_STREAM}")
    graph, ops = (ADD, []) if where == "built in" else (one_op("Add"), [library])

    async def check():
        assert [await kept(flushing), await kept(plain)] == [0, 1]

    async with opstage.open_runtime(threads=threads) as runtime:
        flushing = await runtime.load(graph, ops=ops, session=SessionOptions(config={DENORMAL: 1}))
        plain = await runtime.load(graph, ops=ops)
        for callers in 1, 1, 1, 4:
            async with anyio.create_task_group() as tasks:
                for _ in range(callers):
                    tasks.start_soon(check)


async def load_first():
    async with opstage.open_runtime(threads=1) as runtime:
        await runtime.load(ADD, session=SessionOptions(config={DENORMAL: 1}))
        assert await kept(await runtime.load(ADD)) == 1


@on_x86
def test_the_first_session_of_a_process_does_not_choose_for_the_rest():
    code = "import anyio, tests.device.ort.test_session_settings as t; anyio.run(t.load_first)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


@pytest.mark.parametrize("key", ["session.dynamic_block_base", "session.force_spinning_stop"])
async def test_a_setting_of_the_thread_pool_gets_the_model_a_pool_of_its_own(key):
    def threads():
        return set(os.listdir("/proc/self/task"))

    async with opstage.open_runtime(threads=16) as runtime:
        before = threads()
        await (await runtime.load(ADD)).run({"x": TINY})
        assert len(threads() - before) < 15
        model = await runtime.load(ADD, session=SessionOptions(config={key: 1}))
        await model.run({"x": TINY})
        assert len(threads() - before) >= 15


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("session.intra_op_thread_affinities", "1", "threads="),
        ("session.intra_op.allow_spinning", 0, "threads="),
        ("session.inter_op_num_threads", 2, "threads="),
        ("session.use_per_session_threads", 1, "threads="),
        ("session.execution_mode", "parallel", "threads="),
        ("session.enable_cpu_mem_arena", 1, "memory_limit="),
        ("session.enable_mem_pattern", 1, "static_shapes="),
        ("session.graph_optimization_level", "disable_all", "optimization="),
        ("session.optimized_model_filepath", "m.onnx", "model's files"),
        (DENORMAL, "true", "'0' or '1'"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused_with_advice(key, value, advice):
    with pytest.raises(ValueError, match=f"{key}.*{advice}"):
        SessionOptions(config={key: value})


def test_options_for_the_cpus_provider_are_refused():
    with pytest.raises(ValueError, match="CPUExecutionProvider would do nothing"):
        SessionOptions(providers=[("CPUExecutionProvider", {"use_arena": 1})])
