"""Descriptors that a forked child must not share."""

import io
import os
import socket
import weakref
from contextlib import suppress

_private: weakref.WeakSet[io.FileIO | socket.socket] = weakref.WeakSet()


def keep_from_forks(file: io.FileIO | socket.socket) -> None:
    """A child gets a stand-in, so it cannot hold this open, or take it off its parent's epoll."""
    _private.add(file)


def _replace_all() -> None:
    for file in _private:
        with suppress(ValueError, OSError), open(os.devnull, "rb") as stand_in:  # It is closed.
            os.dup2(stand_in.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_replace_all)
