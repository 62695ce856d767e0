"""Live a runtime's whole life again and again, each time with the next thread, descriptor or
allocation refused: `short_life.py KIND FORM`, with shortage.c preloaded. Prints how many lives."""

import ctypes
import gc
import itertools
import logging
import os
import re
import sys
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import onnx

import opstage
from tests.device.recording import Recording
from tests.support import model_of, scale_library, until

KINDS = "threads", "descriptors", "allocations"
CLEAR = re.compile("thread|open files|allocate|memory|descriptor", re.IGNORECASE)
X = np.ones((2, 4), np.float32)


class Shortage(Recording):
    """It is also the device, so that it can refuse the models' memory."""

    def __init__(self, kind, after, lasting):
        super().__init__()
        self.refused, self._kind, self._after, self._lasting = 0, kind, after, lasting
        self._set(KINDS.index(kind) + 1)

    def allocate(self, size):
        if self._kind == "allocations":
            self._after -= 1
            if self._after == -1 or (self._after < 0 and self._lasting):
                self.refused += 1
                return 0
        return super().allocate(size)

    def end_if_met(self):
        if self.refused or ctypes.CDLL(None).refused():
            self.end()

    def end(self):
        self._kind = None
        self.refused += self._set(0)

    def _set(self, kind):
        return ctypes.CDLL(None).shortage(kind, self._after, self._lasting)

    async def survive(self, call, *arguments, **options):
        """The call succeeds, or fails clearly and then succeeds once the shortage has ended."""
        try:
            return await call(*arguments, **options)
        except (opstage.LoadError, opstage.OverloadedError, opstage.OutOfMemoryError) as error:
            self.end()
            assert self.refused and CLEAR.search(str(error)), error
        return await call(*arguments, **options)

    async def outlast(self, call, *arguments):
        """Clean-up never fails: it waits for the shortage to end."""
        async with anyio.create_task_group() as group:

            @group.start_soon
            async def _():
                while True:
                    await anyio.sleep(0.02)
                    self.end_if_met()

            result = await call(*arguments)
            group.cancel_scope.cancel()
        return result


async def live(shortage, path, options):
    device = "cpu" if options.get("isolate") else shortage
    stack, survive = AsyncExitStack(), shortage.survive
    runtime = await survive(
        lambda: stack.enter_async_context(opstage.open_runtime(threads=2, device=device))
    )
    model = await shortage.outlast(survive, partial(runtime.load, **options), path)
    for _ in range(2):
        assert (await survive(model.run, {"x": X}))["y"].tolist() == (X + 1).tolist()
        await survive(runtime.memory_stats)
        if model.version == 1:
            await shortage.outlast(survive, model.swap, path)
    assert runtime.ready and model.version == 2
    await shortage.outlast(model.unload)
    assert await survive(runtime.libraries) == []
    await shortage.outlast(stack.aclose)


def footprint(folder):
    gc.collect(1)
    maps = Path("/proc/self/maps").read_text()
    tasks, files = os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")
    return (
        len(tasks),
        len(files),
        maps.count("memfd:"),
        maps.count(folder),
        os.listdir(tempfile.gettempdir()),
    )


async def settled_footprint(folder):
    """Threads take a moment to end. It is counted in looks, which a stall does not use up."""
    looks = []
    await until(lambda: looks.append(footprint(folder)) or looks[-100:].count(looks[-1]) == 100)
    return looks[-1]


async def main(kind, form):
    errors, folder = [], os.environ["OPSTAGE_CACHE"]
    (handler := logging.Handler(logging.ERROR)).emit = errors.append
    logging.getLogger().addHandler(handler)
    proto = onnx.load_from_string(
        model_of("""g (float[n, 4] x) => (float[n, 4] y)
        { t = demo.Scale(x)  k = ReduceMax<keepdims=0>(w)  y = Add(t, k) }""")
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1 << 19, "f"), "w"))
    onnx.save(proto, path := Path(folder, "model.onnx"))
    options = {"ops": [scale_library()], "isolate": form == "isolated"}
    if form == "uncached":
        os.environ["OPSTAGE_CACHE"] = "off"
    await live(first := Shortage(kind, 1 << 30, False), path, options)
    first.end()
    before = await settled_footprint(folder)
    for after in itertools.count():
        refused = 0
        for lasting in False, True:
            with anyio.fail_after(30):
                await live(shortage := Shortage(kind, after, lasting), path, options)
            shortage.end()
            refused += shortage.refused
            try:
                await until(lambda: footprint(folder) == before, 5)
            except TimeoutError:
                raise AssertionError(after, lasting, before, footprint(folder)) from None
            assert (shortage.blocks, shortage.streams, errors) == ({}, {}, []), (after, lasting)
        if not refused:
            return print(after)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
