"""One executor's static kernels: those in use, and those that are leased and ready to be."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import anyio

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.loader import AcquireLibrary, Lease, Loader, ReleaseLease
from opstage.actors.pause import Pauser
from opstage.actors.static.messages import Prepared
from opstage.errors import ClosedError, LoadError
from opstage.loader.static.kernels import Kernel, Match, find_op, match, reject

if TYPE_CHECKING:
    from opstage.actors.executor.local import Executor


@dataclass(eq=False)
class _Choice:
    leases: list[Lease] = field(default_factory=list)
    ops: list[tuple[Match, _core.Op]] = field(default_factory=list)


class KernelSet:
    def __init__(self, executor: "Executor", loader: Loader, pauser: Pauser) -> None:
        self._executor = executor
        self._supervisor = executor.supervisor
        self._loader = loader
        self._pauser = pauser
        self._live = _Choice()
        self._staged: _Choice | None = None
        self._staging = anyio.CancelScope()
        self._turn = anyio.Lock()
        self._held: list[_Choice] = []
        """Every choice that may have leases."""

    def stage(self, kernels: Sequence[Kernel], reply: Reply[Prepared]) -> None:
        self._unstage()
        self._staging = anyio.CancelScope()
        reply.on_abandon = self._staging.cancel
        self._supervisor.spawn(self._stage, kernels, self._staging, reply)

    def apply(self, timeout: float | None, reply: Reply[None]) -> None:
        if self._staged is None or not (self._staged.ops or self._live.ops):
            reply.resolve(None)
        elif timeout is None:
            self._switch()
            reply.resolve(None)
        else:
            self._pauser.when_idle(self._switch, timeout, reply)

    def settle(self, reply: Reply[None]) -> None:
        async def release() -> None:
            await self._release_unused()
            reply.resolve(None)

        self._unstage()
        self._supervisor.spawn(release)

    async def close(self) -> None:
        """Release every lease. The executor's nodes must have been destroyed."""
        self._unstage()
        self._live = _Choice()
        if self._held:
            await self._release_unused()

    def _unstage(self) -> None:
        self._staging.cancel()
        self._staged = None

    async def _stage(
        self, kernels: Sequence[Kernel], scope: anyio.CancelScope, reply: Reply[Prepared]
    ) -> None:
        choice = _Choice()
        try:
            with scope:
                async with self._turn:
                    self._held.append(choice)
                    staged = await self._lease(kernels, choice)
                    if not scope.cancel_called:
                        self._staged = choice
                        reply.resolve(staged)
        except Exception as error:
            reply.reject(error)
        reply.reject(ClosedError(self._executor.refusal or "other kernels were staged meanwhile"))

    async def _lease(self, kernels: Sequence[Kernel], choice: _Choice) -> Prepared:
        executor = self._executor
        if executor.refusal or not kernels or not executor.assembly.nodes:
            return Prepared([], [])
        matches, rejected = await self._supervisor.offload(
            partial(match, kernels, executor.assembly.nodes, executor.spec.bundles)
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
        if self._staged is None or self._executor.refusal:
            return
        tables = defaultdict(list)
        for found, op in self._staged.ops:
            for node in found.nodes:
                tables[node.path].append((found.kernel.signature.tensors(), op))
        for node in self._executor.assembly.nodes:
            if node.offer.digest:
                node.native.set_kernels(tables[node.path])
        self._live, self._staged = self._staged, None

    async def _release_unused(self) -> None:
        async with self._turn:
            for choice in [c for c in self._held if c not in (self._live, self._staged)]:
                choice.ops.clear()
                with suppress(ClosedError):
                    await self._release(choice, keep=0)
                self._held.remove(choice)

    async def _release(self, choice: _Choice, keep: int) -> None:
        while len(choice.leases) > keep:
            await self._loader.ask(ReleaseLease(choice.leases[-1]))
            choice.leases.pop()
