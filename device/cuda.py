"""Open a GPU and ONNX Runtime's provider for it, or say what is missing. Everything here blocks."""

import ctypes
import runpy
import sys
from functools import partial
from pathlib import Path

from onnx import parser

from opstage import _core
from opstage.device.ort.sessions import CUDA_PROVIDER, SessionMaker, engine_library
from opstage.device.values.gpu_tensors import GpuStream
from opstage.errors import LoadError
from opstage.options import SessionOptions

_INSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu; pip install 'onnxruntime-gpu[cuda,cudnn]'"
_WHEEL_LIBRARIES = (
    "libcudart.so.{major}",
    "libcublasLt.so.{major}",
    "libcublas.so.{major}",
    "libnvrtc.so.{major}",
    "libcurand.so.*",
    "libcufft.so.*",
    "libcudnn.so.*",
)
_CUDNN_NAMES = ("libcudnn.so.9", "libcudnn.so")
"""Those that the provider tries. It starts without one, and then fails the nodes that need it."""
_TRIAL = '<ir_version: 8, opset_import: ["": 16]> g (float[1] x) => (float[1] y) { y = Neg(x) }'


def open_gpu(ordinal: int) -> _core.Backend:
    try:
        return _core.CudaBackend(ordinal)
    except _core.Error as error:
        raise LoadError(f"cannot open device 'cuda:{ordinal}': {error}") from None


def start_provider(environment: _core.Environment, backend: _core.Backend, ordinal: int) -> None:
    """Try it on a tiny model, since ONNX Runtime lists a provider whether or not it can load it."""
    subject = f"cannot open device 'cuda:{ordinal}'"
    if CUDA_PROVIDER not in environment.providers():
        raise LoadError(f"{subject}: this ONNX Runtime has no CUDA provider; run: {_INSTALL}")
    _preload_wheels()
    try:
        environment.serve_memory(ordinal)
        # With no context current, the provider would make one on GPU 0, and leave one current.
        backend.call_in_context(partial(_try_session, environment, backend, ordinal))
    except _core.Error as error:
        raise LoadError(
            f"{subject}: ONNX Runtime's CUDA provider cannot start: {str(error).strip()}; if a "
            f"library is missing, run: {_INSTALL}"
        ) from None
    if not any(map(_opens, _CUDNN_NAMES)):
        raise LoadError(f"{subject}: cuDNN ({_CUDNN_NAMES[0]}) cannot be opened; run: {_INSTALL}")


def _try_session(environment: _core.Environment, backend: _core.Backend, ordinal: int) -> None:
    default_stream = GpuStream(backend, ordinal, 1)  # CU_STREAM_LEGACY
    maker = SessionMaker(environment, 1, SessionOptions(), False, (), (), default_stream)
    sessions: list[_core.Session] = []
    maker.make(parser.parse_model(_TRIAL).SerializeToString(), sessions)
    sessions.pop().close()


def _opens(library: str | Path) -> bool:
    try:
        ctypes.CDLL(str(library))
    except OSError:
        return False
    return True


def _preload_wheels() -> None:
    """The provider has no RUNPATH, so it finds NVIDIA's wheels only if they are open already."""
    build = runpy.run_path(str(engine_library().with_name("build_and_package_info.py")))
    major = build.get("cuda_version", "*").partition(".")[0]
    for name in _WHEEL_LIBRARIES:
        pattern = f"nvidia/*/lib/{name.format(major=major)}"
        for path in (path for folder in sys.path for path in Path(folder).glob(pattern)):
            _opens(path)  # If the provider needs it, its own error names it.
