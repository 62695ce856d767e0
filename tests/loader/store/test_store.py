"""Equal tensors are kept once, for as long as some model has a lease on them."""

import gc
import os
import shutil
import threading
import zipfile
from contextlib import asynccontextmanager
from functools import partial

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opstage
from opstage import _core
from opstage.actors.device import OpenResources, ShutDown
from opstage.actors.executor.assembly import Assembler
from opstage.actors.loader import AcquireWeights, ReleaseWeights, Weigh
from opstage.actors.options import LoadOptions
from opstage.actors.spec import ModelSpec, check_source
from opstage.loader.store import store
from opstage.loader.store.cache import Cache
from tests.loader.graphs import noise, parse
from tests.loader.store.tenants import (
    INPUTS,
    MATRIX,
    descriptors,
    disk,
    expected,
    files,
    forbid,
    mapped,
    saved,
    tenant,
)
from tests.loader.store.test_cache import folded

pytestmark = pytest.mark.usefixtures("cache", "scratch")


@pytest.fixture(autouse=True)
def _no_earlier_blobs():
    """An earlier test's garbage may still have some mapped."""
    if mapped():
        gc.collect()


async def check(model, number, base=0):
    assert_array_equal((await model.run(INPUTS))["y"], expected(tenant(number, base)))


async def packed(path, output):
    return await opstage.pack(path, output=output)


def deflated(package):
    output = package.with_name("deflated.opstage")
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return output


@pytest.mark.parametrize("on", [True, False])
async def test_a_tenant_costs_what_differs_wherever_it_came_from(
    tmp_path, cache, scratch, monkeypatch, on
):
    if not on:
        monkeypatch.setenv("OPSTAGE_CACHE", "off")
    external = partial(saved, save_as_external_data=True)
    sources = [
        saved(tmp_path / "0.onnx", tenant(0)),
        tenant(1).SerializeToString(),
        external(tmp_path / "2.onnx", tenant(2)),
        await packed(external(tmp_path / "3.onnx", tenant(3)), tmp_path / "3.opstage"),
        deflated(await packed(saved(tmp_path / "4.onnx", tenant(4)), tmp_path / "4.opstage")),
        (await packed(saved(tmp_path / "5.onnx", tenant(5)), tmp_path / "5.opstage")).read_bytes(),
    ]
    async with opstage.open_runtime(threads=2) as runtime:
        models = [await runtime.load(source) for source in sources]
        shutil.rmtree(tmp_path)
        for number, model in enumerate(models):
            await check(model, number)
        assert len(mapped()) == 3 + len(models)
        assert disk(cache) // MATRIX == (3 + len(models)) * on
        assert list(scratch.iterdir()) == []
        await models.pop(0).unload()
        await models[0].swap(tenant(6).SerializeToString())
        await check(models[0], 6)
        assert len(mapped()) == 3 + len(models)
        for model in models:
            await model.unload()
        assert mapped() == []


@pytest.mark.unsanitized
async def test_tenants_share_their_packed_matrices_and_free_their_own():
    def private():
        gc.collect()
        _core.trim_heap()
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("RssAnon"))

    sources = [tenant(number).SerializeToString() for number in range(13)]
    async with opstage.open_runtime(threads=2) as runtime:
        await runtime.load(sources[0])
        before = private()
        models = [await runtime.load(source) for source in sources[1:]]
        assert private() - before < 12 * 1.5 * MATRIX
        for model in models:
            await model.unload()
        assert private() - before < 4 * MATRIX


@pytest.mark.parametrize("on", [True, False])
async def test_workers_map_the_same_files(cache, scratch, monkeypatch, on):
    if not on:
        monkeypatch.setenv("OPSTAGE_CACHE", "off")
    async with opstage.open_runtime(threads=1) as runtime, runtime.events() as events:
        models = [await runtime.load(tenant(n).SerializeToString(), isolate=True) for n in (0, 1)]
        workers = []
        async for event in events:
            workers += [event.pid] if isinstance(event, opstage.events.WorkerStarted) else []
            if len(workers) == 2:
                break
        assert len(set(mapped(workers[0])) & set(mapped(workers[1]))) == 3
        assert disk(cache, scratch) // MATRIX == 5
        shutil.rmtree(cache, ignore_errors=True)
        os.kill(workers[0], 9)
        async for event in events:
            if isinstance(event, opstage.events.WorkerStarted):
                break
        await check(models[0], 0)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("package", [False, True])
async def test_tmpdir_never_has_more_than_one_copy(tmp_path, scratch, monkeypatch, package):
    monkeypatch.setenv("OPSTAGE_CACHE", "off")
    path = saved(tmp_path / "m.onnx", folded()[0])
    source = await packed(path, tmp_path / "m.opstage") if package else path
    sizes, write = [], store.write_new
    monkeypatch.setattr(store, "write_new", lambda *a: write(*a) or sizes.append(disk(scratch)))
    async with opstage.open_runtime(threads=2) as runtime:
        await runtime.load(source)
    assert max(sizes) == pytest.approx(path.stat().st_size, rel=0.01)


