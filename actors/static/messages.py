"""What an executor can be asked about static kernels. A change is prepared, applied and settled."""

import msgspec

from opstage.actors.base.actor import Message
from opstage.loader.static.kernels import Kernel, Rejected
from opstage.loader.static.profile import Profile


class GetProfile(Message[Profile], frozen=True):
    pass


class Prepared(msgspec.Struct, frozen=True):
    selected: list[str]
    """The path of each kernel that fits a node."""
    rejected: list[Rejected]


class PrepareKernels(Message[Prepared], frozen=True):
    """Lease those of these kernels that fit the model. Runs do not use them yet."""

    kernels: tuple[Kernel, ...]


class ApplyKernels(Message[None], frozen=True):
    """Drain the device, and use the prepared kernels in place of the current ones."""

    timeout: float | None
    """How long the drain may take. None skips it, for an executor that has had no request."""


class SettleKernels(Message[None], frozen=True):
    """Release every kernel that is not in use, prepared ones too."""


KernelMessage = GetProfile | PrepareKernels | ApplyKernels | SettleKernels
