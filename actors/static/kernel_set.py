"""One executor's static kernels: those in use, and those that are leased and ready to be."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio

from opstage import _core
from opstage.actors.base.actor import Actor, Reply
from opstage.actors.device import Services, WhenIdle
from opstage.actors.loader import AcquireLibrary, Lease, ReleaseLease
from opstage.actors.static.messages import Prepared
from opstage.errors import ClosedError, LoadError
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.ops.registry import BoundNode
from opstage.loader.static.kernels import Kernel, Match, find_op, match, reject


@dataclass(eq=False)
class _Choice:
    leases: list[Lease] = field(default_factory=list)
    ops: list[tuple[Match, _core.Op]] = field(default_factory=list)


class KernelSet:
    def __init__(self, services: Services, executor: Actor) -> None:
        self._executor = executor
        self._supervisor, self._loader, self._device, *_ = services
        self._nodes: Sequence[BoundNode] = ()
        self._bundles: Sequence[Bundle] = ()
        self._live = _Choice()
        self._prepared: _Choice | None = None
        self._preparing = anyio.CancelScope()
        self._turn = anyio.Lock()
        self._held: list[_Choice] = []
        """Every choice that may have leases."""

    def serve(self, nodes: Sequence[BoundNode], bundles: Sequence[Bundle]) -> None:
        self._nodes, self._bundles = nodes, bundles

    def prepare(self, kernels: Sequence[Kernel], reply: Reply[Prepared]) -> None:
        self._unprepare()
        self._preparing = anyio.CancelScope()
        reply.on_abandon = self._preparing.cancel
        self._supervisor.spawn(self._prepare, kernels, self._preparing, reply)

    def apply(self, timeout: float | None, reply: Reply[None]) -> None:
        if self._prepared is None or not (self._prepared.ops or self._live.ops):
            reply.resolve(None)
        elif timeout is None:
            self._switch()
            reply.resolve(None)
        else:
            self._device.deliver(WhenIdle(self._switch, timeout), reply)

    def settle(self, reply: Reply[None]) -> None:
        self._unprepare()
        self._supervisor.answer_later(reply, self._release_unused)
        reply.on_abandon = None  # The leases must go whether or not anyone waits.

    async def close(self) -> None:
        """Release every lease. The executor's nodes must have been destroyed."""
        self._unprepare()
        self._live, self._nodes = _Choice(), ()
        if self._held:
            await self._release_unused()

    def _unprepare(self) -> None:
        self._preparing.cancel()
        self._prepared = None

    async def _prepare(
        self, kernels: Sequence[Kernel], scope: anyio.CancelScope, reply: Reply[Prepared]
    ) -> None:
        choice = _Choice()
        try:
            with scope:
                async with self._turn:
                    self._held.append(choice)
                    prepared = await self._lease(kernels, choice)
                    if not scope.cancel_called:
                        self._prepared = choice
                        reply.resolve(prepared)
        except Exception as error:
            reply.reject(error)
        reply.reject(ClosedError(self._executor.refusal or "other kernels were prepared meanwhile"))

    async def _lease(self, kernels: Sequence[Kernel], choice: _Choice) -> Prepared:
        if self._executor.refusal or not kernels or not self._nodes:
            return Prepared([], [])
        matches, rejected = await self._supervisor.offload(
            partial(match, kernels, self._nodes, self._bundles)
        )
        for found in matches:
            leased = len(choice.leases)
            try:
                choice.leases.append(await self._loader.ask(AcquireLibrary(found.bundle)))
                op = await self._supervisor.offload(
                    partial(find_op, found, choice.leases[-1].handle)
                )
                choice.ops.append((found, op))
            except (LoadError, _core.Error) as error:
                rejected.append(reject(found.kernel.path, "unsupported", str(error)))
                await self._release(choice, keep=leased)
        return Prepared([found.kernel.path for found, _ in choice.ops], rejected)

    def _switch(self) -> None:
        """An executor that is stopping is left alone: its work may be in quarantine, running."""
        if self._prepared is None or self._executor.refusal:
            return
        tables = defaultdict(list)
        for found, op in self._prepared.ops:
            for node in found.nodes:
                tables[node.path].append((found.kernel.call.tensors(), op))
        for node in self._nodes:
            if node.offer.digest:
                node.native.set_kernels(tables[node.path])
        self._live, self._prepared = self._prepared, None

    async def _release_unused(self) -> None:
        async with self._turn:
            for choice in [c for c in self._held if c not in (self._live, self._prepared)]:
                choice.ops.clear()
                with suppress(ClosedError):
                    await self._release(choice, keep=0)
                self._held.remove(choice)

    async def _release(self, choice: _Choice, keep: int) -> None:
        while len(choice.leases) > keep:
            await self._loader.ask(ReleaseLease(choice.leases[-1]))
            choice.leases.pop()
