"""The back end that a device's name stands for."""

import re

from opstage import _core
from opstage.device.cuda import open_gpu, start_provider

_NAME = re.compile(r"cpu|cuda(?::([0-9]{1,4}))?")


def check_device(device: object) -> None:
    if not isinstance(device, str | _core.Backend):
        raise TypeError(f"device must be a name such as 'cpu' or 'cuda:0', got {device!r}")
    if isinstance(device, str) and not _NAME.fullmatch(device):
        raise ValueError(f"there is no device {device!r}; use 'cpu', or a name such as 'cuda:0'")


def open_backend(device: str | _core.Backend, environment: _core.Environment) -> _core.Backend:
    """Blocks."""
    if device == "cpu":
        return _core.CpuBackend()
    backend = open_gpu(int(device.partition(":")[2] or 0)) if isinstance(device, str) else device
    if backend.ordinal is not None:
        start_provider(environment, backend, backend.ordinal)
    return backend
