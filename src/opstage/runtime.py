"""The runtime: a loader, a device, and the models that share them."""

import itertools
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from opstage import _core
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.device import (
    DeviceSettings,
    EmptyCache,
    GetMemoryStats,
    ResetPeakMemory,
    Services,
    start_services,
)
from opstage.actors.events import EventReader
from opstage.actors.loader import LibraryInfo, ListLibraries
from opstage.actors.model import ModelActor
from opstage.actors.options import LoadOptions
from opstage.actors.records import RequestReader
from opstage.actors.sleep.room import Room
from opstage.actors.spec import Source, check_source
from opstage.actors.static.selection import KernelReport, Selection
from opstage.device.backends import check_device
from opstage.device.cpus import usable_cpus
from opstage.device.stats import MemoryStats
from opstage.errors import ClosedError, LoadError, as_answer, is_shortage
from opstage.model import Model
from opstage.options import PluggableAllocator, seconds, whole_number
from opstage.text import readable
from opstage.tracing import trace

MAX_THREADS = 1024


class Runtime:
    """Made by `open_runtime`. `runtime[name]` finds a model, and iterating gives the names."""

    def __init__(self, services: Services, weight_limit: int | None) -> None:
        self._services, self._kernels = services, Selection(services)
        self._room = Room(services.supervisor, weight_limit)
        self._models: dict[str, Model] = {}
        self._loading: set[str] = set()
        self._suffixes = itertools.count(2)

    @property
    def threads(self) -> int:
        """The runs that go side by side under load, and the threads that a lone run gets."""
        return self._services.context.settings.threads

    @property
    def resident_bytes(self) -> int:
        """The weights in memory, with shared bytes once. This is what `weight_limit` bounds."""
        return self._room.used

    @property
    def ready(self) -> bool:
        """False once it has closed, or while one of its models is not ready. No worker is asked."""
        return self.why_not_ready is None

    @property
    def why_not_ready(self) -> str | None:
        try:
            self._services.supervisor.check()
        except ClosedError as error:
            return str(error)
        return next(filter(None, (model.why_not_ready for model in self._models.values())), None)

    async def load(self, source: Source, *, name: str | None = None, **options: Any) -> Model:
        """Load a model from a path, bytes or a package. If that fails, nothing remains.

        The options are `ops`, `batching`, `warmup`, `priority` and the others in the manual.
        """
        self._services.supervisor.check()
        checked, settings = check_source(source), LoadOptions().updated("load", options)
        stem = (isinstance(checked.graph, str) and Path(checked.graph).stem) or "model"
        name = self._free_name(stem) if name is None else self._check_name(name)
        make = partial(
            ModelActor, self._services, self._kernels, self._room, name, checked, settings
        )
        model = Model(make, self._forget)
        self._loading.add(name)
        try:
            await self._services.supervisor.start(model._actor)
        finally:
            self._loading.remove(name)
        self._models[name] = model
        return model

    def __getitem__(self, name: str) -> Model:
        if name not in self._models:
            loaded = ", ".join(map(repr, itertools.islice(self._models, 20))) or "none"
            raise KeyError(f"no model is named {name!r}; the runtime has {loaded}")
        return self._models[name]

    def __contains__(self, name: object) -> bool:
        return name in self._models

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._models))

    async def libraries(self) -> list[LibraryInfo]:
        """The libraries that this runtime leases, and those it released that stayed resident."""
        return await self._services.loader.ask(ListLibraries())

    async def memory_stats(self) -> MemoryStats:
        return await self._services.device.ask(GetMemoryStats())

    async def reset_peak_memory_stats(self) -> None:
        """Restart the peaks, of the runtime and of each model, from what is in use now."""
        await self._services.device.ask(ResetPeakMemory())

    async def empty_cache(self) -> None:
        """Give cached memory back to the system."""
        await self._services.device.ask(EmptyCache())

    def trace(
        self, path: str | os.PathLike[str], *, nodes: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Record runs, ops and launched work, and write them in Chrome's trace format.

        With `nodes`, it shows every node of each run, and each run has one thread meanwhile.
        """
        return trace(self._services, path, nodes)

    @asynccontextmanager
    async def requests(self) -> AsyncIterator[RequestReader]:
        """A record of each request that is made from now on, as it ends."""
        self._services.supervisor.check()
        with self._services.records.subscribe() as reader:
            yield reader

    async def reselect_static_kernels(
        self, path: str | os.PathLike[str] | None = None, *, timeout: float | None = 30.0
    ) -> KernelReport:
        """Use this directory's kernels, or scan the last one again. Running work ends first."""
        return await self._kernels.reselect(path, timeout)

    @asynccontextmanager
    async def events(self) -> AsyncIterator[EventReader]:
        """Lifecycle events from now on. A reader that falls behind loses its oldest."""
        self._services.supervisor.check()
        with self._services.supervisor.events.subscribe() as reader:
            yield reader

    def _taken(self, name: str) -> bool:
        return name in self._models or name in self._loading

    def _free_name(self, stem: str) -> str:
        name = stem = readable(stem)
        while self._taken(name):
            name = f"{stem}-{next(self._suffixes)}"
        return name

    def _check_name(self, name: object) -> str:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if not name:
            raise ValueError("name is empty; leave it out to have one chosen")
        if readable(name) != name:
            raise ValueError(f"name {name!r} is not valid Unicode")
        if self._taken(name):
            raise ValueError(f"a model is already named {name!r}; swap it, or choose another name")
        return name

    def _forget(self, model: Model) -> None:
        if self._models.get(model.name) is model:
            del self._models[model.name]


@asynccontextmanager
async def open_runtime(
    *,
    threads: int | None = None,
    allocator: PluggableAllocator | None = None,
    device: str | _core.Backend = "cpu",
    shutdown_timeout: float | None = 30.0,
    weight_limit: int | None = None,
) -> AsyncIterator[Runtime]:
    """Open a runtime on the running event loop. Leaving the block unloads its models in order."""
    count = usable_cpus() if threads is None else whole_number("threads", threads)
    if count > MAX_THREADS:
        raise ValueError(f"threads must be at most {MAX_THREADS}, got {count}")
    if not isinstance(allocator, PluggableAllocator | None):
        raise TypeError(f"allocator must be an opstage.PluggableAllocator, got {allocator!r}")
    limit = None if weight_limit is None else whole_number("weight_limit", weight_limit)
    check_device(device)
    async with AsyncExitStack() as stack:
        try:
            supervisor = Supervisor(seconds("shutdown_timeout", shutdown_timeout))
            await stack.enter_async_context(supervisor)
            services = await start_services(supervisor, DeviceSettings(device, count, allocator))
        except Exception as error:
            if isinstance(error, LoadError) or not is_shortage(error):
                raise
            raise LoadError(f"cannot open a runtime: {as_answer(error)}") from error
        yield Runtime(services, limit)
