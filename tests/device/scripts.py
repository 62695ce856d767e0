"""One op, written in C, in C++ and in Python, that does whatever script a request gives it.

A script is a list of the steps below. The op gets its address, and answers with eight cells that
start at zero. A `key` is a string, None, or MAIN for the run's main stream.
"""

import ctypes
import functools
import threading
import time
from copy import copy
from pathlib import Path

import numpy as np

import opstage
from tests.support import model_of, until

LANGUAGES = ("c", "c++", "python")
MAIN = -1
CELLS = 8
_END, _ID, _LAUNCH, _BACKGROUND, _JOIN, _RECORD, _WAIT, _PARALLEL, _WORKSPACE, _RECALL = range(10)
_PERSISTENT, _BUMP, _UNTIL_CANCELLED, _FAIL, _RAISE, _HOLD, _READ, _SLEEP = range(10, 18)
_MALLOCS, _LOCATE, _RELEASE = range(18, 21)

_kept = []
"""Whatever an op has the address of. Background work may read it after its test has failed."""


class Flag:
    """A counter that the test and the op share."""

    def __init__(self):
        self._cell = ctypes.c_int64()
        self.address = _keep(self._cell)

    @property
    def value(self):
        return self._cell.value

    def set(self):
        self._cell.value = 1

    async def reached(self, count=1):
        await until(lambda: self.value >= count)


def stream_id(key, cell=0):
    """Answer with the stream's id, or 0 if there is no stream."""
    return _ID, _text(key), cell


def launch(key, *steps):
    return _LAUNCH, _text(key), _address(steps)


def background(key, *steps):
    return _BACKGROUND, _text(key), _address(steps)


def join(key=None):
    return _JOIN, _text(key), 0


def record(key):
    return _RECORD, _text(key), 0


def wait(key):
    """Make this stream wait for the event that was recorded last."""
    return _WAIT, _text(key), 0


def parallel(count, *steps):
    return _PARALLEL, count, _address(steps)


def workspace(size, mark=0):
    """Fill this many bytes of workspace, and leave the mark there and in an argument block."""
    return _WORKSPACE, size, mark


def recall(flag):
    """Add both copies of the mark to the flag."""
    return _RECALL, flag.address, 0


def persistent(size=8):
    return _PERSISTENT, size, 0


def release():
    return _RELEASE, 0, 0


def bump(flag):
    """Count in the op's instance and in its persistent memory, and show the latter in the flag."""
    return _BUMP, flag.address, 0


def until_cancelled():
    return _UNTIL_CANCELLED, 0, 0


def fail(message):
    """Return an error in C, and throw in the others."""
    return _FAIL, _text(message), 0


def signal(flag):
    return _RAISE, flag.address, 0


def hold(flag, count=1):
    """Block until the flag reaches the count. Fails after 20 s."""
    return _HOLD, flag.address, count


def read(flag, cell=0):
    return _READ, flag.address, cell


def linger(milliseconds=30):
    """Give whatever should wait for this work the time to overtake it, if it does not."""
    return _SLEEP, milliseconds, 0


def mallocs(cell):
    """Answer with this thread's count of calls to malloc, which a preloaded library must keep."""
    return _MALLOCS, 0, cell


def locate(flag):
    """In C alone: put the address of the persistent memory in the flag."""
    return _LOCATE, flag.address, 0


def script(*steps):
    """The inputs that have the op do these steps."""
    return {"x": np.array([_address(steps)])}


async def play(model, *steps):
    return (await model.run(script(*steps)))["y"].tolist()


def graph(destroyed=None):
    """A model of one Script node, whose instance raises the flag as it is destroyed."""
    address = (destroyed or Flag()).address
    return model_of(
        f"g (int64[n] x) => (int64[m] y) {{ [player] y = demo.Script <destroyed={address}> (x) }}"
    )


@functools.cache
def ops(language, *flags):
    """demo::Script, which is thread-safe, and demo::Other, the same op but not."""
    if language == "python":
        return [Script, Other]
    source = Path(__file__).with_name("script_op.c" if language == "c" else "script_op.cpp")
    return [opstage.build_ops(source, flags)]


async def load(runtime, language="c", destroyed=None, **options):
    return await runtime.load(graph(destroyed), ops=ops(language), **options)


def _keep(cell):
    _kept.append(cell)
    return ctypes.addressof(cell)


def _text(text):
    return _keep(ctypes.create_string_buffer(text.encode())) if isinstance(text, str) else text or 0


def _address(steps):
    numbers = [number for step in (*steps, (_END, 0, 0)) for number in step]
    return _keep((ctypes.c_int64 * len(numbers))(*numbers))


_adding = threading.RLock()


def _at(address):
    return ctypes.c_int64.from_address(address)


def _add(address, count):
    with _adding:
        _at(address).value += count


class _Frame:
    """What a script has at hand. Launched work gets a copy."""

    def __init__(self, op, ctx):
        self.op, self.ctx = op, ctx
        self.out = ctx.output(0, CELLS)
        self.out[...] = 0

    def stream(self, key):
        if key == MAIN:
            return self.ctx.stream()
        return self.ctx.attached_stream(ctypes.string_at(key).decode() if key else None)

    def play(self, address):
        while (step := (ctypes.c_int64 * 3).from_address(address))[0] != _END:
            self.step(*step)
            address += ctypes.sizeof(step)

    def step(self, code, a, b):
        ctx = self.ctx
        if code == _ID:
            self.out[b] = stream.id() if (stream := self.stream(a)) else 0
        elif code in (_LAUNCH, _BACKGROUND):
            start = ctx.launch if code == _LAUNCH else ctx.launch_background
            start(self.stream(a), functools.partial(copy(self).play, b))
        elif code == _JOIN:
            ctx.join(self.stream(a))
        elif code == _RECORD:
            self.event = ctx.record(self.stream(a))
        elif code == _WAIT:
            ctx.wait(self.stream(a), self.event)
        elif code == _PARALLEL:
            ctx.parallel_for(a, lambda _: copy(self).play(b))
        elif code == _WORKSPACE:
            self.workspace = ctx.workspace(a // 8, np.int64)
            self.workspace[...] = b
        elif code == _RECALL:
            _add(a, 2 * int(self.workspace[0]))  # Python ops have no argument blocks.
        elif code == _PERSISTENT:
            self.persistent = ctx.persistent("state", a // 8, np.int64)
        elif code == _RELEASE:
            ctx.release_persistent("state")
        elif code == _BUMP:
            self.persistent[0] += 1
            _at(a).value = self.persistent[0]
        elif code == _UNTIL_CANCELLED:
            while not ctx.cancelled():
                time.sleep(0.001)
        elif code == _FAIL:
            raise RuntimeError(ctypes.string_at(a).decode())
        elif code == _RAISE:
            _add(a, 1)
        elif code == _HOLD:
            deadline = time.monotonic() + 20
            while _at(a).value < b:
                assert time.monotonic() < deadline, "the flag was never raised"
                time.sleep(0.001)
        elif code == _READ:
            self.out[b] = _at(a).value
        elif code == _SLEEP:
            time.sleep(a / 1000)


@opstage.op("demo", "Script", "int64 -> int64", thread_safe=True)
class Script:
    def __init__(self, attrs):
        self.destroyed = attrs["destroyed"]

    def __del__(self):
        _add(self.destroyed, 1)

    def execute(self, ctx):
        _Frame(self, ctx).play(int(ctx.input(0)[0]))


@opstage.op("demo", "Other", "int64 -> int64")
class Other(Script):
    pass
