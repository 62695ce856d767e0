"""What is refused on the way to a GPU. A process has one driver, so a test of it starts one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opstage
from tests.cuda.gpu import HERE, SIMULATED
from tests.cuda.simulator import build_driver
from tests.support import NEG

ROOT = HERE.parents[1]

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def python(environment, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    """The environment of a process that has the simulated driver, and nothing above it."""
    build_driver(folder := tmp_path_factory.mktemp("driver"))
    simulated = {"OPSTAGE_SIMULATED_GPU": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    return os.environ | simulated | {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("misuse", "fault"),
    [
        ("cu('cuMemsetD8Async', m, 0, 8, s); cu('cuMemFree_v2', m)", "use after free"),
        ("cu('cuStreamDestroy_v2', s)", "a busy stream was destroyed"),
        ("made_by('cuCtxPopCurrent_v2'); driver().cuCtxSynchronize()", "with no context"),
    ],
)
def test_the_simulator_sees_misuse(simulator, misuse, fault):
    code = f"""from tests.cuda.gpu import *
with context():
    s, m = made_by('cuStreamCreate', 1), made_by('cuMemAlloc_v2', 8)
    libc, go = ctypes.CDLL(None), (ctypes.c_int64 * 8)()
    libc.sem_init(go, 0, 0)
    cu('cuLaunchHostFunc', s, libc.sem_wait, go)
    {misuse}
    libc.sem_post(go)
    cu('cuCtxPushCurrent_v2', ORDINAL + 1); cu('cuCtxSynchronize')
print(*faults())"""
    assert fault in python(simulator, "-c", code)


def complaint(environment, device):
    code = f"""import anyio, opstage
async def main():
    try:
        async with opstage.open_runtime(device={device!r}): print("it opened")
    except opstage.LoadError as error: print(error)
anyio.run(main)"""
    return python(environment, "-c", code)


def test_a_missing_driver_is_named(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("It hides a real one, and cannot be opened.")
    said = complaint(os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, "cuda")
    assert re.search("'cuda:0': there is no NVIDIA driver .*install", said)


@pytest.mark.parametrize(
    ("changes", "device", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "cuda:0", "no such GPU: the NVIDIA driver sees 0"),
        ({}, "cuda:2", "no such GPU: the NVIDIA driver sees 2"),
        ({}, "cuda:0", "provider.*onnxruntime-gpu"),
    ],
)
def test_a_missing_gpu_or_provider_is_named(simulator, changes, device, expected):
    assert re.search(expected, complaint(simulator | changes, device))


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="a real library may be installed in many places")
@pytest.mark.parametrize("library", ["libcublas.so", "libcudnn.so"])
def test_a_missing_library_is_named_when_the_runtime_opens(tmp_path, library):
    (mock,) = Path(os.environ["LD_LIBRARY_PATH"]).glob(f"{library}*")
    for name in library, mock.name:
        (tmp_path / name).write_text("It hides a real one, and cannot be opened.")
    said = complaint(os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{mock.parent}"}, "cuda:0")
    assert re.search(f"{mock.name}.*pip install", said, re.S)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:x", "CUDA:0", "cuda:0\n"])
async def test_a_name_that_is_no_devices_is_refused(name):
    with pytest.raises(ValueError, match="there is no device"):
        async with opstage.open_runtime(device=name):
            pass


@pytest.mark.parametrize(
    ("key", "why"),
    [
        ("user_compute_stream", "opstage sets"),
        ("gpu_mem_limit", "memory_limit="),
        ("gpu_external_alloc", "PluggableAllocator"),
        ("enable_cuda_graph", "same addresses"),
    ],
)
def test_a_provider_option_that_cannot_hold_is_refused_by_name(key, why):
    with pytest.raises(ValueError, match=why) as raised:
        opstage.SessionOptions(providers=[("CUDAExecutionProvider", {key: 1})])
    assert key in str(raised.value)


def test_other_provider_options_are_passed_on():
    given = {"enable_cuda_graph": False, "use_tf32": 0}
    options = opstage.SessionOptions(providers=[("CUDAExecutionProvider", given)])
    assert options.providers[0][1] == {"enable_cuda_graph": "0", "use_tf32": "0"}


async def test_the_cuda_provider_is_refused_on_the_cpu():
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match="device='cuda:0'"):
            await runtime.load(
                NEG, session=opstage.SessionOptions(providers=["CUDAExecutionProvider"])
            )


@needs_nvcc
def test_our_declarations_agree_with_the_toolkits_header(tmp_path):
    command = ["nvcc", "-std=c++20", "-c", f"-I{ROOT}/native/src", HERE / "declarations.cpp"]
    subprocess.run(command, cwd=tmp_path, check=True)


@needs_nvcc
@pytest.mark.slow
def test_the_example_and_the_tests_own_kernels_compile():
    python(os.environ, "-c", "from tests.cuda import gpu; gpu.ops()")
    assert "CPU: right" in python(os.environ, "examples/cuda_streams/main.py", "--device=cpu")
