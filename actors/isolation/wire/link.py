"""One end of the socket between a host and its worker. It never blocks the loop.

The socket keeps message boundaries, so a frame arrives whole, with its segment, or not at all.
"""

import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from opstage.actors.base.supervisor import Supervisor
from opstage.actors.base.tasks import Tasks
from opstage.actors.isolation.wire.forks import keep_from_forks
from opstage.actors.isolation.wire.protocol import Frame, Spilled
from opstage.actors.isolation.wire.segments import MAP_FROM, Blocks, Segment, Spares, give_back

MAX_FRAME = 64 << 10
_BURST = 64
"""The most frames to read before the loop gets a turn."""

_DESCRIPTOR = struct.Struct("i")
_ROOM = socket.CMSG_LEN(_DESCRIPTOR.size)
_READING, _WRITING = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL)
_LOST = int(socket.MSG_CTRUNC)
_NO_SEGMENT = Segment(None)

_encode = msgspec.msgpack.Encoder().encode

Undelivered = Callable[[Exception], object]


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Link:
    def __init__(
        self,
        supervisor: Supervisor,
        end: socket.socket,
        frames: Any,
        receive: Callable[[Any, Segment], object],
        after_burst: Callable[[], object] = lambda: None,
    ) -> None:
        """`frames` is the union that may arrive. Whatever `receive` raises ends the link."""
        end.setblocking(False)
        keep_from_forks(end)
        self.fault: Exception | None = None
        """What was wrong with the last frame, if that is why the link has ended."""
        self._supervisor = supervisor
        self._socket = end
        self._decode = msgspec.msgpack.Decoder(frames | Spilled).decode
        self._receive = receive
        self._after_burst = after_burst
        self._buffer = memoryview(bytearray(MAX_FRAME))
        self._outbox: deque[tuple[bytes, Blocks, Undelivered | None]] = deque()
        self._posted, self._emptied = anyio.Event(), anyio.Event()
        self._ended = anyio.Event()
        self._spares = Spares()

    async def serve(self) -> None:
        """Carry frames until the other end closes, or sends one that makes no sense."""
        async with Tasks(self._supervisor) as tasks:
            tasks.start(self._supervisor.wakeup.read, self._socket.fileno(), self.read)
            tasks.start(self._write_outbox)
            await self._ended.wait()

    def send(
        self, frame: Frame, blocks: Blocks | None = None, undelivered: Undelivered | None = None
    ) -> None:
        """`undelivered` is told if the other end has gone, or the system has no room for this."""
        body, blocks = _encode(frame), blocks or Blocks()
        if len(body) > MAX_FRAME:
            blocks = blocks.copy()  # The caller may send its own again.
            body = _encode(Spilled(blocks.add(memoryview(body))))
        if not self._outbox and blocks.size < MAP_FROM:
            try:
                return self._write(body, self._spares.write(blocks) if blocks.size else None)
            except OSError:
                pass  # The outbox tries again, and reports it.
        self._outbox.append((body, blocks, undelivered))
        self._posted.set()

    async def flush(self) -> None:
        while self._outbox:
            self._emptied = anyio.Event()
            await self._emptied.wait()

    def close(self) -> None:
        """Once it is no longer served. Reports what was never sent."""
        self._spares.close()
        while self._outbox:
            if undelivered := self._outbox.popleft()[2]:
                undelivered(BrokenPipeError())

    def read(self) -> bool:
        """Handle what has arrived. Returns whether there may be more."""
        try:
            count = 0
            while count < _BURST and not self.fault and self._read_frame():
                count += 1
            return count == _BURST
        except Exception as error:
            self.fault = error
            self._ended.set()
            return False
        finally:
            self._after_burst()

    def _read_frame(self) -> bool:
        try:
            size, extra, flags, _ = self._socket.recvmsg_into([self._buffer], _ROOM, _READING)
        except BlockingIOError:
            return False
        except ConnectionResetError:  # It left frames unread. Those it sent are still to come.
            return True
        descriptor = _DESCRIPTOR.unpack(extra[0][2])[0] if extra else None
        try:
            if not size:
                self._ended.set()
                return False
            segment = Segment(descriptor, not extra) if extra or flags & _LOST else _NO_SEGMENT
            frame = self._decode(self._buffer[:size])
            if type(frame) is Spilled:
                frame = self._decode(segment.memory[frame.offset :].data)
            self._receive(frame, segment)
            if descriptor is not None:
                give_back(descriptor)
            return True
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _write(self, body: bytes, descriptor: int | None) -> None:
        """Closes the descriptor."""
        if descriptor is None:
            self._socket.send(body, _WRITING)
            return
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor)
        try:
            self._socket.sendmsg([body], [rights], _WRITING)
        except OSError:
            give_back(descriptor)
            raise
        finally:
            os.close(descriptor)

    async def _write_outbox(self) -> None:
        while True:
            await self._posted.wait()
            while self._outbox:
                await self._write_first()
            self._posted = anyio.Event()
            self._emptied.set()

    async def _write_first(self) -> None:
        body, blocks, undelivered = self._outbox[0]
        descriptor = None
        try:
            # uvloop cannot watch a socket whose other end has died. The write says what is wrong.
            with suppress(RuntimeError):
                await anyio.wait_writable(self._socket)
            if blocks.size >= MAP_FROM:
                with anyio.CancelScope(shield=True):
                    descriptor = await self._supervisor.offload(blocks.write)
            elif blocks.size:
                descriptor = self._spares.write(blocks)
            self._write(body, descriptor)
        except BlockingIOError:
            return
        except Exception as error:  # There may be no memory for the copy, or no thread.
            self._outbox.popleft()
            if undelivered:
                undelivered(error)
        else:
            self._outbox.popleft()
