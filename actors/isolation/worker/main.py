"""Inside a worker: a loader, a device and one executor, whose messages come over the link."""

import importlib
import os
import pickle
import socket
import sys
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any

import anyio
import msgspec
import numpy as np
from msgspec.structs import replace

from opstage.actors.base.actor import Actor, Message, Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.device import AskDevice, Services, StopTrace, start_services
from opstage.actors.events import Event, EventBus, LibraryEvent, ModelQuarantined, ModelUnloaded
from opstage.actors.executor.local import LocalExecutor
from opstage.actors.executor.messages import GetStats, Run
from opstage.actors.isolation.wire import protocol
from opstage.actors.isolation.wire.failures import describe
from opstage.actors.isolation.wire.link import Link
from opstage.actors.isolation.wire.logs import Record, forward
from opstage.actors.isolation.wire.protocol import Orders
from opstage.actors.isolation.wire.segments import Blocks, Segment
from opstage.actors.isolation.wire.tagged import pack, unpack
from opstage.actors.records import TimedReply, Timing
from opstage.device.traces import Track
from opstage.errors import ClosedError, LoadError, OverloadedError, RunError, is_shortage
from opstage.loader.ops.kept_modules import KeptModules
from opstage.loader.store.blobs import open_checked
from opstage.loader.store.cache import Cache
from opstage.loader.store.store import Store

FIGURES_EVERY = 0.25


def work(end: int, orders: int, scratch: str) -> None:
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            with suppress(OSError):  # The listing's own.
                os.set_inheritable(int(name), False)
    path = Path(f"/proc/self/fd/{orders}")
    anyio.run(_work, socket.socket(fileno=end), path, scratch)


async def _work(end: socket.socket, path: Path, scratch: str) -> None:
    orders: Orders = pickle.loads(path.read_bytes())
    with end:
        async with Supervisor(orders.shutdown_timeout) as supervisor:
            worker = Worker(supervisor, end)
            try:
                await worker.load(orders, scratch)
            except Exception as error:
                worker.link.send(protocol.LoadFailed(describe(error), is_shortage(error)))
            else:
                del orders
                await worker.serve()
            await worker.link.flush()


