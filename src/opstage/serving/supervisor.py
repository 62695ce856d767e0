"""`--workers`: one process that accepts connections, deals them to workers and replaces the dead.

Workers that each accepted for themselves would share connections unevenly, and one that is loading
or has died would still get its share.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

import anyio
import anyio.lowlevel
import msgspec
from anyio.abc import Process

from opstage.device.cpus import usable_cpus
from opstage.errors import LoadError
from opstage.serving import worker
from opstage.serving.refusals import log
from opstage.serving.server import Announce, Settings, backlog_of, listen, run_loop, url_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
"""Seconds before the next try, when a replacement itself fails to start."""
_SHUTDOWN = 35.0
"""Seconds that a worker gets after its drain. Its runtime waits 30 for work that will not stop."""
_BUSY_PAUSE = 0.01
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from opstage.serving.worker import main; main()"


@dataclass(eq=False)
class _Worker:
    process: Process
    channel: socket.socket
    ready: bool = False

    def tell(self, message: bytes, *descriptors: int) -> bool:
        """False if it has gone, has been dismissed or is too far behind."""
        try:
            socket.send_fds(self.channel, [message], descriptors)
        except OSError:
            return False
        return True

    async def open(self) -> None:
        """It polls, since uvloop refuses a second watcher for a socket whose peer has died."""
        while True:
            try:
                self.channel.send(worker.OPEN)
            except BlockingIOError:
                await anyio.sleep(_BUSY_PAUSE)
                continue
            except OSError:  # It has gone.
                pass
            return

    def dismiss(self) -> None:
        """It drains once it has read all that it was sent. So it does if this process dies."""
        self.channel.shutdown(socket.SHUT_WR)


def serve(settings: Settings, announce: Announce) -> None:
    threads = settings.threads or max(1, usable_cpus() // settings.workers)
    settings = msgspec.structs.replace(settings, threads=threads)
    with listen(settings) as listener, tempfile.TemporaryDirectory(prefix="opstage-") as folder:
        run_loop(lambda: _Supervisor(settings, listener, folder, announce).run())


class _Supervisor:
    def __init__(
        self, settings: Settings, listener: socket.socket, folder: str, announce: Announce
    ) -> None:
        self._settings, self._listener, self._folder = settings, listener, folder
        self._url, self._announce = url_of(listener), announce
        self._workers: deque[_Worker] = deque()
        """The next to get a connection is first."""
        self._started = False
        self._failure: str | None = None
        self._stopping = anyio.Event()

    async def run(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with anyio.create_task_group() as services:
                services.start_soon(self._stop_on, signals)
                async with anyio.create_task_group() as keepers:
                    for index in range(self._settings.workers):
                        keepers.start_soon(self._keep, index)
                    async with anyio.create_task_group() as door:
                        door.start_soon(self._accept)
                        await self._stopping.wait()
                        door.cancel_scope.cancel()
                    late = backlog_of(self._listener)
                    self._listener.close()
                    for accepted in late:
                        with accepted:
                            self._deal(accepted)
                    for each in self._workers:
                        each.dismiss()
                    grace = self._settings.drain_timeout + _SHUTDOWN
                    keepers.cancel_scope.deadline = anyio.current_time() + grace
                services.cancel_scope.cancel()
        if self._failure:
            raise LoadError(self._failure)

    async def _stop_on(self, signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        self._stopping.set()
        async for _ in signals:
            for each in self._workers:
                with suppress(ProcessLookupError):
                    each.process.send_signal(worker.STOP_AT_ONCE)

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                accepted, _ = self._listener.accept()
            except BlockingIOError:
                await anyio.wait_readable(self._listener)
            except OSError:  # The client has gone already, or the system is short of something.
                await anyio.sleep(_BUSY_PAUSE)
            else:
                with accepted:
                    while not self._deal(accepted):
                        await anyio.sleep(_BUSY_PAUSE)
                await anyio.lowlevel.checkpoint()

    def _deal(self, accepted: socket.socket) -> bool:
        """A worker that is still loading gets connections only while none is ready."""
        choosy = self._started and any(each.ready for each in self._workers)
        for _ in range(len(self._workers)):
            self._workers.rotate(-1)
            each = self._workers[-1]
            if (each.ready or not choosy) and each.tell(worker.CONNECTION, accepted.fileno()):
                return True
        return False

    async def _keep(self, index: int) -> None:
        pause = 0.0
        while not self._stopping.is_set():
            try:
                served, ending = await self._run_worker(index)
            except OSError as error:
                served, ending = False, f"worker {index} could not start: {error.strerror}"
            if self._stopping.is_set():
                return
            if not self._started:
                self._failure = ending
                return self._stopping.set()
            pause = 0 if served else min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            log.error("%s; starting another%s", ending, f" in {pause:g} s" if pause else "")
            with anyio.move_on_after(pause):
                await self._stopping.wait()

    async def _run_worker(self, index: int) -> tuple[bool, str]:
        """Whether it was ever ready, and why it ended."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                orders = worker.Orders(
                    self._settings, self._folder, index, theirs.fileno(), os.getpid(), self._started
                )
                text = json.dumps(msgspec.to_builtins(orders))  # A path may not be UTF-8.
                process = await anyio.open_process(
                    [sys.executable, "-P", "-c", _BOOT, text, *sys.path],
                    stdin=subprocess.DEVNULL,
                    stdout=None,
                    stderr=None,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # So that Ctrl-C reaches it once, through this one.
                )
            ours.setblocking(False)
            self._workers.append(each := _Worker(process, ours))
            try:
                if self._stopping.is_set():
                    each.dismiss()
                served, failure = await self._listen_to(each)
                status = await process.wait()
            finally:
                self._workers.remove(each)
                await anyio.aclose_forcefully(process)
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return served, failure or f"worker {index} (process {process.pid}) ended: {how}"

    async def _listen_to(self, each: _Worker) -> tuple[bool, str]:
        served, failure = False, ""
        while True:
            await anyio.wait_readable(each.channel)
            try:
                message = each.channel.recv(worker.LONGEST_MESSAGE)
            except ConnectionResetError:  # It left messages unread. Its own are still to come.
                continue
            kind, text = message[:1], message[1:].decode(errors="replace")
            each.ready = kind == worker.LOADED
            if kind == worker.LOADED:
                served = True
                await self._open(each, int(text))
            elif kind == worker.FAILED:
                failure = text
            else:
                each.dismiss()
            if not message:
                return served, failure

    async def _open(self, loaded: _Worker, models: int) -> None:
        """At the start they all become ready together, or the first would get every client."""
        if self._started:
            await loaded.open()
        elif sum(each.ready for each in self._workers) == self._settings.workers:
            self._started = True
            for each in list(self._workers):
                await each.open()
            self._announce(self._url, models)
