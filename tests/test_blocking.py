import anyio
import numpy as np
import onnx
import onnxruntime
import pytest
from anyio.to_thread import run_sync

import opstage
from tests.crowd import POISON, ROWS, Spy, batching, open_crowd, queued, row
from tests.support import NEG, X, model_of

pytestmark = pytest.mark.usefixtures("past_trial")


def described():
    proto = onnx.load_from_string(
        model_of("""
            g (float[n, ?, 2] x, string[n] s, float k, seq(int64[m]) q, double[] any)
            => (float[n, ?, 2] y, seq(map(int64, float)) z) <float k = {2}, float[1, 1] p = {1}>
            { y = Mul(x, k)  z = ai.onnx.ml.ZipMap<classlabels_int64s = [7]>(p) }""")
    )
    proto.producer_name, proto.domain, proto.doc_string, proto.model_version = "p", "d", "about", 3
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    return proto.SerializeToString()


@pytest.mark.trio_only
async def test_it_says_and_answers_what_a_real_session_does():
    def arguments(session):
        kinds = session.get_inputs, session.get_overridable_initializers, session.get_outputs
        return [[(a.name, a.type, a.shape) for a in kind()] for kind in kinds]

    real = onnxruntime.InferenceSession(described())
    feed = {"x": np.ones((1, 1, 2), "f"), "s": np.array(["a"]), "q": [np.array([1])]}
    feed["any"] = np.zeros(1)
    async with opstage.open_runtime() as runtime:
        session = (await runtime.load(described())).as_session()
        assert arguments(session) == arguments(real)
        assert session.get_providers() == ["CPUExecutionProvider"]
        ours, theirs = session.get_modelmeta(), real.get_modelmeta()
        for field in (name for name in dir(theirs) if not name.startswith("_")):
            assert getattr(ours, field) == getattr(theirs, field)
        for names in None, [], ["z", "y"], ["y"]:
            np.testing.assert_equal(await run_sync(session.run, names, feed), real.run(names, feed))


async def test_on_the_loops_own_thread_it_raises():
    async with opstage.open_runtime() as runtime:
        session = (await runtime.load(NEG)).as_session()
        with pytest.raises(opstage.OpstageError, match=r"deadlock.*await model\.run"):
            session.run(None, {"x": X})


async def test_threads_share_batches_and_get_their_own_errors():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching())
        await crowd.start(model.run, row(0))
        await spy.entered()
        run = model.as_session().run
        calls = [crowd.start_soon(run_sync, run, None, row(n)) for n in (1, 2, POISON)]
        await queued(model, 3)
        with pytest.raises(opstage.InvalidInputError, match="did you mean 'x'"):
            await run_sync(run, None, {"X": X})
    assert [call.outcome[0].item() for call in calls[:2]] == [1, 2]
    assert isinstance(calls[2].outcome, opstage.RunError)
    assert spy.shapes[1] == (3, 1)


async def test_it_follows_swaps_unless_pinned_and_ends_with_the_model():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        session = model.as_session()
        async with model.pin() as pinned:
            await model.swap(model_of("g (float[n] x) => (float[n] y) { y = Add(x, x) }"))
            assert (await run_sync(session.run, None, {"x": [1]}))[0] == 2
            assert (await run_sync(pinned.as_session().run, None, {"x": [1]}))[0] == -1
        await model.unload()
        with pytest.raises(opstage.ClosedError, match="unloaded"):
            await run_sync(session.run, None, {"x": X})
    with pytest.raises(opstage.ClosedError, match="runtime is closed"):
        await run_sync(session.run, None, {"x": X})
    with pytest.raises(opstage.ClosedError, match="runtime is closed"):
        session.run(None, {"x": X})


async def test_threads_do_not_hang_when_the_runtime_closes_under_them():
    def work(session):
        while True:
            session.run(None, {"x": X})

    async with open_crowd() as crowd, opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        calls = [crowd.start_soon(run_sync, work, model.as_session()) for _ in range(4)]
        while (await model.stats()).completed < 50:
            await anyio.sleep(0.002)
    assert all(isinstance(call.outcome, opstage.ClosedError) for call in calls)