class Worker:
    _services: Services
    _executor: LocalExecutor

    def __init__(self, supervisor: Supervisor, end: socket.socket) -> None:
        self.link = Link(supervisor, end, protocol.ToWorker, self._receive, self._poll)
        self._supervisor = supervisor
        self._asked: dict[int, Reply[Any]] = {}
        self._polled: list[Reply[Any]] = []
        self._reporting = False
        supervisor.events = _Events(self.link)
        supervisor.spawn(self._listen)

    async def load(self, orders: Orders, scratch: str) -> None:
        supervisor = self._supervisor
        forward(orders.log_levels, f"worker of {orders.spec.name}", self._log)
        sys.meta_path.insert(0, KeptModules(orders.spec.modules))
        classes = tuple(_import_op(*name) for name in orders.python_ops)
        options = orders.spec.options.updated("load", {"ops": classes})
        spec = replace(orders.spec, options=options)
        # Another name for one of the cache's files may have been damaged since the host read it.
        for path in map(str, (spec.source.data or {}).values()):
            if not open_checked(Path(path)):
                raise LoadError(f"the stored copy of model {spec.name!r} is missing or damaged")
        store = Store(Cache.from_environment(), scratch, orders.store)
        self._services = await start_services(supervisor, orders.device, store)
        self._executor = LocalExecutor(self._services, spec)
        os.mkdir(scratch, 0o700)
        try:
            await supervisor.start(self._executor)
        finally:
            with suppress(OSError):
                os.rmdir(scratch)

    async def serve(self) -> None:
        self.link.send(protocol.Loaded(self._executor.signature))
        await self._executor.stopped.wait()
        self.link.send(protocol.Traced(self._titled(await self._services.device.ask(StopTrace()))))
        await self._supervisor.stop(self._services.device)
        await self._supervisor.stop(self._services.loader)
        self.link.send(protocol.Finished())

    async def _listen(self) -> None:
        await self.link.serve()
        if self.link.fault:
            sys.excepthook(type(self.link.fault), self.link.fault, self.link.fault.__traceback__)
        os._exit(1)

    def _log(self, record: Record) -> None:
        """Any thread may call this."""
        self._supervisor.wakeup.post(partial(self.link.send, protocol.Logged(record)))

    def _receive(self, frame: protocol.ToWorker, segment: Segment) -> None:
        match frame:
            case protocol.Infer():
                self._infer(frame, segment)
            case protocol.Ask():
                self._ask(frame)
            case protocol.Cancel():
                if reply := self._asked.pop(frame.number, None):
                    reply.wake = None
                    reply.abandon()
            case protocol.Stop():
                self._supervisor.begin_stop(self._executor, frame.reason)

    def _infer(self, frame: protocol.Infer, segment: Segment) -> None:
        try:
            inputs = {name: unpack(value, segment) for name, value in frame.inputs.items()}
            into = None
            if shapes := frame.into:
                wanted = (info for info in self._executor.signature.outputs if info.name in shapes)
                into = {info.name: np.empty(shapes[info.name], info.dtype) for info in wanted}
        except (OSError, MemoryError) as error:
            return self._cannot("take its inputs", frame.number, error)
        run = Run(inputs, frame.outputs, into, True, frame.priority, frame.step)
        number, reply = frame.number, self._executor.own_reply()
        reply.wake = partial(self._inferred, number, reply)
        reply.will_poll, reply.deadline = True, frame.deadline
        if frame.timed:
            timing = Timing(lambda ran, _: self.link.send(protocol.Timed(number, ran)))
            TimedReply.make_of(reply, timing)
        self._executor.deliver(run, reply)
        if not reply.done:
            self._asked[frame.number] = reply
            if reply.poll is not None:
                self._polled.append(reply)

    def _poll(self) -> None:
        while self._polled:
            reply = self._polled.pop()
            if not reply.done and reply.poll is not None:
                reply.poll(False)

    def _inferred(self, number: int, reply: Reply[Any]) -> None:
        self._asked.pop(number, None)
        undelivered = partial(self._cannot, "send its outputs", number)
        if reply.error is not None:
            self.link.send(protocol.Failed(number, describe(reply.error)), None, undelivered)
            reply.wake = None
        else:
            blocks = Blocks()
            try:
                outputs = {name: pack(value, blocks) for name, value in reply.result().items()}
                self.link.send(protocol.Inferred(number, outputs), blocks, undelivered)
            except Exception as error:
                undelivered(error)
        if not self._reporting:
            self._reporting = True
            self._supervisor.spawn(self._report)

    def _ask(self, frame: protocol.Ask) -> None:
        actor: Actor = self._executor
        message: Message[Any] = frame.message
        if isinstance(message, AskDevice):
            actor, message = self._services.device, message.message
        reply: Reply[Any] = actor.send(message, partial(self._answered, frame.number, message))
        if not reply.done:
            self._asked[frame.number] = reply

    def _answered(self, number: int, message: object, reply: Reply[Any]) -> None:
        self._asked.pop(number, None)
        if reply.error is not None:
            return self.link.send(protocol.Failed(number, describe(reply.error)))
        undelivered = partial(self._cannot, "send its answer", number)
        try:
            value = (
                self._titled(reply.result()) if isinstance(message, StopTrace) else reply.result()
            )
            encoded = msgspec.Raw(msgspec.msgpack.encode(value))
            self.link.send(protocol.Answered(number, encoded), None, undelivered)
        except Exception as error:
            undelivered(error)

    def _cannot(self, what: str, number: int, error: Exception) -> None:
        kind = OverloadedError if is_shortage(error) else RunError
        failure = kind(f"the worker of {self._executor.label} cannot {what}: {error!r:.500}")
        self.link.send(protocol.Failed(number, describe(failure)))

    async def _report(self) -> None:
        await anyio.sleep(FIGURES_EVERY)
        self._reporting = False
        with suppress(ClosedError):
            self.link.send(protocol.Figures(await self._executor.ask(GetStats())))

    def _titled(self, tracks: list[Track]) -> list[Track]:
        return [replace(track, title=f"worker of {self._executor.spec.name}") for track in tracks]


class _Events(EventBus):
    def __init__(self, link: Link) -> None:
        super().__init__(lambda: None)  # It has no readers.
        self._link = link

    def emit(self, event: Event) -> None:
        # The host reports the model's end itself, and its library events are of its own leases.
        if not isinstance(event, ModelUnloaded | ModelQuarantined | LibraryEvent):
            self._link.send(protocol.Happened(event))


def _import_op(module: str, name: str) -> type:
    try:
        found: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise LoadError(
            f"with isolate=True a Python op must be importable by name, and a new process cannot "
            f"import {module}.{name}: {error!r}; put its module on sys.path"
        ) from error
    return found  # type: ignore[no-any-return]
