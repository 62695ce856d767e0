"""A program that ends badly while it is busy: `python -m tests.life.program LOOP ENDING WORK...`

Its work never finishes by itself. It prints a word at each step, and "busy" once all is under way.
"""

import asyncio
import os
import queue
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import Future

import anyio
import numpy as np

import opstage
from tests.support import NEG, X, build, model_of, one_op, until


def native_ops():
    return build(
        """
        struct Busy {
          bool stubborn;
          explicit Busy(const opstage::Attributes& attrs) : stubborn(attrs.get<bool>("stubborn")) {}
          void execute(opstage::Context& ctx) {
            auto aux = ctx.attached_stream("aux");
            auto count = ctx.persistent<long>("count", 1);
            while (stubborn || !ctx.cancelled()) {
              ctx.launch_background(aux, [=] { ++count[0]; });
              ctx.launch(aux, [] { usleep(100); });
              ctx.parallel_for(2, [](size_t) { usleep(100); });
              ctx.join(aux);
            }
          }
        };
        OPSTAGE_OP(Busy, "demo", "Busy", "float32 -> float32");
    """,
        "-includeunistd.h",
    )


@opstage.op("demo", "Busy", "float32 -> float32")
class Busy:
    def __init__(self, attrs):
        self.stubborn = attrs["stubborn"]

    def execute(self, ctx):
        aux = ctx.attached_stream("aux")
        while self.stubborn or not ctx.cancelled():
            ctx.launch_background(aux, lambda: time.sleep(0.0001))
            ctx.launch(aux, lambda: ctx.workspace(100_000).fill(1))
            ctx.parallel_for(2, lambda _: time.sleep(0.0001))
            ctx.join(aux)


ENDLESS = model_of("""g (float[n, n] x) => (float[n, n] y) {
    yes = Constant <value = bool {1}> ()
    y = Loop ("", yes, x) <body = b (int64 i, bool go, float[n, n] a) => (bool on, float[n, n] c) {
        on = Identity(go)
        product = MatMul(a, a)
        c = Tanh(product)
    }>
}""")
_LINKS = " ".join(f"v{i + 1} = Sin(v{i})" for i in range(300))
LONG = model_of(f"g (float[n] v0) => (float[n] y) {{ {_LINKS} y = demo.Busy <stubborn=0> (v300) }}")


async def keep_busy(runtime, work, started):
    if work == "load":
        while True:
            await (await runtime.load(LONG, ops=[native_ops()])).unload()
            started.add(work)
    if work == "graph":
        model, inputs = await runtime.load(ENDLESS), np.ones((256, 256), np.float32)
    else:
        graph, inputs = one_op("Busy", stubborn=ENDING == "ctrl_c_twice"), X
        model = await runtime.load(graph, ops=[native_ops() if work == "native" else Busy])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.run, {"x": inputs})
        while not (await model.stats()).running:
            await anyio.sleep(0.002)
        started.add(work)


async def serve(then):
    """Await `then(runtime, model)` once every kind of work is under way. The model is idle."""
    started = set()
    async with opstage.open_runtime(threads=4, shutdown_timeout=TIMEOUT) as runtime:
        model = await runtime.load(NEG)
        async with anyio.create_task_group() as tasks:
            for work in WORKS:
                tasks.start_soon(keep_busy, runtime, work, started)
            await until(lambda: len(started) == len(WORKS), 60)
            await anyio.sleep(0.03)
            say("busy")
            await then(runtime, model)
            tasks.cancel_scope.cancel()


def run(function, *args):
    if LOOP == "trio":
        return anyio.run(function, *args, backend="trio")
    return anyio.run(function, *args, backend_options={"use_uvloop": LOOP == "uvloop"})


def say(word):
    os.write(1, f"{word}\n".encode())


def forever(result):
    async def then(*both):
        result.set_result(both)
        await anyio.sleep_forever()

    return then


