"""A loaded model: run it, swap it, pin it and unload it. These handles only send messages."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio

from opstage.actors.device import GetMemoryStats
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.messages import GetStats, Run
from opstage.actors.model import ModelActor, Pin, Swap, Unload, Unpin
from opstage.actors.options import Inputs
from opstage.actors.spec import Source, check_source
from opstage.actors.static.selection import save_profile
from opstage.blocking import BlockingSession
from opstage.device.stats import MemoryStats, ModelStats
from opstage.options import Batching, Priority, State, rank, seconds
from opstage.sequence import Sequence as Steps
from opstage.sequence import open_sequence
from opstage.values import Outputs, Signature, ValueInfo


class PinnedModel:
    """One version of a model."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    @property
    def name(self) -> str:
        return self._executor.spec.name

    @property
    def version(self) -> int:
        """Starts at 1, and each swap raises it."""
        return self._executor.spec.version

    @property
    def signature(self) -> Signature:
        return self._executor.signature

    @property
    def inputs(self) -> list[ValueInfo]:
        return list(self.signature.inputs)

    @property
    def outputs(self) -> list[ValueInfo]:
        return list(self.signature.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own key-value pairs."""
        return dict(self.signature.metadata)

    @property
    def batching(self) -> Batching | None:
        """The option that this version was loaded with."""
        return self._executor.spec.options.batching

    @property
    def state(self) -> State | None:
        """The option that this version was loaded with."""
        return self._executor.spec.options.state

    @property
    def ready(self) -> bool:
        """False once it has stopped for good, or its GPU has failed."""
        return self.why_not_ready is None

    @property
    def resident(self) -> bool:
        """Whether it is in memory. A lazy model that sleeps is not, though it is ready."""
        return self._executor.resident

    @property
    def why_not_ready(self) -> str | None:
        return self._executor.why_not_ready()

    async def run(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        into: Mapping[str, Any] | None = None,
        wait: bool = True,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> Outputs:
        """Run the graph. The inputs are borrowed: do not change them until the work has ended.

        `outputs` picks some of the outputs, and `into` gives arrays to write them in. With
        `wait=False`, a full queue is an `OverloadedError`. After `timeout` seconds the request is
        cancelled, and this raises `TimeoutError`.
        """
        run = Run(inputs, outputs, into, wait, None if priority is None else rank(priority))
        if timeout is None:
            return await self._executor.ask(run)
        with anyio.move_on_after(limit := seconds("timeout", timeout)):
            return await self._executor.ask(run)
        raise TimeoutError(f"model {self.name!r} gave no answer within its timeout of {limit:g} s")

    def sequence(
        self, initial: Inputs | None = None, *, wait: bool = True
    ) -> AbstractAsyncContextManager[Steps]:
        """Hold one caller's state, which starts from `initial` or from zeros, until the block ends.

        If memory is short, this waits, or with `wait=False` raises an `OverloadedError`.
        """
        return open_sequence(self._executor, initial, wait)

    def as_session(self) -> BlockingSession:
        """A stand-in for `onnxruntime.InferenceSession`, for other threads."""
        return BlockingSession(lambda: self._executor)

    async def memory_stats(self) -> MemoryStats:
        return await self._executor.ask(GetMemoryStats())

    async def save_shape_profile(self, path: str | os.PathLike[str]) -> None:
        """Write the op signatures that this version has met, for `opstage specialize`."""
        await save_profile(self._executor, path)

    def __repr__(self) -> str:
        return f"<opstage model {self.name!r}, version {self.version}>"


class Model(PinnedModel):
    """A model, which always answers with its latest version. `runtime.load` makes one."""

    def __init__(
        self,
        make_actor: Callable[[Callable[[Executor], None]], ModelActor],
        forget: Callable[["Model"], None],
    ) -> None:
        self._actor, self._forget = make_actor(super().__init__), forget
        self._swaps = 0
        """Those that a caller awaits. The actor goes on cleaning up after a cancelled one."""

    async def swap(
        self, source: Source | None = None, *, allow_breaking: bool = False, **options: Any
    ) -> None:
        """Load a new version beside this one, move new requests to it, and shut this one down.

        It takes the arguments of `load`, and keeps those not given, the graph among them. Libraries
        are read, or built, again. If it fails, nothing has changed.
        """
        self._actor.supervisor.check()
        checked = None if source is None else check_source(source)
        self._swaps += 1
        try:
            await self._actor.ask(Swap(checked, options, allow_breaking))
        finally:
            self._swaps -= 1

    @asynccontextmanager
    async def pin(self) -> AsyncIterator[PinnedModel]:
        """Hold the current version across several runs, whatever is swapped in meanwhile."""
        self._actor.supervisor.check()
        executor = await self._actor.ask(Pin())
        try:
            yield PinnedModel(executor)
        finally:
            self._actor.tell(Unpin(executor))

    @asynccontextmanager
    async def sequence(
        self, initial: Inputs | None = None, *, wait: bool = True
    ) -> AsyncIterator[Steps]:
        """A sequence on the current version, which it holds whatever is swapped in meanwhile."""
        async with self.pin() as pinned, pinned.sequence(initial, wait=wait) as sequence:
            yield sequence

    async def unload(self) -> None:
        """Finish the admitted requests, then release everything. Cancelling only ends the wait."""
        supervisor = self._actor.supervisor
        if supervisor.closing.is_set() and self._actor.stopped.is_set():
            return
        if not supervisor.wakeup.is_current():
            raise supervisor.wrong_place()
        self._forget(self)
        self._actor.tell(Unload())
        await self._actor.stopped.wait()

    async def stats(self) -> ModelStats:
        """Counts, queue depth, batch sizes and latencies, over all versions."""
        return await self._actor.ask(GetStats())
