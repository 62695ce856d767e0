"""Many callers at once, and an op that shows what really ran."""

import threading
import time
from contextlib import asynccontextmanager

import anyio
import numpy as np

import opstage
from tests.support import model_of, until

POISON = 999
ROWS = model_of("g (float[n, 1] x) => (float[n, 1] y) { y = demo.Spy(x) }")
TOKENS = model_of("g (float[n, s] x) => (float[n, s] y) { y = demo.Spy(x) }")


def row(value, rows=1, length=1):
    return {"x": np.full((rows, length), value, np.float32)}


def batching(max_size=32, **options):
    return opstage.Batching(max_size, **options)


class Spy:
    """demo::Spy copies its input and keeps it. While held, each run waits for a permit."""

    def __init__(self, held=False, *, thread_safe=True, polls=False):
        self.seen = []
        self.cancelled = 0
        self.inside = self.most_inside = 0
        self._held = held
        self._permits = threading.Semaphore(0)
        spy, lock = self, threading.Lock()

        @opstage.op("demo", "Spy", "float32 -> float32", thread_safe=thread_safe, row_wise=True)
        class Op:
            def execute(self, ctx):
                x = ctx.input(0)
                with lock:
                    spy.inside += 1
                    spy.most_inside = max(spy.most_inside, spy.inside)
                    spy.seen.append(x)
                spy._wait(ctx.cancelled if polls else lambda: False)
                with lock:
                    spy.cancelled += ctx.cancelled()
                    spy.inside -= 1
                if (x == POISON).any():
                    raise ValueError("poisoned")
                ctx.output(0, x.shape)[...] = x

        self.op = Op

    def _wait(self, cancelled):
        deadline = time.monotonic() + 30
        while self._held and not cancelled() and not self._permits.acquire(timeout=0.002):
            assert time.monotonic() < deadline, "the test never let the op go"

    @property
    def shapes(self):
        return [x.shape for x in self.seen]

    @property
    def values(self):
        """The first element of every row that ran, in order."""
        return [int(value) for x in self.seen for value in x[:, 0]]

    async def entered(self, runs=1):
        await until(lambda: len(self.seen) >= runs)

    def permit(self):
        self._permits.release()

    def hold(self):
        self._held = True

    def release(self):
        self._held = False


class Call:
    """Something that another task awaits. Its `outcome` is a result or an error."""

    def __init__(self):
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()
        self.outcome = None

    async def _run(self, function, args, options):
        with self.scope:
            try:
                self.outcome = await function(*args, **options)
            except Exception as error:
                self.outcome = error
        self.ended.set()

    async def wait(self):
        with anyio.fail_after(30):
            await self.ended.wait()
        return self.outcome

    async def cancel(self):
        self.scope.cancel()
        await self.wait()


class Crowd:
    def __init__(self, group):
        self._group = group

    def start_soon(self, function, *args, **options):
        self._group.start_soon((call := Call())._run, function, args, options)
        return call

    async def start(self, function, *args, **options):
        """Return once the call has been made, so that calls are made in order."""
        call = self.start_soon(function, *args, **options)
        for _ in range(3):
            await anyio.lowlevel.checkpoint()
        return call


@asynccontextmanager
async def open_crowd(*spies):
    """On leaving, the spies are released and every call is waited for."""
    async with anyio.create_task_group() as group:
        try:
            yield Crowd(group)
        finally:
            for spy in spies:
                spy.release()


async def together(model, requests, **options):
    """The outcome of each request, all made in one turn of the loop."""
    async with open_crowd() as crowd:
        calls = [crowd.start_soon(model.run, inputs, **options) for inputs in requests]
    return [call.outcome for call in calls]


async def queued(model, depth):
    with anyio.fail_after(20):
        while (await model.stats()).queue_depth != depth:
            await anyio.sleep(0.002)


def value_of(outputs):
    if isinstance(outputs, Exception):
        raise outputs
    return int(outputs["y"].flat[0])
