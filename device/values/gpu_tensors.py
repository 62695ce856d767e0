"""Borrow a caller's tensors where they are, on the GPU, through DLPack."""

import sys
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from opstage import _core
from opstage.device.values.arrays import MisfitError
from opstage.errors import DeviceLostError
from opstage.values import TYPE_NAMES, ValueInfo

_DLPACK_CUDA = 2
_ALIGNMENT = 16
"""Kernels load that many bytes at once, and one misaligned load ruins the context."""


def on_a_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


class GpuStream(NamedTuple):
    """Where a model runs: a GPU, and its executor's main stream."""

    backend: _core.Backend
    ordinal: int
    handle: int

    def borrow(self, value: Any, info: ValueInfo) -> _core.GpuTensor:
        """The tensor's own library has this stream wait for whatever still works on it."""
        kind = type(value).__name__
        if (ordinal := value.__dlpack_device__()[1]) != self.ordinal:
            raise MisfitError(f"a {kind} on cuda:{ordinal}; move it to cuda:{self.ordinal}")
        try:
            capsule = self.backend.call_in_context(partial(self._export, value))
            tensor = _core.GpuTensor(capsule, value)
        except Exception as error:  # Each library refuses with its own class.
            with suppress(_core.Error):
                self.backend.probe(self.handle)
            if self.backend.gone():
                raise DeviceLostError(self.why_lost) from error
            raise MisfitError(f"a {kind} that cannot be read: {error}") from error
        if (element := TYPE_NAMES.get(tensor.type)) != info.element:
            raise MisfitError(f"{element or 'a type that ONNX lacks'}; convert it on the GPU")
        if not tensor.contiguous or tensor.address % _ALIGNMENT:
            raise MisfitError(f"a {kind} that is not contiguous and aligned; pass a copy that is")
        return tensor

    @property
    def why_lost(self) -> str:
        return f"the device is gone: cuda:{self.ordinal} has failed; only a new process can use it"

    def _export(self, value: Any) -> object:
        """Libraries order their work on the current GPU. PyTorch keeps its own note of which."""
        torch = sys.modules.get("torch")
        with torch.cuda.device(self.ordinal) if torch and torch.is_tensor(value) else nullcontext():
            return value.__dlpack__(stream=self.handle)