@pytest.mark.unsanitized
async def test_runs_side_by_side_get_a_session_that_shares_the_weights():
    right = expected(tenant())

    async def call():
        for _ in range(50):
            outputs = await model.run({"ids": np.tile(INPUTS["ids"], 40)})
            np.testing.assert_allclose(outputs["y"][:3], right, rtol=1e-3, atol=0.1)

    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(tenant().SerializeToString())
        narrow = model._executor._resources
        with pytest.raises(_core.Error, match="not open"):
            narrow.sessions[1].inputs()
        while True:
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(call)
            try:
                narrow.sessions[1].inputs()
                break
            except _core.Error:
                continue
        await call()
        assert len(mapped()) == 4


def test_past_a_quarter_of_the_usual_limit_blobs_are_read_and_not_mapped(tmp_path):
    path = tmp_path / f"{'0' * 64}-{'0' * 16}"
    path.write_bytes(data := os.urandom(64 << 10))
    blobs = [_core.Blob(str(path)) for _ in range(16_400)]
    assert len(mapped()) == 16_384
    assert blobs[0].view() == blobs[-1].view() == data
    del blobs
    assert mapped() == []


def test_threads_that_add_the_same_bytes_write_them_once(scratch, monkeypatch):
    shared, writes, write = store.Store(Cache(None)), [], store.write_new
    monkeypatch.setattr(store, "write_new", lambda *a: writes.append(write(*a)))
    leases = [store.WeightLease(shared) for _ in range(8)]
    threads = [threading.Thread(target=lease.add, args=[lambda: [b"same"]]) for lease in leases]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert len(writes) == 1
    for lease in leases:
        assert len(files(scratch)) == 2  # The blob, and the folder's mark.
        lease.release()
    assert list(scratch.iterdir()) == []


class Sleeper:
    """Drives a model through the steps of sleeping and waking."""

    def __init__(self, services, source, weights):
        self.services, self.weights = services, weights
        self.spec = ModelSpec("m", 1, LoadOptions(), check_source(source), (), {})

    def assembler(self):
        return Assembler(self.spec, [], self.weights, self.services.context)

    @asynccontextmanager
    async def awake(self, plan=None):
        resources = await self.services.device.ask(OpenResources(self.spec))
        try:
            if plan:
                yield self.assembler().wake(plan, resources).plan
            else:
                yield self.assembler().load(resources, to_sleep=True).plan
        finally:
            await self.services.device.ask(ShutDown(resources, "m", 1))
            self.weights.unmap()


async def sleeper(runtime, source):
    services = runtime._services
    return Sleeper(services, source, await services.loader.ask(AcquireWeights()))


async def test_a_plan_wakes_without_its_source_or_the_cache(tmp_path, cache, scratch, monkeypatch):
    small = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }", w=noise(4))
    paths = [saved(tmp_path / f"{n}.onnx", m) for n, m in enumerate([tenant(), tenant(1), small])]
    async with opstage.open_runtime(threads=2) as runtime:
        gc.collect()  # Or an earlier test's descriptors could close meanwhile.
        before = descriptors()
        for path in paths:
            first = await sleeper(runtime, path)
            assert first.assembler().recall() is None
            async with first.awake():
                pass
            await runtime._services.loader.ask(ReleaseWeights(first.weights))
        forbid(monkeypatch, "opstage.actors.executor.assembly.open_graph")
        sleepers = [await sleeper(runtime, path) for path in paths]
        plans = [each.assembler().recall() for each in sleepers]
        assert (mapped(), descriptors()) == ([], before + 1)
        assert disk(cache, scratch) // MATRIX == 5
        for folder in cache, tmp_path:
            shutil.rmtree(folder)
        for each, plan, count in zip(sleepers, plans, (4, 4, 0), strict=True):
            async with each.awake(plan):
                assert len(mapped()) == count
            assert mapped() == []
        victim = sleepers[0].weights.folder / plans[0].program.weights[0].blob
        victim.chmod(0o600)
        victim.write_bytes(bytes(MATRIX))
        with pytest.raises(opstage.LoadError, match="missing or damaged; load it again"):
            async with sleepers[0].awake(plans[0]):
                pass
    assert list(scratch.iterdir()) == []


async def test_shared_bytes_are_weighed_once():
    async def matrices(*sleepers):
        return await runtime._services.loader.ask(Weigh([s.weights for s in sleepers])) // MATRIX

    async with opstage.open_runtime(threads=2) as runtime:
        models = tenant(0), tenant(1), tenant(base=1)
        a, b, other = [await sleeper(runtime, model.SerializeToString()) for model in models]
        async with b.awake(), other.awake(), a.awake():
            assert [await matrices(*s) for s in ([b], [a, b], [a, b, other])] == [4, 5, 9]
        assert [await matrices(*s) for s in ([], [a], [a, b], [a, b, other])] == [0, 4, 5, 9]
