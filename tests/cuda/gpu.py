"""What tests need of the GPU, which is real or simulated as the process's driver is."""

import ctypes
import functools
import gc
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opstage
from opstage.device.backends import open_backend
from opstage.device.ort.sessions import open_environment
from tests.support import X, one_op

HERE = Path(__file__).parent
SIMULATED = "OPSTAGE_SIMULATED_GPU" in os.environ
DEVICE = "cuda:1" if SIMULATED else "cuda:0"
ORDINAL = int(DEVICE[-1])


@functools.cache
def why_missing():
    """None if there is a GPU to test on."""
    environment = open_environment(1)
    try:
        open_backend(DEVICE, environment)
    except opstage.LoadError as error:
        return str(error)
    finally:
        environment.close()


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def cu(name, *arguments):
    """Call the driver. Each number is passed as 64 bits."""
    wide = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
    assert getattr(driver(), name)(*wide) == 0, name


def made_by(name, *arguments):
    result = ctypes.c_uint64()
    cu(name, ctypes.byref(result), *arguments)
    return result.value


@contextmanager
def context():
    cu("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", ORDINAL))
    try:
        yield
    finally:
        made_by("cuCtxPopCurrent_v2")


def faults():
    """The misuse that the simulator has seen since it was last asked."""
    driver().simulated_faults.restype = ctypes.c_char_p
    return driver().simulated_faults().decode().splitlines()


@contextmanager
def capacity(size):
    """For a while, the simulated GPU has only this many more bytes, whatever earlier tests left."""
    gc.collect()
    driver().simulated_capacity.restype = driver().simulated_bytes_in_use.restype = ctypes.c_size_t
    size += driver().simulated_bytes_in_use()
    before = driver().simulated_capacity(ctypes.c_size_t(size))
    try:
        yield
    finally:
        driver().simulated_capacity(ctypes.c_size_t(before))


class Counts(NamedTuple):
    streams: int
    events: int
    blocks: int
    refused: int


def counts():
    driver().simulated_counts(cells := (ctypes.c_long * 4)())
    return Counts(*cells)


@functools.cache
def ops():
    """demo::Twice."""
    if SIMULATED:
        return opstage.build_ops(HERE / "ops.cpp")
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "ops.cu")).write_text('#include "ops.cpp"\n')
        return opstage.build_ops(source, [f"-I{HERE}"])


@functools.cache
def script_op():
    return opstage.build_ops(HERE / "script_op.cpp")


def open_gpu(**options):
    return opstage.open_runtime(device=DEVICE, **options)


async def twice(runtime, how, **options):
    return await runtime.load(one_op("Twice", how=how), ops=[ops()], **options)


async def answer(model, x=X):
    (value,) = (await model.run({model.inputs[0].name: x})).values()
    return value.tolist()


def pause(stream, milliseconds):
    cu("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, milliseconds * 1000)


def ruin(stream):
    """Have a kernel that is none of opstage's write to a null address, and wait for it."""
    ctypes.CDLL(str(ops())).write_to_null(ctypes.c_void_p(stream))
    assert driver().cuStreamSynchronize(ctypes.c_void_p(stream)) != 0


class Tensor:
    """An array on the GPU that speaks DLPack. Its own stream is still filling it at first."""

    _pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def __init__(self, array, ordinal=ORDINAL, delay_ms=20):
        self.array, self.ordinal = np.array(array, order="K"), ordinal
        with context():
            self.stream = made_by("cuStreamCreate", 1)
            self.address = made_by("cuMemAlloc_v2", self.array.nbytes or 1)
            pause(self.stream, delay_ms)
            self._copy(self.address, self.array.ctypes.data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with context():
            cu("cuStreamSynchronize", self.stream)
            cu("cuStreamDestroy_v2", self.stream)
            cu("cuMemFree_v2", self.address)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream):
        with context():
            event = made_by("cuEventCreate", 2)
            cu("cuEventRecord", event, self.stream)
            cu("cuStreamWaitEvent", stream, event, 0)
            cu("cuEventDestroy_v2", event)
        capsule = self.array.__dlpack__()
        start = self._pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(start).value = self.address
        (ctypes.c_int32 * 2).from_address(start + 8)[:] = self.__dlpack_device__()
        return capsule

    def tolist(self):
        copy = np.empty_like(self.array)
        with context():
            self._copy(copy.ctypes.data, self.address)
            cu("cuStreamSynchronize", self.stream)
        return copy.tolist()

    def _copy(self, to, source):
        cu("cuMemcpyAsync", to, source, self.array.nbytes, self.stream)
