"""Every error that opstage raises. A bad argument is a plain `TypeError` or `ValueError`."""


class OpstageError(Exception):
    """The base of all of opstage's errors."""


class LoadError(OpstageError):
    """A model, library or package could not be built or loaded. Nothing of it remains."""


class LoadTimeoutError(LoadError):
    """A load passed its `timeout`."""


class UntrustedCodeError(LoadError):
    """A package carries native code that `trust=` does not allow."""


class InvalidInputError(OpstageError):
    """The caller's request does not fit the model's signature."""


class RunError(OpstageError):
    """The graph or one of its ops failed on this request."""


class OutOfMemoryError(RunError):
    """The request passed the model's `memory_limit`, or the device has no memory left."""


class DeviceLostError(RunError):
    """The GPU has failed, and serves nothing more until the process that uses it has ended."""


class WorkerDiedError(RunError):
    """An isolated model's process ended while this request was in flight."""

    def __init__(self, message: str, signal: int | None = None) -> None:
        super().__init__(message)
        self.signal = signal
        """The signal that ended the process, or None if it exited."""


class OverloadedError(OpstageError):
    """The model's queue is full and the caller chose not to wait."""


class ClosedError(OpstageError):
    """The model or runtime has stopped, or belongs to another event loop or process."""
