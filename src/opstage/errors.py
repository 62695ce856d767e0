"""Every error that opstage raises. A bad argument is a plain `TypeError` or `ValueError`."""

import errno

_SHORTAGES = errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC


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
    """The model's queue is full and the caller chose not to wait, or the system is short of threads
    or descriptors. The same call may work later."""


class ClosedError(OpstageError):
    """The model or runtime has stopped, or belongs to another event loop or process."""


def as_answer(error: Exception) -> Exception:
    """A shortage in the system as one of the errors above, and anything else as it is."""
    if isinstance(error, MemoryError):
        answer: Exception = OutOfMemoryError(f"the process is out of memory: {error}".rstrip(": "))
    elif isinstance(error, OSError) and error.errno in _SHORTAGES:
        answer = OverloadedError(f"the system refuses: {error.strerror}; try again later")
    else:
        return error
    answer.__cause__ = error
    return answer


def is_shortage(error: BaseException | None) -> bool:
    """Whether it, or anything that led to it, comes from a lack of threads, memory or files."""
    if not isinstance(error, Exception):
        return False
    short = isinstance(as_answer(error), OutOfMemoryError | OverloadedError)
    return short or is_shortage(error.__cause__ or error.__context__)