def new_loop():
    if LOOP == "asyncio":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def ctrl_c():
    """The test sends the signals."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run(serve, forever(Future()))
    except* KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second one that is late would end Python.
        say("interrupted")


ctrl_c_twice = ctrl_c


def sys_exit():
    async def leave(*_):
        sys.exit()

    try:
        run(serve, leave)
    except* SystemExit:
        say("exited")


def abandon_the_loop():
    """The main thread stops running the loop, with the runtime still open."""
    busy = Future()
    if LOOP == "trio":
        import trio

        turns = queue.SimpleQueue()
        trio.lowlevel.start_guest_run(
            serve, forever(busy), run_sync_soon_threadsafe=turns.put, done_callback=print
        )
        while not busy.done():
            turns.get()()
    else:
        loop = new_loop()
        task = loop.create_task(serve(forever(busy)))
        loop.run_until_complete(asyncio.wrap_future(busy, loop=loop))
        assert not task.done()


def daemon_thread():
    threading.Thread(target=run, args=(serve, forever(busy := Future())), daemon=True).start()
    return busy.result(60)


async def refused(runtime, model):
    calls = [
        lambda: model.run({"x": X}),
        lambda: model.swap(NEG),
        lambda: runtime.load(NEG),
        lambda: runtime.events().__aenter__(),
        runtime.memory_stats,
        model.unload,
    ]
    for call in calls:
        try:
            await call()
        except opstage.ClosedError as error:
            assert "after a fork" in str(error), error
        else:
            raise AssertionError("the inherited runtime took a call")
    say("refused")


async def own_runtime():
    async with opstage.open_runtime(threads=4) as runtime:
        wide = model_of("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
        y = (await (await runtime.load(wide)).run({"x": np.ones((256, 256), np.float32)}))["y"]
        assert (y == 256).all()
        for ops in native_ops(), Busy:
            model = await runtime.load(one_op("Busy", stubborn=False), ops=[ops])
            with anyio.move_on_after(0.01):
                await model.run({"x": X})
    say("own")


def fork():
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    if not (child := os.fork()):
        signal.alarm(60)
    return child


def wait_for(child):
    say(f"child:{os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}")


def fork_beside_the_loop():
    """The child has no loop running, and leaves through the interpreter's own exit."""
    runtime, model = daemon_thread()
    session = model.as_session()
    kept = session.run(None, {"x": X})
    if child := fork():
        wait_for(child)
        assert session.run(None, {"x": X})[0][1] == -1
        return say("parent")
    assert kept.pop()[1] == -1
    run(refused, runtime, model)
    run(own_runtime)


def fork_in_a_task():
    """The child is inside its parent's loop, and leaves as one of `multiprocessing` does."""

    async def then(runtime, model):
        kept = [await model.run({"x": X})]
        if child := fork():
            await anyio.to_thread.run_sync(wait_for, child)
            assert (await model.run({"x": X}))["y"][1] == -1
            return say("parent")
        try:
            assert kept.pop()["y"][1] == -1
            # Nothing may wait on the parent's loop.
            next(refused(runtime, model).__await__(), None)
            (thread := threading.Thread(target=run, args=(own_runtime,))).start()
            thread.join()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)

    run(serve, then)


def fork_and_sys_exit():
    """The child goes back to the inherited loop, to cancel its tasks, as the parent serves."""

    async def then(runtime, model):
        isolated = await runtime.load(NEG, isolate=True)
        if LOOP != "trio":  # The loop then needs a thread to wake it as it closes.
            await asyncio.to_thread(int)
        for _ in range(3):
            if not (child := fork()):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # asyncio objects to the fork itself.
                sys.exit()
            while not (ended := os.waitpid(child, os.WNOHANG))[0]:
                assert (await model.run({"x": X}))["y"][1] == -1
                await model.memory_stats()
                await anyio.to_thread.run_sync(time.sleep, 0.001)
            assert os.WIFEXITED(ended[1])
            assert (await isolated.run({"x": X}))["y"][1] == -1
        say("parent")

    try:
        run(serve, then)
    except* SystemExit:
        pass


def fork_and_exit():
    """The child leaves its parent's runtime, and ends before it can touch the loop."""

    async def main():
        async with opstage.open_runtime(shutdown_timeout=None) as runtime:
            model = await runtime.load(one_op("Busy", stubborn=False), ops=[native_ops()])
            idle = await runtime.load(NEG)
            with anyio.move_on_after(0.01):
                await model.run({"x": X})
            say("busy")
            if child := fork():
                wait_for(child)
                assert (await idle.run({"x": X}, outputs=["y"]))["y"][1] == -1
        if not child:
            os._exit(0)
        say("parent")

    run(main)


if __name__ == "__main__":
    LOOP, ENDING, *WORKS = sys.argv[1:]
    TIMEOUT = 0.5 if ENDING == "ctrl_c_twice" else None
    globals()[ENDING]()
