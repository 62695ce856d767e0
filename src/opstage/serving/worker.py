"""One process of `--workers`. Its supervisor sends it connections, over a channel of their own."""

import json
import os
import shutil
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec

from opstage.cli.serve import start_log
from opstage.errors import OpstageError
from opstage.serving.peers import Peers
from opstage.serving.roster import Roster
from opstage.serving.server import BACKLOG, Adopt, Server, Settings, run_loop
from opstage.text import readable

# A message's first byte. The end of the channel tells a worker to drain.
CONNECTION, OPEN = b"c", b"o"
LOADED, FAILED, LEAVING = b"l", b"f", b"x"
LONGEST_MESSAGE = 4096
STOP_AT_ONCE = signal.SIGUSR1


class Orders(msgspec.Struct):
    settings: Settings
    folder: str
    """Where the workers meet."""
    index: int
    channel: int
    supervisor: int
    replaces: bool


def main() -> None:
    orders = msgspec.convert(json.loads(sys.argv[1]), Orders)
    start_log(f"worker {orders.index}: ")
    with socket.socket(fileno=orders.channel) as channel:
        channel.set_inheritable(False)
        channel.setblocking(False)
        try:
            run_loop(partial(_serve, orders, channel))
        except (OpstageError, OSError, ValueError) as error:
            _tell(channel, FAILED + readable(str(error)).encode())
            sys.exit(1)
        finally:
            if os.getppid() != orders.supervisor:  # It was killed, and cannot tidy up.
                shutil.rmtree(orders.folder, ignore_errors=True)


async def _serve(orders: Orders, channel: socket.socket) -> None:
    async def control(adopt: Adopt) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_on, signals)
            await _receive(channel, adopt, opened)
            server.stop()

    async def stop_on(signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            if number == STOP_AT_ONCE:
                server.stop(at_once=True)
            _tell(channel, LEAVING)

    async def loaded(count: int) -> None:
        _tell(channel, LOADED + b"%d" % count)
        await opened.wait()

    server, opened = Server(orders.settings), anyio.Event()
    roster = Roster(folder := Path(orders.folder), orders.replaces and not orders.settings.watch)
    server.app.peers = peers = Peers(folder, orders.index, orders.settings.workers, roster)
    with suppress(FileNotFoundError):
        os.unlink(address := peers.address(orders.index))
    with (
        socket.create_server(address, family=socket.AF_UNIX, backlog=BACKLOG) as listener,
        anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, STOP_AT_ONCE) as signals,
    ):
        await server.run(listener, control, loaded)


async def _receive(channel: socket.socket, adopt: Adopt, opened: anyio.Event) -> None:
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        except BlockingIOError:
            await anyio.wait_readable(channel)
            continue
        except ConnectionResetError:
            return
        if not message:
            return
        if message == OPEN:
            opened.set()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            with suppress(OSError):  # The client has gone already.
                await adopt(socket.socket(fileno=descriptor))


def _tell(channel: socket.socket, message: bytes) -> None:
    with suppress(OSError):  # The supervisor has died.
        channel.send(message[:LONGEST_MESSAGE])
