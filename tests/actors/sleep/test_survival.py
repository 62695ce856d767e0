"""What a model has learnt or been given survives its sleep, or keeps it awake."""

import anyio
import pytest

import opstage
from bench.stress_models import BATCHING, PACKED, SPECIALIZED, Pantry, graph, rows, with_ballast
from opstage import events
from opstage.actors.sleep import room
from tests.actors.sleep.tenants import MATRIX, X, answers, room_for, tenant
from tests.crowd import row, value_of
from tests.sequences.models import PLAIN_SUM, SUM
from tests.support import build, model_of

COUNTER = """
struct Count {
  float calls = 0;
  std::string serialize() const { return "tables"; }
  void deserialize(std::string_view) {}
  void execute(opstage::Context& ctx) {
    auto y = ctx.output<float>(0, ctx.input<float>(0).shape());
    y[0] = ++calls;
  }
};
OPSTAGE_OP(Count, "demo", "Count", "float32 -> float32");
"""
DRAW = """
#include <cstring>
#include <random>
struct Draw {
  static constexpr bool row_wise = true;
  float value = 0;
  void prepare() { value = std::random_device()() >> 8; }
  std::string serialize() const { return {reinterpret_cast<const char*>(&value), 4}; }
  void deserialize(std::string_view state) { std::memcpy(&value, state.data(), 4); }
  void execute(opstage::Context& ctx) {
    auto y = ctx.output<float>(0, ctx.input<float>(0).shape());
    for (size_t i = 0; i < y.size(); ++i) y[i] = value;
  }
};
OPSTAGE_OP(Draw, "demo", "Draw", "float32 -> float32");
"""


async def crowd_out(runtime):
    """Fill the whole room for a moment."""
    model = await runtime.load(tenant(100), lazy=True)
    runtime._room._limit, limit = MATRIX + model._executor.weights.own_size, runtime._room._limit
    try:
        await answers(model, 100)
    finally:
        runtime._room._limit = limit
        await model.unload()


@pytest.mark.parametrize("isolate", [False, True])
async def test_an_op_that_may_have_state_keeps_its_model_awake(isolate):
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        options = {"ops": [build(COUNTER)], "lazy": True, "isolate": isolate}
        counter = await runtime.load(tenant(1, op="Count"), **options)
        other = await runtime.load(tenant(2), lazy=True)
        assert not counter.resident
        assert (await counter.run({"x0": X}))["y"][0, 0] == 1
        with pytest.raises(opstage.OverloadedError, match="never sleep"):
            await answers(other, 2)
        assert (await counter.run({"x0": X}))["y"][0, 0] == 2


async def test_so_does_a_random_generator():
    noise = model_of("g (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }")
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        await (await runtime.load(noise, lazy=True)).run({"x": X[0]})
        with pytest.raises(opstage.OverloadedError, match="never sleep"):
            await crowd_out(runtime)


@pytest.mark.parametrize("isolate", [False, True])
async def test_what_a_row_wise_op_prepared_survives_and_its_library_and_worker_go(isolate):
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        options = {"ops": [build(DRAW)], "lazy": True, "isolate": isolate}
        model = await runtime.load(tenant(1, op="Draw"), **options)
        first = await model.run({"x0": X})
        await crowd_out(runtime)
        assert (model.resident, model.ready) == (False, True)
        assert not any(library.leases for library in await runtime.libraries())
        assert (await model.run({"x0": X}))["y"][0, 0] == first["y"][0, 0]
        assert (await model.stats()).completed == 2


@pytest.mark.parametrize("isolate", [False, True])
async def test_what_the_trial_found_survives_and_is_said_once(isolate, monkeypatch):
    monkeypatch.setenv("OPSTAGE_CACHE", "off")
    mixes = model_of("""g (float[n, m] x) => (float[n] y) <int64[1] axes = {1}> {
        y = ReduceMean<keepdims = 0>(x, axes) }""")
    options = {"batching": opstage.Batching(pad="m"), "lazy": True, "isolate": isolate}
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        async with runtime.events() as reader:
            model = await runtime.load(mixes, **options)
            found = (await model.stats()).batching
            assert found.padding == "stopped"
            await model.run({"x": X})
            assert (await model.stats()).batching == found
            await crowd_out(runtime)
            assert (model.resident, (await model.stats()).batching) == (False, found)
        assert sum([isinstance(event, events.BatchingStopped) async for event in reader]) == 1


@pytest.mark.parametrize("isolate", [False, True])
async def test_a_sequence_wakes_it_and_keeps_it_awake_between_steps(isolate, monkeypatch):
    monkeypatch.setattr(room, "PIN_PATIENCE", 0.02)
    options = {"state": SUM, "batching": opstage.Batching(), "lazy": True, "isolate": isolate}
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        model = await runtime.load(with_ballast(PLAIN_SUM), **options)
        async with model.sequence() as sequence:
            first = value_of(await sequence.run(row(2)))
            with pytest.raises(opstage.OverloadedError, match="pins or sequences"):
                await crowd_out(runtime)
            assert value_of(await sequence.run(row(2))) == 2 * first != 0
        await crowd_out(runtime)
        stats = await model.stats()
        assert (model.resident, stats.completed, stats.sequences) == (False, 2, 0)


async def test_a_model_wakes_with_the_static_kernels_that_are_selected_now(tmp_path):
    async def answer():
        return (await model.run({"x": rows(5)}))["y"][0].tolist()

    pantry = await anyio.to_thread.run_sync(Pantry, tmp_path)
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        ops = [pantry.libraries[SPECIALIZED]]
        model = await runtime.load(graph(7), ops=ops, batching=BATCHING, lazy=True)
        await runtime.reselect_static_kernels(pantry.kernels)
        for _ in range(2):
            assert await answer() == [5, SPECIALIZED + PACKED, 7, 1]
            await crowd_out(runtime)
            assert not model.resident
        with pytest.raises(ValueError, match="is asleep"):
            await model.save_shape_profile(tmp_path / "asleep.json")
        await runtime.reselect_static_kernels(pantry.no_kernels)
        assert await answer() == [5, SPECIALIZED + PACKED, 7, 0]
