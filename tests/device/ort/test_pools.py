"""Which models get threads of their own, and when those start and end."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opstage
from opstage.device.ort.sessions import engine_library
from tests.loader.graphs import noise, parse

pytestmark = pytest.mark.trio_only

THREADS = 32  # Far more than the runtime's other threads, so that a count of pools is exact.
W = noise(512, 512)
LARGE = parse("g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=W)


async def check(model):
    x = noise(64, 512, seed=1)
    np.testing.assert_allclose((await model.run({"x": x}))["y"], x @ W, atol=1e-3)


def in_a_new_process(function):
    code = f"import anyio, {__name__} as t; anyio.run(t.{function.__name__})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


async def count_pools():
    def pools():
        return round((len(os.listdir("/proc/self/task")) - before) / (THREADS - 1))

    async with opstage.open_runtime(threads=THREADS) as runtime:
        await runtime.load(parse("g (float x) => (float y) { y = Neg(x) }").SerializeToString())
        before = len(os.listdir("/proc/self/task"))
        models = [await runtime.load(LARGE.SerializeToString()) for _ in range(10)]
        assert pools() == 0
        for model in models:
            await check(model)
        assert pools() == 8
        await models[0].unload()
        assert pools() == 7
        await check(await runtime.load(LARGE.SerializeToString()))
        assert pools() == 8


def test_eight_large_models_get_threads_of_their_own_at_their_first_run():
    in_a_new_process(count_pools)


async def load_second():
    library = ctypes.CDLL(engine_library())
    library.OrtGetApiBase.restype = ctypes.POINTER(ctypes.c_void_p)
    get_api = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint32)
    create_env = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    table = get_api(library.OrtGetApiBase()[0])(24)
    assert create_env(table[3])(4, b"other", ctypes.byref(ctypes.c_void_p())) is None
    small = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString()
    for _ in range(2):  # The environment outlives the first runtime.
        async with opstage.open_runtime(threads=2) as runtime:
            await check(await runtime.load(LARGE.SerializeToString()))
            model = await runtime.load(small)
            assert (await model.run({"x": np.ones(1, np.float32)}))["y"] == -1
            assert (await model.memory_stats()).peak_allocated_bytes


def test_models_load_after_another_library_has_made_the_environment():
    in_a_new_process(load_second)
